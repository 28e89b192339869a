-- Every experiment on slides that it did not train on, the best first.
SELECT experiment, cohort, part, folds, excluded, auc_mean, auc_sd, balanced_accuracy_mean AS balanced_accuracy,
    seen_patients
FROM experiment_metrics
WHERE part IN ('test', 'external')
ORDER BY part DESC, auc_mean DESC NULLS LAST, experiment, cohort;
