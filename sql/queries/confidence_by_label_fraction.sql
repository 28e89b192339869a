-- Whether models that saw fewer labels are less sure, when right and when wrong.
SELECT sweep, predictions.cohort, part, model, label_fraction,
    avg(confidence) AS mean_confidence,
    avg(confidence) FILTER (predicted = label) AS when_right,
    avg(confidence) FILTER (predicted <> label) AS when_wrong,
    predictions.seen_patients, experiment
FROM predictions JOIN experiments USING (experiment)
WHERE part IN ('test', 'external')
GROUP BY ALL
ORDER BY sweep, part DESC, predictions.cohort, model, label_fraction, experiment;
