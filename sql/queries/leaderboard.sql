-- Every experiment on patients that it did not train on. Validation ranks them, since test must not choose.
SELECT experiment, cohort, part,
    coalesce(classes.folds, headline.folds) AS folds, coalesce(classes.excluded, headline.excluded) AS excluded,
    auc_mean, auc_sd, balanced_accuracy_mean AS balanced_accuracy,
    coalesce(classes.seen_patients, headline.seen_patients) AS seen_patients,
    headline.metric, mean, sd, pooled, low, high, patients, described.sweep, validation, held_out, marks
FROM experiment_metrics AS classes FULL JOIN headline_metrics AS headline USING (experiment, cohort, part)
JOIN (SELECT experiment, sweep, selection FROM experiments) AS described USING (experiment)
WHERE part IN ('test', 'external')
ORDER BY part DESC, headline.metric, described.sweep, described.selection, validation DESC NULLS LAST, experiment, cohort;
