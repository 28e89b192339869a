-- The time and space that the current results took, by asset. Shared artefacts count once.
SELECT asset, count(*) AS artifacts, sum(seconds) AS total_seconds, max(seconds) AS slowest_seconds,
    sum(bytes) / 1e6 AS megabytes
FROM (SELECT DISTINCT asset, key, seconds, bytes FROM artifacts)
GROUP BY asset
ORDER BY total_seconds DESC;
