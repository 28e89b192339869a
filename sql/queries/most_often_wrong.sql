-- Slides that models got wrong without having seen them. Check these labels first.
SELECT cohort, slide_id, label,
    count(*) FILTER (predicted <> label) AS times_wrong,
    count(*) AS times_tested,
    mode(predicted) FILTER (predicted <> label) AS mistaken_for,
    avg(confidence) FILTER (predicted <> label) AS confidence_when_wrong
FROM predictions
WHERE part IN ('test', 'external')
GROUP BY cohort, slide_id, label
HAVING times_wrong > 0
ORDER BY times_wrong DESC, confidence_when_wrong DESC
LIMIT 50;
