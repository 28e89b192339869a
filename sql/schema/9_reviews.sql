-- One row per review, whether it stands or was undone.
CREATE TABLE reviews (
    "at" TIMESTAMP NOT NULL,    -- UTC
    who VARCHAR NOT NULL,       -- the name that the reviewer gave, or else the login name
    cohort VARCHAR,             -- NULL for a scan
    inbox VARCHAR,              -- NULL for a cohort's slide
    slide_id VARCHAR NOT NULL,  -- or the scan's id
    verdict VARCHAR NOT NULL,   -- agree, correct or unfit
    label VARCHAR,              -- the one that was agreed with or given
    comment VARCHAR,
    target VARCHAR,             -- the label's column; for survival, those of the time and the event
    corrects VARCHAR,           -- cohort/slide_id: the row of a sheet that the label lies over
    sheet_label VARCHAR,        -- what that row had
    experiment VARCHAR,         -- whose prediction the reviewer was shown, by its name at the time
    model_version INTEGER,
    predicted VARCHAR,
    undone_at TIMESTAMP,        -- NULL while it stands
    undone_by VARCHAR,
    fingerprint VARCHAR NOT NULL,  -- of the file that was reviewed
    review_id VARCHAR NOT NULL
);

-- One row per cohort or inbox, experiment and model version. A slide counts once, by its weightiest standing verdict.
-- Reviewers see the doubtful and the wrong first, so these counts are no measure of a model.
CREATE VIEW review_counts AS
SELECT cohort, inbox, experiment, model_version, count(*) AS slides,
    count(*) FILTER (verdict = 'agree') AS agreed,
    count(*) FILTER (verdict = 'correct') AS corrected,
    count(*) FILTER (verdict = 'unfit') AS unfit
FROM (
    FROM reviews WHERE undone_at IS NULL
    QUALIFY row_number() OVER (
        PARTITION BY cohort, inbox, experiment, model_version, slide_id
        ORDER BY list_position(['unfit', 'correct', 'agree'], verdict)
    ) = 1
)
GROUP BY ALL;

-- One row per experiment with a corrected or unfit slide, cohort, tested part, level and metric.
-- It holds the predictions of pooled_metrics, judged as the reviewers would have it. That flatters the model.
CREATE VIEW reviewed_metrics AS
SELECT experiment, cohort, part, level, metric, patients, value, low, high, note, corrected, unfit, seen_patients
FROM all_metrics WHERE kind = 'reviewed';

-- The same rows, as pooled_metrics has them: judged by the sheet.
CREATE VIEW sheet_label_metrics AS
SELECT experiment, cohort, part, level, metric, patients, value, low, high, note, corrected, seen_patients
FROM (FROM pooled_metrics WHERE subgroup IS NULL)
JOIN (SELECT experiment, cohort, part, level, metric, corrected FROM reviewed_metrics)
    USING (experiment, cohort, part, level, metric);
