-- Every prediction of a cohort's slides and patients, for every task. The views below are parts of it.
CREATE TABLE all_predictions (
    experiment VARCHAR NOT NULL,
    kind VARCHAR NOT NULL,    -- fold; pooled over the folds that have it in this part; or ensemble, if all test the same
    fold INTEGER,             -- NULL unless kind is fold
    cohort VARCHAR NOT NULL,
    part VARCHAR NOT NULL,
    level VARCHAR NOT NULL,   -- slide or patient
    case_id VARCHAR NOT NULL,
    slide_id VARCHAR,         -- NULL for a patient
    folds INTEGER NOT NULL,   -- how many it is the mean of
    label VARCHAR,            -- a class
    predicted VARCHAR,        -- the likeliest class, or the one that an operating point calls
    confidence DOUBLE,        -- the probability of that class
    probabilities DOUBLE[],   -- the model's own, in the order of experiments.classes
    calibrated DOUBLE[],      -- at the cohort's prevalence, as fitted on other patients; for test and external parts
    margin DOUBLE,            -- by how much its log odds pass the operating point
    observed DOUBLE,          -- a number, or a time
    event BOOLEAN,
    value DOUBLE,             -- a number, or a risk in s.d. of the fold's training patients; a higher risk is worse
    low DOUBLE,               -- a number's conformal interval
    high DOUBLE,
    risk_percentile DOUBLE,   -- 0 to 100, among the fold's training patients
    risk_group VARCHAR,       -- high above their median, else low
    seen_patients BOOLEAN NOT NULL,
    key VARCHAR NOT NULL
);

CREATE MACRO predicted_classes(of_kind, of_level) AS TABLE
FROM all_predictions JOIN (SELECT experiment, classes FROM experiments) USING (experiment)
WHERE kind = of_kind AND level = of_level AND predicted IS NOT NULL;

-- One row per experiment of classes, fold and usable slide.
CREATE VIEW predictions AS
SELECT experiment, fold, cohort, slide_id, part, case_id, label, predicted, confidence, seen_patients, key
FROM predicted_classes('fold', 'slide');

-- One row per prediction and class.
CREATE VIEW probabilities AS
SELECT experiment, fold, cohort, slide_id, part, case_id,
    unnest(classes) AS class, unnest(probabilities) AS probability, seen_patients, key, unnest(calibrated) AS calibrated
FROM predicted_classes('fold', 'slide');

-- The same by patient.
CREATE VIEW patient_predictions AS
SELECT experiment, fold, cohort, part, case_id, label, predicted, confidence, seen_patients, key
FROM predicted_classes('fold', 'patient');

CREATE VIEW patient_probabilities AS
SELECT experiment, fold, cohort, part, case_id,
    unnest(classes) AS class, unnest(probabilities) AS probability, seen_patients, key, unnest(calibrated) AS calibrated
FROM predicted_classes('fold', 'patient');

-- The mean of all folds, on external cohorts and fixed test sets.
CREATE VIEW ensemble_predictions AS
SELECT experiment, cohort, slide_id, part, case_id, label, predicted, confidence, seen_patients, key
FROM predicted_classes('ensemble', 'slide');

CREATE VIEW ensemble_probabilities AS
SELECT experiment, cohort, slide_id, part, case_id,
    unnest(classes) AS class, unnest(probabilities) AS probability, seen_patients, key, unnest(calibrated) AS calibrated
FROM predicted_classes('ensemble', 'slide');

-- One row per experiment of classes, cohort, part and slide: the mean of the folds in which the slide has that part.
CREATE VIEW slide_predictions AS
SELECT experiment, cohort, part, slide_id, folds::BIGINT AS folds, predicted, confidence,
    map(classes, probabilities) AS probabilities
FROM predicted_classes('pooled', 'slide');

-- One row per regression or survival experiment, fold and usable bag.
CREATE VIEW outcome_predictions AS
SELECT experiment, fold, cohort, case_id, slide_id, part, value AS predicted, observed, event, low, high,
    risk_percentile, risk_group, seen_patients, key
FROM all_predictions JOIN (SELECT experiment, unit AS level FROM experiments) USING (experiment, level)
WHERE kind = 'fold' AND value IS NOT NULL;
