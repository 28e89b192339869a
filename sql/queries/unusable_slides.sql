-- Slides that no experiment can use, and why.
SELECT cohort, slide_id, status, reason
FROM slides
WHERE status <> 'ok'
ORDER BY cohort, status, slide_id;
