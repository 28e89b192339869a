-- One row per experiment and usable external slide: the latest training's calibrated ensemble, as for a scan.
CREATE TABLE external_scores AS
SELECT experiment, '' AS cohort, '' AS slide_id, case_id, label, predicted, confidence, prediction_set, doubtful,
    warning, out_of_distribution, novelty, disagreement, little_tissue, patches, false AS seen_patients, key
FROM score_log;

-- The same by class.
CREATE TABLE external_probabilities AS SELECT * EXCLUDE (fold, part, case_id, calibrated) FROM probabilities;

-- One row per experiment and external cohort.
CREATE TABLE trust_metrics (
    experiment VARCHAR NOT NULL,
    cohort VARCHAR NOT NULL,
    slides INTEGER NOT NULL,
    labelled INTEGER NOT NULL,
    out_of_distribution DOUBLE,       -- a share of slides
    coverage DOUBLE,                  -- the share of labels that are in their prediction set
    mean_set_size DOUBLE,
    calibration_error_before DOUBLE,  -- expected calibration error, over ten bins
    calibration_error DOUBLE,
    seen_patients BOOLEAN NOT NULL,
    key VARCHAR NOT NULL,
    log_loss_before DOUBLE,
    log_loss DOUBLE,
    excluded INTEGER                  -- unusable slides
);

-- One row per rescan, beside its first scan as the same model scores it. inbox is NULL for a rescanned cohort.
CREATE VIEW rescan_agreement AS
WITH pairs AS (
    SELECT inbox, NULL::VARCHAR AS cohort, scan_id, rescan_of, experiment, model_version, label,
        first_predicted, first_confidence, predicted, confidence, probability_change
    FROM score_log WHERE rank = 1 AND first_predicted IS NOT NULL
    UNION ALL
    SELECT NULL, rescan.cohort, rescan.slide_id, again.rescan_of, rescan.experiment, NULL, rescan.label,
        original.predicted, original.confidence, rescan.predicted, rescan.confidence, probability - original.confidence
    FROM external_scores AS rescan
    JOIN cohorts AS again USING (cohort)
    JOIN cohorts AS earlier ON earlier.cohort = again.rescan_of
    JOIN external_scores AS original
        ON (original.experiment, original.cohort, original.slide_id)
        = (rescan.experiment, earlier.cohort, earlier.id_prefix || rescan.slide_id[length(again.id_prefix) + 1:])
    JOIN external_probabilities AS later
        ON (later.experiment, later.cohort, later.slide_id, later.class)
        = (rescan.experiment, rescan.cohort, rescan.slide_id, original.predicted)
)
SELECT *,  -- probability_change is that of the class which the first scan predicted
    predicted = first_predicted AS agrees,
    avg((predicted = first_predicted)::INTEGER) OVER (PARTITION BY inbox, cohort, experiment) AS agreement_rate
FROM pairs;
