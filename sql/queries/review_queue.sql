-- What the viewer asks a reviewer to look at, most pressing first, whether or not it has been reviewed since.
WITH present AS (
    FROM scores UNION ALL BY NAME FROM chained_scores
), classes AS (
    FROM slide_predictions
    JOIN (SELECT DISTINCT experiment, cohort, part, slide_id, label FROM predictions)
        USING (experiment, cohort, part, slide_id)
    WHERE part IN ('test', 'external')
), outcomes AS (
    SELECT experiment, cohort, case_id, slide_id AS bag, observed, event,
        avg(predicted) AS value, avg(risk_percentile) AS percentile,
        percent_rank() OVER (PARTITION BY experiment, cohort ORDER BY abs(value - observed)) AS miss,
        100 * percent_rank() OVER (PARTITION BY experiment, cohort ORDER BY observed DESC) AS shortness
    FROM outcome_predictions WHERE part IN ('test', 'external') AND observed IS NOT NULL
    GROUP BY experiment, cohort, case_id, slide_id, observed, event
), outcome_slides AS (
    FROM outcomes
    JOIN (SELECT DISTINCT experiment, cohort, case_id, slide_id FROM splits) USING (experiment, cohort, case_id)
    ANTI JOIN (FROM flow_slides WHERE excluded IS NOT NULL) USING (experiment, cohort, slide_id)
    WHERE slide_id = coalesce(bag, slide_id)  -- A patient's bag stands for each slide that is in it.
), baselines AS (  -- They are blind to the image or to the covariates, so their errors are nothing to check.
    SELECT experiment || unnest(['__covariates_only', '__image_only']) AS experiment
    FROM experiments WHERE covariates <> []
), errors AS (
    SELECT experiment, cohort, slide_id, confidence AS urgency,
        format('{}, predicted {} at {:.0f}%', label, predicted, 100 * confidence) AS detail
    FROM classes WHERE predicted <> label
    UNION ALL  -- The tenth of numbers that were missed by most.
    SELECT experiment, cohort, slide_id, miss, format('{:.4g}, predicted {:.3g}', observed, value)
    FROM outcome_slides WHERE event IS NULL AND miss >= 0.9
    UNION ALL  -- An early event at a low risk, or a long life at a high one. Early censoring contradicts nothing.
    SELECT experiment, cohort, slide_id, if(event, abs(percentile - shortness), percentile - shortness) / 100 AS gap,
        format('{} at {:g}, risk percentile {:.0f}', if(event, 'event', 'censored'), observed, percentile)
    FROM outcome_slides WHERE event IS NOT NULL AND gap > 0.5
), doubtful_masks AS (
    SELECT cohort AS holder, subject, starts_with(kind, 'scan_') AS is_scan,
        string_agg(replace(regexp_replace(kind, '^scan_', ''), '_', ' '), ', ' ORDER BY kind) AS detail
    FROM warnings WHERE regexp_matches(kind, '^(scan_)?(much_|possible_|grey_left_out|outline_)') GROUP BY ALL
), files AS (
    SELECT cohort, NULL AS inbox, slide_id, status FROM slides
    UNION ALL SELECT NULL, inbox, scan_id, status FROM scores
)
SELECT reason, cohort, inbox, slide_id, experiment, detail, model_version FROM (
    SELECT 'doubtful' AS reason, NULL AS cohort, inbox, scan_id AS slide_id, experiment, warning AS detail,
        -confidence AS urgency, NULL AS case_id, model_version
    FROM present WHERE doubtful
    UNION ALL
    SELECT 'discordant', NULL, inbox, scan_id, experiment,
        concat_ws(': ', case_id, coalesce(predicted, risk_group || ' risk', format('{:.3g}', predicted_value), status)),
        0, case_id, model_version
    FROM present SEMI JOIN (FROM case_scores WHERE discordant) USING (inbox, case_id, experiment)
    UNION ALL (
        SELECT 'error', cohort, NULL, slide_id, experiment, detail, urgency, NULL, NULL
        FROM errors ANTI JOIN baselines USING (experiment)
        QUALIFY row_number() OVER (PARTITION BY experiment ORDER BY urgency DESC, cohort, slide_id) <= 50
    )
    UNION ALL
    SELECT 'mask', cohort, inbox, slide_id, NULL, coalesce(detail, 'no tissue found'), (status = 'no_tissue')::INT,
        NULL, NULL
    FROM files LEFT JOIN (
        SELECT *, unnest(list_distinct([subject, regexp_replace(subject, '^' || holder || '/', '')])) AS id
        FROM doubtful_masks  -- A subject may have its cohort before it.
    ) ON (holder, id, is_scan) = (coalesce(cohort, inbox), slide_id, inbox IS NOT NULL)
    WHERE detail IS NOT NULL OR status = 'no_tissue'
)
ORDER BY list_position(['doubtful', 'discordant', 'error', 'mask'], reason),
    urgency DESC, inbox, case_id, cohort, slide_id;
