-- AUC against the share of labels, for each model of a sweep.
SELECT sweep, cohort, part, target, encoder, model, label_fraction, folds, auc_mean, auc_sd, seen_patients, experiment
FROM experiment_metrics
WHERE part IN ('test', 'external') AND sweep IS NOT NULL
ORDER BY sweep, part DESC, cohort, target, encoder, model, recipe, clustering, label_fraction;
