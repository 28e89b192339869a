"""All that an experiment's page and its paper tell of its results: paragraphs, tables and charts."""

from collections.abc import Iterator
from dataclasses import replace

from wsi_assets.doubts import marks_among
from wsi_assets.evaluation.judging import RESAMPLES
from wsi_assets.reports.charts import Exhibit
from wsi_assets.reports.citations import cite
from wsi_assets.reports.experiment import Experiment
from wsi_assets.reports.performance import confounders, folds_and_subgroups, performance, sites
from wsi_assets.reports.ratios import ratios
from wsi_assets.reports.survival import survival
from wsi_assets.reports.wording import capitalised, estimate_cells, metric_name

_SUBJECTS = (performance, survival, folds_and_subgroups, ratios, confounders, sites)
"""Each tells of one test set."""
_INTERVAL = 'low AS "CI low", high AS "CI high"'
_TABLES = {
    "folds": (
        "{metric} of each fold",
        "By {unit}, with 95% intervals.",
        f"""SELECT cohort, part, fold, patients, events, value, {_INTERVAL}, note FROM metric_values LEFT JOIN (
            SELECT experiment, fold, cohort, part, count(DISTINCT case_id) FILTER (event) AS events
            FROM outcome_predictions WHERE event NOT NULL GROUP BY ALL
        ) USING (experiment, fold, cohort, part)
        WHERE experiment = $experiment AND level = $unit AND metric = $metric AND part IN ('test', 'external')
        ORDER BY part DESC, cohort, fold""",
    ),
    "comparisons": (
        "Against other experiments",
        "This experiment's {metric} minus the other's, by patient and within folds, on the patients that both tested. "
        "The intervals and the plain p allow for one comparison. The other p is adjusted by Holm's method"
        f"{cite('holm')} for all comparisons of this outcome in that cohort. "
        f"A bootstrap's p cannot fall below {2 / RESAMPLES:g}.",
        f"""SELECT baseline AS against, cohort, part, patients, difference, {_INTERVAL},
            p_value AS p, p_holm AS "p, Holm", comparisons AS "of comparisons",
            'paired ' || replace(method, 'delong', 'DeLong') AS test,
            array_to_string(marks, ' ') AS "the other's marks", note
        FROM model_comparisons
        LEFT JOIN (SELECT experiment AS baseline, cohort, marks FROM experiment_cohorts) USING (baseline, cohort)
        WHERE experiment = $experiment ORDER BY part DESC, cohort, baseline""",
    ),
    "reviewed": (
        "Performance as reviewed",
        "The same predictions, with the labels that reviewers corrected and without the slides that they ruled out. "
        "They saw the predictions, so this flatters the model.",
        f"""SELECT cohort, part, level AS "by", metric AS measure, patients, corrected, unfit, value, {_INTERVAL}, note
        FROM reviewed_metrics WHERE experiment = $experiment AND level IN ($unit, 'patient')
        ORDER BY part DESC, cohort, level DESC, metric <> $metric, metric""",
    ),
    "operating_points": (
        "Operating points",
        "Each fold's threshold on its probability of the positive class, and the validation patients who set it.",
        """SELECT fold, positive, aim, target, threshold, positives, negatives FROM operating_points
        WHERE experiment = $experiment ORDER BY fold""",
    ),
    "selection": (
        "Choice within each fold",
        "Each member's {metric} and loss on the fold's validation {unit}s.",
        """SELECT fold, member, validation, validation_loss AS loss, CASE WHEN chosen THEN 'yes' END AS chosen
        FROM selections WHERE experiment = $experiment AND loss NOT NULL ORDER BY fold, validation DESC, loss""",
    ),
    "coefficients": (
        "Coefficients of the covariates' model",
        "{coefficients}, for one unit of a number, or for a category against the commonest, which has no row. The "
        "image's unit is that of its own prediction, and 0 means that a fold left it out. The figures are over folds, "
        "which share patients, and give no interval.",
        """SELECT term, output, count(*) AS folds, avg(coefficient) AS mean, stddev_samp(coefficient) AS "SD",
            min(coefficient) AS lowest, max(coefficient) AS highest
        FROM covariate_effects WHERE experiment = $experiment
        GROUP BY term, output ORDER BY starts_with(term, 'image'), term, output""",
    ),
    "trust": (
        "Trust in external cohorts",
        "By slide, of the model that scores new scans: {scoring_model}. Any coverage is the share of outcomes within "
        "their prediction set or interval.",
        """SELECT * EXCLUDE (experiment, seen_patients, key) FROM trust_metrics
        WHERE experiment = $experiment ORDER BY cohort""",
    ),
    "nearest_neighbours": (
        "Nearest neighbours",
        "The features alone, by a vote of training patches. Each figure is a mean over folds.",
        """SELECT cohort, part, level AS "by", avg(accuracy) AS accuracy,
            avg(balanced_accuracy) AS balanced_accuracy, avg(auc) AS "AUC"
        FROM knn_metrics WHERE experiment = $experiment AND part <> 'val'
        GROUP BY cohort, part, level ORDER BY cohort, part, level = 'patient', level""",
    ),
    "annotations": (
        "Heatmaps against annotations",
        "Each figure is a mean over slides.",
        """SELECT cohort, part, annotator, count(*) AS slides, avg(threshold) AS threshold,
            avg(dice) AS "Dice", avg(iou) AS "IoU", avg(kappa) AS kappa
        FROM annotation_metrics WHERE experiment = $experiment GROUP BY ALL ORDER BY ALL""",
    ),
}
"""Each has a title, a caption and a query. One without rows is left out."""
_COEFFICIENTS = {None: "Changes in the logit", "value": "Changes in the outcome", "risk": "Log hazard ratios"}


