-- One row per HiDisc run and step. A run is an encoder's name, or encoder.sweep.fold where it is fitted per fold.
CREATE TABLE hidisc_curves (
    encoder VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    step INTEGER NOT NULL,
    patch_loss DOUBLE NOT NULL,
    slide_loss DOUBLE NOT NULL,
    patient_loss DOUBLE NOT NULL,
    key VARCHAR NOT NULL
);

-- One row per HiDisc run and patient that it saw.
CREATE TABLE encoder_patients (
    encoder VARCHAR NOT NULL, run VARCHAR NOT NULL, case_id VARCHAR NOT NULL, key VARCHAR NOT NULL
);

-- One row per experiment, fold, cohort, held-out part and level: patch, slide or patient.
CREATE TABLE knn_metrics (
    experiment VARCHAR NOT NULL,
    fold INTEGER NOT NULL,
    cohort VARCHAR NOT NULL,
    part VARCHAR NOT NULL,
    level VARCHAR NOT NULL,
    count INTEGER NOT NULL,
    excluded INTEGER NOT NULL,  -- unusable slides
    accuracy DOUBLE NOT NULL,
    top2_accuracy DOUBLE NOT NULL,
    top3_accuracy DOUBLE NOT NULL,
    balanced_accuracy DOUBLE NOT NULL,
    auprc DOUBLE,               -- the mean over the classes present, like auc
    auc DOUBLE,
    seen_patients BOOLEAN NOT NULL,
    key VARCHAR NOT NULL
);

-- The same by label and predicted class.
CREATE TABLE knn_confusion AS
SELECT experiment, fold, cohort, part, level, '' AS label, '' AS predicted, count, seen_patients, key FROM knn_metrics;

-- One row per NAGCN experiment, fold, slide and visual word that the slide holds.
CREATE TABLE word_counts (
    experiment VARCHAR NOT NULL,
    fold INTEGER NOT NULL,
    cohort VARCHAR NOT NULL,
    slide_id VARCHAR NOT NULL,
    word INTEGER NOT NULL,
    patches INTEGER NOT NULL,
    seen_patients BOOLEAN NOT NULL,
    key VARCHAR NOT NULL
);

-- One row per NAGCN experiment, fold, word and rank: the training patches nearest to that word.
CREATE TABLE word_examples (
    experiment VARCHAR NOT NULL,
    fold INTEGER NOT NULL,
    word INTEGER NOT NULL,
    rank INTEGER NOT NULL,
    slide_id VARCHAR NOT NULL,
    patch INTEGER NOT NULL,  -- the row of the slide's bag
    x BIGINT,
    y BIGINT,
    picture VARCHAR,         -- relative to the study; NULL where there are no pixels
    key VARCHAR NOT NULL
);
