-- One row per experiment, tested site and metric, in the unit that it trained on. An external site reads cohort/site.
CREATE VIEW site_metrics AS
SELECT experiment, CASE part WHEN 'external' THEN cohort || '/' ELSE '' END || subgroup_value AS site,
    concat_ws(':', metric, class) AS metric, patients, value, low, high, note, cohort, part, level, excluded,
    seen_patients
FROM all_metrics WHERE kind = 'site';

-- One row per experiment and column that predicts its label, and one more for each value of a column that has few.
CREATE VIEW confounder_metrics AS
SELECT experiment, subgroup AS "column",
    subgroup_value AS within,  -- NULL for all values, with patients compared only if they share one
    metric, patients, value, low, high,
    alone,                     -- what a column of few values gives with no model, fitted on these same patients
    note, cohort, level, seen_patients
FROM all_metrics
JOIN (SELECT experiment, subgroup, value AS alone FROM all_metrics WHERE kind = 'confounder_alone')
    USING (experiment, subgroup)
WHERE kind = 'confounder';

-- One row per sweep, tested cohort and member. Where the sweep selects, its best or ensemble stands for the members.
CREATE VIEW panel_metrics AS
WITH members AS (
    FROM experiments
    WHERE sweep NOT NULL AND experiment NOT IN (
        SELECT experiment || unnest(['__image_only', '__covariates_only']) FROM experiments
    )
    QUALIFY selection NOT NULL OR count(selection) OVER (PARTITION BY sweep) = 0
), positives AS (
    SELECT experiment, cohort, part, count(*) FILTER (event OR label = classes[2]) AS positives
    FROM all_predictions JOIN (SELECT experiment, classes, task FROM members) USING (experiment)
    WHERE kind = 'pooled' AND level = 'patient' AND (len(classes) = 2 OR task = 'survival')
    GROUP BY ALL
), pooled AS (
    FROM all_metrics WHERE kind = 'pooled' AND part <> 'val' AND subgroup IS NULL AND class IS NULL
), tests AS (
    SELECT sweep, experiment, target, cohort, part, level, patients,
        CASE WHEN len(classes) = 2 THEN classes[2] END AS positive,
        positives,  -- patients of that class, or with the event
        metric, value, low, high, auprc, chance_p AS p_value, note, seen_patients
    FROM (SELECT sweep, experiment, target, classes, unit AS level, metric FROM members)
    JOIN pooled USING (experiment, level, metric)
    LEFT JOIN positives USING (experiment, cohort, part)
    LEFT JOIN (SELECT experiment, cohort, part, level, value AS auprc FROM pooled WHERE metric = 'auprc')
        USING (experiment, cohort, part, level)
), stepped AS (  -- Benjamini and Hochberg's method, over the members that could be tested.
    SELECT *, p_value * count(p_value) OVER family / count(p_value) OVER (family ORDER BY p_value) AS step
    FROM tests WINDOW family AS (PARTITION BY sweep, cohort, part)
)
SELECT * EXCLUDE (step),
    CASE WHEN p_value NOT NULL THEN min(step) OVER (PARTITION BY sweep, cohort, part ORDER BY p_value DESC) END AS q_value
FROM stepped;

-- One row per cohort and set of features: how well a slide's mean feature tells its site. Lower is more robust.
CREATE TABLE site_signal (
    cohort VARCHAR NOT NULL,
    features VARCHAR NOT NULL,  -- the encoder or the folder; empty for a folder with no name
    sites INTEGER NOT NULL,     -- the largest 50 of those with ten patients or more
    patients INTEGER NOT NULL,  -- at most 100 of each
    balanced_accuracy DOUBLE,
    low DOUBLE,                 -- 95%
    high DOUBLE,
    chance DOUBLE NOT NULL,
    auc DOUBLE,                 -- the mean of each site against the rest
    key VARCHAR NOT NULL
);
