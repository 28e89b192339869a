-- Nearest-neighbour accuracy on test patients, as the mean over folds.
SELECT encoder, level, count(*) AS folds, avg(accuracy) AS accuracy, stddev_samp(accuracy) AS accuracy_sd,
    avg(balanced_accuracy) AS balanced_accuracy, avg(auc) AS auc, knn_metrics.seen_patients, experiment
FROM knn_metrics JOIN experiments USING (experiment)
WHERE part = 'test'
GROUP BY encoder, level, knn_metrics.seen_patients, experiment
ORDER BY level = 'patient', level, accuracy DESC, experiment;
