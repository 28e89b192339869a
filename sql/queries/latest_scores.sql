-- The newest scans of every inbox. For research only: not a diagnosis.
SELECT inbox, scan_id, status, predicted, confidence, doubtful, coalesce(reason, warning) AS why
FROM scores
ORDER BY scored_at DESC
LIMIT 50;
