-- One row per experiment and deployed version.
CREATE TABLE model_versions (
    experiment VARCHAR NOT NULL,
    model_version INTEGER NOT NULL,
    current BOOLEAN NOT NULL,
    deployed_at TIMESTAMP NOT NULL,  -- UTC
    path VARCHAR NOT NULL,           -- relative to the study
    key VARCHAR NOT NULL
);

-- One row per score ever stored for an inbox: a scan has one for each file, setting and model it has had.
CREATE TABLE score_log (
    inbox VARCHAR NOT NULL,
    scan_id VARCHAR NOT NULL,
    status VARCHAR NOT NULL,
    predicted VARCHAR,
    confidence DOUBLE,            -- calibrated
    prediction_set VARCHAR[],     -- the likeliest class first
    doubtful BOOLEAN,             -- warning says why
    warning VARCHAR,
    reason VARCHAR,               -- why status is not ok
    out_of_distribution BOOLEAN,
    novelty DOUBLE,               -- above 1 is out of distribution
    disagreement DOUBLE,          -- the s.d. over folds of the predicted class's probability, or of the number
    little_tissue BOOLEAN,
    seen_in_training BOOLEAN,     -- NULL if the model's patients are unknown
    label VARCHAR,
    case_id VARCHAR,              -- from the sheet, the first scan's row or case_pattern
    scanner VARCHAR,              -- its maker, model and serial number, as far as the file says
    source_mpp DOUBLE,
    tissue_mm2 DOUBLE,
    patches INTEGER,
    encoded_patches INTEGER,
    stopped_early BOOLEAN,        -- the score rests on a sample of encoded_patches
    path VARCHAR NOT NULL,
    heatmap VARCHAR,              -- a picture, relative to the study
    geojson VARCHAR,              -- that heatmap and the score for QuPath, relative to the study
    experiment VARCHAR NOT NULL,
    model_version INTEGER NOT NULL,
    release VARCHAR,              -- of wsi-assets; NULL for a score from before 0.3.0
    scored_at TIMESTAMP NOT NULL, -- UTC
    notice VARCHAR NOT NULL DEFAULT 'For research only. Not a diagnosis.',
    key VARCHAR NOT NULL,
    rank INTEGER NOT NULL,        -- 1 is the scan's present score
    fingerprint VARCHAR NOT NULL,
    model_key VARCHAR NOT NULL,
    rescan_of VARCHAR,
    first_predicted VARCHAR,
    first_confidence DOUBLE,
    probability_change DOUBLE,
    outdated BOOLEAN NOT NULL,    -- its inbox has another model or settings now, or a stage behind it has changed
    arithmetic VARCHAR,           -- what the encoder computed in, such as float32 or int8
    predicted_value DOUBLE,       -- regression, with its conformal interval
    interval_low DOUBLE,
    interval_high DOUBLE,
    risk DOUBLE,                  -- survival: higher is worse
    risk_percentile DOUBLE,       -- 0 to 100, among the model's patients
    risk_group VARCHAR,           -- high or low
    survival JSON,                -- by horizon, the probability of being free of the event
    first_value DOUBLE,           -- the number or risk of a rescan's first scan
    covariates JSON,              -- those that the score used
    finding VARCHAR,              -- the class that a detection model looks for
    batch INTEGER,                -- its row in inbox_shifts
    shifted BOOLEAN,              -- that batch is shifted, and nobody has accepted it
    chained BOOLEAN NOT NULL,     -- it is by a second model, to which `then` sent the scan
    sent_as VARCHAR               -- the class for which it did, on the scan's present chained score alone
);

CREATE TABLE score_log_probabilities (key VARCHAR NOT NULL, class VARCHAR NOT NULL, probability DOUBLE NOT NULL);

-- One row per inbox, scan and model version. An inbox with more than one experiment has the versions of each.
CREATE VIEW score_history AS
SELECT * EXCLUDE (
    rank, fingerprint, model_key, rescan_of, first_predicted, first_confidence, probability_change, sent_as
)
FROM score_log
QUALIFY rank = min(rank) OVER (PARTITION BY inbox, scan_id, experiment, model_version);

-- One row per inbox and scan: its present score.
CREATE VIEW scores AS
SELECT * FROM score_history WHERE key IN (SELECT key FROM score_log WHERE rank = 1);

-- One row per inbox and scan that `then` sends on: its present score by the second model.
CREATE VIEW chained_scores AS
SELECT * EXCLUDE (rank, fingerprint, model_key, rescan_of, first_predicted, first_confidence, probability_change)
FROM score_log WHERE sent_as IS NOT NULL;

