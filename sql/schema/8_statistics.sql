-- One row per ordered pair of experiments, cohort and part: the first minus the baseline, on patients that both tested.
CREATE TABLE model_comparisons (
    experiment VARCHAR NOT NULL,
    baseline VARCHAR NOT NULL,
    cohort VARCHAR NOT NULL,
    part VARCHAR NOT NULL,
    metric VARCHAR NOT NULL,
    difference DOUBLE,
    low DOUBLE,  -- 95%, paired by patient
    high DOUBLE,
    p_value DOUBLE,
    patients INTEGER NOT NULL,
    note VARCHAR,
    seen_patients BOOLEAN NOT NULL,
    method VARCHAR,       -- bootstrap, or delong for two classes on one test set
    comparisons INTEGER,  -- how many pairs were tested for this target, cohort and part
    p_holm DOUBLE         -- p_value, adjusted for those by Holm's method
);

-- One row per sweep's best or ensemble, fold and member.
CREATE TABLE selections (
    experiment VARCHAR NOT NULL,
    fold INTEGER NOT NULL,
    member VARCHAR NOT NULL,
    validation DOUBLE,          -- its headline metric on the fold's validation bags; NULL in an ensemble
    validation_loss DOUBLE,     -- it breaks ties
    chosen BOOLEAN NOT NULL,    -- it makes this fold's predictions
    deployed BOOLEAN NOT NULL,  -- it is the best over all folds, and so the model
    key VARCHAR NOT NULL
);

-- One row per experiment with an operating point, and fold.
CREATE TABLE operating_points (
    experiment VARCHAR NOT NULL,
    fold INTEGER NOT NULL,
    positive VARCHAR NOT NULL,
    aim VARCHAR NOT NULL,        -- sensitivity or specificity
    target DOUBLE NOT NULL,
    threshold DOUBLE NOT NULL,   -- the fold's probability from which a bag is called positive
    log_odds DOUBLE NOT NULL,    -- the same, with all its digits
    positives INTEGER NOT NULL,  -- validation patients
    negatives INTEGER NOT NULL,
    key VARCHAR NOT NULL
);

-- One row per survival experiment, cohort, held-out part, risk group and time: Kaplan-Meier's estimate.
CREATE TABLE survival_curves (
    experiment VARCHAR NOT NULL,
    cohort VARCHAR NOT NULL,
    part VARCHAR NOT NULL,
    risk_group VARCHAR NOT NULL,
    time DOUBLE NOT NULL,
    at_risk INTEGER NOT NULL,  -- just before that time
    events INTEGER NOT NULL,
    censored INTEGER NOT NULL,
    survival DOUBLE NOT NULL,
    seen_patients BOOLEAN NOT NULL,
    key VARCHAR NOT NULL,
    low DOUBLE,                -- 95%, pointwise
    high DOUBLE
);

-- One row per experiment with covariates, fold, term and output of its linear model.
CREATE TABLE covariate_effects (
    experiment VARCHAR NOT NULL,
    fold INTEGER NOT NULL,
    term VARCHAR NOT NULL,        -- a number, a category against the commonest, or the image
    output VARCHAR NOT NULL,
    coefficient DOUBLE NOT NULL,  -- per unit of the term; for survival a log hazard ratio
    key VARCHAR NOT NULL
);

-- One row per experiment, cohort and part: its task's headline metric, in the unit that it trained on.
CREATE VIEW headline_metrics AS
WITH by_fold AS (
    SELECT experiment, cohort, part, level, metric, count(*) AS folds, avg(value) AS mean, stddev_samp(value) AS sd
    FROM metric_values GROUP BY ALL
)
SELECT experiment, cohort, part, task, level, metric, folds, mean, sd,
    value AS pooled, low, high, patients, excluded, note, seen_patients,
    CASE WHEN selection IS DISTINCT FROM 'best' THEN  -- the mean over folds; the best's own would flatter it
        any_value(mean) FILTER (part = 'val') OVER (PARTITION BY experiment)
    END AS validation,
    held_out, marks
FROM by_fold
LEFT JOIN experiment_cohorts USING (experiment, cohort)
JOIN (SELECT experiment, task, unit AS level, metric, seen_patients, selection FROM experiments)
    USING (experiment, level, metric)
LEFT JOIN (FROM pooled_metrics WHERE subgroup IS NULL) USING (experiment, cohort, part, level, metric, seen_patients);
