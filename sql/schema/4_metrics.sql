-- Every metric of the rows of all_predictions, for every task. The views below are parts of it.
CREATE TABLE all_metrics (
    experiment VARCHAR NOT NULL,
    kind VARCHAR NOT NULL,      -- that of its predictions; or pooled and then: reviewed, site, confounder or confounder_alone
    fold INTEGER,               -- NULL unless kind is fold
    cohort VARCHAR NOT NULL,
    part VARCHAR NOT NULL,
    level VARCHAR NOT NULL,     -- slide or patient
    subgroup VARCHAR,           -- a column of the sheet; NULL for everyone
    subgroup_value VARCHAR,
    class VARCHAR,              -- given where one class is judged against the rest
    metric VARCHAR NOT NULL,
    value DOUBLE,
    low DOUBLE,                 -- 95%
    high DOUBLE,
    chance_p DOUBLE,            -- for the pooled headline metric: the p-value of its being above chance
    note VARCHAR,               -- why the value or its interval is NULL, or what else to know of it
    judged INTEGER NOT NULL,    -- how many slides or patients with a label
    patients INTEGER NOT NULL,
    excluded INTEGER,           -- unusable slides
    excluded_patients INTEGER,  -- those of a class who have no usable slide
    corrected INTEGER,          -- as reviewed: the slides or patients whose label a review changed
    unfit INTEGER,              -- and those that are left out; a patient is, once all their slides are unfit
    seen_patients BOOLEAN NOT NULL,
    key VARCHAR NOT NULL
);

-- One row per experiment, fold, cohort, part, level and metric.
CREATE VIEW metric_values AS
SELECT experiment, fold, cohort, part, level, metric, value, low, high, patients, excluded, note, seen_patients, key
FROM all_metrics WHERE kind = 'fold' AND class IS NULL;

-- One row per experiment, cohort, held-out part, level, subgroup and metric. Each slide or patient counts once.
CREATE VIEW pooled_metrics AS
SELECT experiment, cohort, part, level, subgroup, subgroup_value, concat_ws(':', metric, class) AS metric,
    patients, value, low, high, note, excluded, seen_patients, key
FROM all_metrics WHERE kind = 'pooled';

-- The metrics of classes, side by side.
-- With two classes they are the positive class's. With more they are means over the classes present.
CREATE MACRO metrics_of_classes(of_kind) AS TABLE
SELECT experiment, fold, cohort, part, level, class, judged, excluded, excluded_patients,
    max(value) FILTER (metric = 'support')::INTEGER AS support,
    max(value) FILTER (metric = 'auc') AS auc,
    max(low) FILTER (metric = 'auc') AS auc_low,  -- 95%, by patient: DeLong for two classes, a bootstrap for more
    max(high) FILTER (metric = 'auc') AS auc_high,
    max(value) FILTER (metric = 'auprc') AS auprc,
    max(value) FILTER (metric = 'accuracy') AS accuracy,
    max(value) FILTER (metric = 'balanced_accuracy') AS balanced_accuracy,
    max(value) FILTER (metric = 'sensitivity') AS sensitivity,
    max(value) FILTER (metric = 'specificity') AS specificity,
    max(note) FILTER (metric = 'auc' AND low IS NULL) AS note,  -- why auc or its interval is NULL
    seen_patients, key
FROM all_metrics WHERE kind = of_kind
GROUP BY ALL HAVING bool_or(metric = 'auc');

-- One row per experiment of classes, fold, cohort and part.
CREATE VIEW fold_metrics AS
SELECT experiment, fold, cohort, part, judged AS slides, excluded, auc, auc_low, auc_high, auprc,
    accuracy, balanced_accuracy, sensitivity, specificity, note, seen_patients, key
FROM metrics_of_classes('fold') WHERE level = 'slide' AND class IS NULL;

-- The same by patient. excluded counts patients with no usable slide.
CREATE VIEW patient_metrics AS
SELECT experiment, fold, cohort, part, slides, excluded_patients AS excluded, auc, auc_low, auc_high, auprc,
    accuracy, balanced_accuracy, sensitivity, specificity, note, seen_patients, key, judged AS patients
FROM metrics_of_classes('fold')
JOIN (SELECT experiment, fold, cohort, part, slides FROM fold_metrics) USING (experiment, fold, cohort, part)
WHERE level = 'patient' AND class IS NULL;

-- One row per experiment of classes and cohort: the mean of all folds, on external cohorts and fixed test sets.
CREATE VIEW ensemble_metrics AS
SELECT experiment, cohort, part, judged AS slides, excluded, auc, auc_low, auc_high, auprc,
    accuracy, balanced_accuracy, sensitivity, specificity, note, seen_patients, key
FROM metrics_of_classes('ensemble') WHERE class IS NULL;

-- One row per experiment, fold, cohort, part, level and class: that class against the rest.
-- support is how many have this label. The interval is DeLong's.
CREATE VIEW class_metrics AS
SELECT experiment, fold, cohort, part, level, class, support, auc, auc_low, auc_high, auprc, sensitivity, specificity,
    seen_patients, key
FROM metrics_of_classes('fold') WHERE class IS NOT NULL;

-- One row per experiment, cohort and part.
CREATE VIEW experiment_metrics AS
WITH by_slide AS (
    SELECT experiment, cohort, part,
        count(*) AS folds, count(auc) AS folds_with_auc, avg(auc) AS auc_mean, stddev_samp(auc) AS auc_sd,
        avg(accuracy) AS accuracy_mean, avg(balanced_accuracy) AS balanced_accuracy_mean
    FROM fold_metrics GROUP BY experiment, cohort, part
), by_patient AS (
    SELECT experiment, cohort, part, avg(auc) AS patient_auc_mean, stddev_samp(auc) AS patient_auc_sd
    FROM patient_metrics GROUP BY experiment, cohort, part
), unusable AS (
    SELECT experiment, cohort, part, count(DISTINCT slide_id) AS excluded
    FROM splits ANTI JOIN predictions USING (experiment, fold, cohort, slide_id)
    GROUP BY experiment, cohort, part
)
SELECT by_slide.*, patient_auc_mean, patient_auc_sd, coalesce(excluded, 0) AS excluded,
    experiments.* EXCLUDE (experiment, cohort)
FROM by_slide
JOIN by_patient USING (experiment, cohort, part)
LEFT JOIN unusable USING (experiment, cohort, part)
JOIN experiments USING (experiment);

-- One row per experiment, fold, cohort, part, level, label and predicted class that occurs.
CREATE VIEW confusion_matrix AS
SELECT experiment, fold, cohort, part, 'slide' AS level, label, predicted, count(*) AS count, seen_patients
FROM predictions WHERE label IS NOT NULL GROUP BY ALL
UNION ALL
SELECT experiment, fold, cohort, part, 'patient', label, predicted, count(*), seen_patients
FROM patient_predictions WHERE label IS NOT NULL GROUP BY ALL;