def findings_of(experiment: Experiment) -> tuple[list[str], list[Exhibit], list[Exhibit]]:
    """Return its paragraphs, its tables and its charts."""
    told = [list(filter(None, subject(test_set))) for test_set in experiment.test_sets for subject in _SUBJECTS]
    paragraphs = (" ".join(one for one in own if isinstance(one, str)) for own in told)
    exhibits = [one for own in told for one in own if isinstance(one, Exhibit)]
    tables = [one for one in exhibits if not one.figure]
    for table in filter(None, (_subgroups(experiment), *_queried(experiment))):
        cohorts = {row.get("cohort", experiment.row["cohort"]) for row in table.rows}
        marks = (mark for test_set in experiment.test_sets if test_set.cohort in cohorts for mark in test_set.marks)
        tables.append(replace(table, marks=marks_among(marks)))
    return list(filter(None, paragraphs)), tables, [one for one in exhibits if one.figure]


def _subgroups(experiment: Experiment) -> Exhibit:
    rows = [
        {"cohort": row["cohort"], "part": row["part"], "column": row["subgroup"], "group": row["subgroup_value"]}
        | {**estimate_cells(row), "note": row["note"]}
        for test_set in experiment.test_sets
        for row in test_set.subgroups
    ]
    caption = f"By {experiment.unit}, with 95% intervals, which do not allow for the number of groups."
    return Exhibit("subgroups", f"{capitalised(metric_name(experiment.metric))} in subgroups", caption, rows)


def _queried(experiment: Experiment) -> Iterator[Exhibit]:
    # For a sweep's best, the folds that score new scans are not those whose results are reported.
    best = next((row["member"] for row in experiment.selections if row["deployed"]), None)
    words = {
        "metric": metric_name(experiment.metric),
        "unit": experiment.unit,
        "coefficients": _COEFFICIENTS[experiment.quantity],
        "scoring_model": f"all folds of {best} alone, and not each fold's choice" if best else "all its folds",
    }
    for name, (title, caption, query) in _TABLES.items():
        rows = experiment.rows(query)
        if name == "reviewed":
            rows = [row | {"measure": capitalised(metric_name(row["measure"], experiment.classes))} for row in rows]
        elif name == "coefficients":
            rows = [
                row for row in rows if " = " not in row["term"] or experiment.printable(*row["term"].split(" = ", 1))
            ]
        yield Exhibit(name, capitalised(title.format(**words)), caption.format(**words), rows)
