-- One row per experiment, fold and usable slide.
CREATE TABLE predictions (
    experiment VARCHAR NOT NULL,
    fold INTEGER NOT NULL,
    cohort VARCHAR NOT NULL,
    slide_id VARCHAR NOT NULL,
    part VARCHAR NOT NULL,
    case_id VARCHAR NOT NULL,
    label VARCHAR,
    predicted VARCHAR NOT NULL,
    confidence DOUBLE NOT NULL,
    seen_patients BOOLEAN NOT NULL,
    key VARCHAR NOT NULL
);

-- One row per prediction and class.
CREATE TABLE probabilities (
    experiment VARCHAR NOT NULL,
    fold INTEGER NOT NULL,
    cohort VARCHAR NOT NULL,
    slide_id VARCHAR NOT NULL,
    part VARCHAR NOT NULL,
    case_id VARCHAR NOT NULL,
    class VARCHAR NOT NULL,
    probability DOUBLE NOT NULL,
    seen_patients BOOLEAN NOT NULL,
    key VARCHAR NOT NULL
);

-- The same by patient.
CREATE TABLE patient_predictions AS SELECT * EXCLUDE (slide_id) FROM predictions;
CREATE TABLE patient_probabilities AS SELECT * EXCLUDE (slide_id) FROM probabilities;

-- The mean of all folds, on external cohorts and fixed test sets.
CREATE TABLE ensemble_predictions AS SELECT * EXCLUDE (fold) FROM predictions;
CREATE TABLE ensemble_probabilities AS SELECT * EXCLUDE (fold) FROM probabilities;
