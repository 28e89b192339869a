-- One row per experiment and column that predicts its label without being kept apart by its splits.
CREATE TABLE shortcuts (
    experiment VARCHAR NOT NULL,
    "column" VARCHAR NOT NULL,
    balanced_accuracy DOUBLE NOT NULL,
    chance DOUBLE NOT NULL,
    advice VARCHAR NOT NULL  -- splits that keep its values apart, or why there are none
);

-- Student's t at 97.5%: tabulated, then Fisher's expansion.
CREATE MACRO t_975(df) AS
CASE WHEN df <= 4 THEN [12.7062, 4.3027, 3.1824, 2.7764][df]
ELSE 1.959964 + 2.372271 / df + 2.822499 / df ^ 2 + 2.555850 / df ^ 3 + 1.589534 / df ^ 4 END;

-- One row per ordered pair of experiments that test the same slides and labels in every fold.
-- Folds share patients, so the variance of the mean difference has Nadeau and Bengio's correction.
-- Folds that all test the same slides say nothing of other slides, and get no interval. Nor does a class of under ten patients.
CREATE VIEW paired_comparisons AS
WITH test_sets AS (
    SELECT experiment, cohort, bit_xor(hash(fold, slide_id, label)) AS signature,
        count(*) / count(DISTINCT fold) AS tested, count(DISTINCT slide_id) AS ever_tested
    FROM predictions WHERE part = 'test' GROUP BY experiment, cohort
), rarest AS (
    SELECT experiment, min(patients) AS cases FROM (
        SELECT experiment, count(DISTINCT case_id) AS patients FROM predictions WHERE part = 'test' GROUP BY experiment, label
    ) GROUP BY experiment
), pools AS (  -- The slides that a fold could train on, whatever its label fraction.
    SELECT experiment, count(*) FILTER (part = 'train') / any_value(label_fraction) / count(DISTINCT fold) AS trained
    FROM splits JOIN experiments USING (experiment) GROUP BY experiment
), folds AS (
    SELECT * FROM fold_metrics JOIN test_sets USING (experiment, cohort) JOIN pools USING (experiment)
    JOIN rarest USING (experiment)
    WHERE part = 'test' AND auc IS NOT NULL
), pairs AS (
    SELECT a.experiment, b.experiment AS baseline, count(*) AS folds, avg(a.auc) AS auc, avg(b.auc) AS baseline_auc,
        avg(a.auc - b.auc) AS difference, bool_or(a.seen_patients OR b.seen_patients) AS seen_patients,
        CASE WHEN any_value(a.ever_tested > a.tested AND a.cases >= 10) THEN
            t_975(count(*) - 1) * stddev_samp(a.auc - b.auc)
            * sqrt(1 / count(*) + any_value(a.tested / least(a.trained, b.trained)))
        END AS reach
    FROM folds AS a JOIN folds AS b USING (cohort, signature, fold)
    WHERE a.experiment <> b.experiment
    GROUP BY a.experiment, b.experiment
)
SELECT * EXCLUDE (reach, seen_patients), difference - reach AS difference_low, difference + reach AS difference_high,
    seen_patients
FROM pairs;