-- One row per inbox, case and experiment, from its scans' present scores. A scan without a case_id is in none.
CREATE VIEW case_scores AS
WITH present AS (
    FROM score_log WHERE case_id IS NOT NULL AND (rank = 1 OR sent_as IS NOT NULL)
), by_class AS (
    SELECT inbox, case_id, experiment, class, class = any_value(finding) AS is_finding,
        -- For a finding the most suspicious scan speaks, as it does for a patient in the experiment's metrics.
        CASE WHEN any_value(finding) IS NULL THEN avg(probability)
            WHEN class = any_value(finding) THEN max(probability) ELSE min(probability) END AS probability
    FROM present JOIN score_log_probabilities USING (key)
    GROUP BY inbox, case_id, experiment, class
    HAVING bool_or(class = predicted)  -- A case never gets a class that none of its scans has.
), classes AS (
    SELECT DISTINCT ON (inbox, case_id, experiment) inbox, case_id, experiment, class, probability
    FROM by_class ORDER BY inbox, case_id, experiment, is_finding IS TRUE DESC, probability DESC, class
)
SELECT inbox, case_id, experiment,
    count(*) AS scans,
    any_value(class) AS predicted,
    any_value(probability) AS confidence,
    -- Its scans have different classes or risk groups, or intervals with no value in common.
    count(DISTINCT coalesce(present.predicted, present.risk_group)) > 1
        OR coalesce(max(interval_low) > min(interval_high), false) AS discordant,
    bool_or(present.doubtful IS TRUE OR status <> 'ok') AS doubtful,  -- one of its scans is, or is unusable
    count(*) FILTER (status <> 'ok') AS unusable,
    avg(predicted_value) AS predicted_value,
    avg(risk) AS risk,
    avg(risk_percentile) AS risk_percentile,
    CASE WHEN count(DISTINCT present.risk_group) = 1 THEN any_value(present.risk_group) END AS risk_group,
    list(scan_id ORDER BY scan_id) AS scan_ids,
    list_sort(list(DISTINCT model_version)) AS model_versions,
    bool_or(outdated) AS outdated,
    max(scored_at) AS scored_at,
    any_value(notice) AS notice
FROM present LEFT JOIN classes USING (inbox, case_id, experiment)
GROUP BY inbox, case_id, experiment;

-- One row per inbox, scan, model version and class.
CREATE VIEW score_probabilities AS
SELECT inbox, scan_id, model_version, class, probability, experiment
FROM score_history JOIN score_log_probabilities USING (key);

-- One row per inbox and the week in which its scans were first scored.
CREATE VIEW inbox_drift AS
SELECT inbox, date_trunc('week', first_scored_at)::DATE AS week,
    count(*) AS scans,
    count(*) FILTER (status <> 'ok') AS unusable,
    avg(out_of_distribution::INTEGER) AS out_of_distribution,
    median(novelty) AS median_novelty,
    avg(doubtful::INTEGER) AS doubtful,
    avg(confidence) AS mean_confidence,
    avg(disagreement) AS mean_disagreement,
    median(patches) AS median_patches,
    histogram(predicted) AS predicted
FROM scores
JOIN (
    SELECT inbox, scan_id, min(scored_at) AS first_scored_at FROM score_log GROUP BY inbox, scan_id
) USING (inbox, scan_id)
GROUP BY inbox, week;

-- One row per inbox, model version and batch of up to twenty scans, in the order in which they were scored.
CREATE TABLE inbox_shifts (
    inbox VARCHAR NOT NULL,
    model_version INTEGER NOT NULL,
    batch INTEGER NOT NULL,
    first_at TIMESTAMP NOT NULL,  -- UTC
    last_at TIMESTAMP NOT NULL,
    scans INTEGER NOT NULL,
    p_value DOUBLE,               -- of the twenty cases that end with its last scan; NULL if they were not tested
    shifted BOOLEAN NOT NULL,
    against VARCHAR NOT NULL,     -- training or baseline
    accepted BOOLEAN NOT NULL     -- its shift was accepted
);

-- One row per inbox, scan and experiment: its latest score by a training that was not deployed then.
CREATE TABLE shadow_scores AS FROM scores;

-- One row per inbox and experiment for which a training waits, over the scans that both models scored.
CREATE TABLE challengers (
    inbox VARCHAR NOT NULL,
    experiment VARCHAR NOT NULL,
    model_version INTEGER NOT NULL,
    challenger_version INTEGER NOT NULL,  -- the number that it would get
    scans INTEGER NOT NULL,
    unusable INTEGER NOT NULL,            -- further scans that only the deployed model could use
    agreement DOUBLE,                     -- the share with the same class or risk group, or the numbers' correlation
    labelled INTEGER NOT NULL,
    seen_in_training INTEGER,             -- further labelled scans, left out because either model trained on them
    metric VARCHAR,
    difference DOUBLE,                    -- the challenger's minus the deployed model's
    low DOUBLE,
    high DOUBLE,
    note VARCHAR
);

-- One row per inbox and model version, over its labelled scans.
CREATE TABLE inbox_metrics AS
SELECT '' AS inbox, experiment, 0 AS model_version, slides, excluded,
    0 AS seen_in_training,  -- left out of the metrics
    0 AS other_labels,      -- left out too: their label is none of the model's classes
    * EXCLUDE (experiment, fold, cohort, part, slides, excluded, seen_patients, key),
    0::DOUBLE AS coverage, 0::DOUBLE AS mean_set_size, 0::DOUBLE AS calibration_error, '' AS model_key,
    []::VARCHAR[] AS marks  -- of the scores that it judges; NULL if there is none
FROM fold_metrics;
