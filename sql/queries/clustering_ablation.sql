-- What instance clustering adds to CLAM's test AUC, all else being equal, with a 95% interval.
SELECT a.model, a.label_fraction, folds, auc AS with_clustering, baseline_auc AS without_clustering,
    difference, difference_low, difference_high, pair.seen_patients, a.experiment
FROM paired_comparisons AS pair
JOIN experiments AS a ON a.experiment = pair.experiment
JOIN experiments AS b ON b.experiment = pair.baseline
WHERE a.clustering AND NOT b.clustering
    AND (a.encoder, a.label_fraction) IS NOT DISTINCT FROM (b.encoder, b.label_fraction)
    AND json_merge_patch(a.settings, '{"clam": {"clustering": false}}') = json_merge_patch(b.settings, '{"clam": {"clustering": false}}')
ORDER BY a.model, a.label_fraction, a.experiment;
