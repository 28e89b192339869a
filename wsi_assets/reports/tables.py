"""The tables of an experiment's results, for its page and its paper."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from statistics import fmean

import numpy as np

from wsi_assets.cohorts.clinical import numbers_among, stated
from wsi_assets.cohorts.spellings import as_people_sort
from wsi_assets.doubts import marks_among
from wsi_assets.errors import StudyError
from wsi_assets.evaluation.judging import RESAMPLES
from wsi_assets.reports.charts import Exhibit
from wsi_assets.reports.citations import cite
from wsi_assets.reports.disclosure import rounded
from wsi_assets.reports.experiment import OF_SURVIVAL, Experiment, TestSet
from wsi_assets.reports.wording import Row, capitalised, metric_name

_INTERVAL = 'low AS "CI low", high AS "CI high"'
_TABLES = {
    "folds": (
        "{metric} of each fold",
        "By {unit}, with 95% intervals.",
        f"""SELECT cohort, part, fold, patients, value, {_INTERVAL}, note FROM metric_values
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
_CELLS = """SELECT cohort, outcome, list(value) FILTER (value NOT NULL) AS cells FROM flow_slides
    LEFT JOIN (
        FROM (FROM slide_attributes UNION ALL SELECT cohort, slide_id, 'label', label FROM slides) WHERE name = $name
    ) USING (cohort, slide_id)
    WHERE experiment = $experiment AND excluded IS NULL GROUP BY cohort, outcome, case_id"""
Patient = list[str]
"""What their slides state in one column of the sheet."""
_MOST_CATEGORIES, _MOST_OUTCOMES = 12, 5
_MIXED, _WITHHELD, _MISSING = _UNNAMED = "differs between slides", "other values", "missing"


def result_tables(experiment: Experiment) -> list[Exhibit]:
    tables = [_performance(test_set) for test_set in experiment.test_sets]
    for table in filter(None, (_subgroups(experiment), *_queried(experiment))):
        cohorts = {row.get("cohort", experiment.row["cohort"]) for row in table.rows}
        marks = (mark for test_set in experiment.test_sets if test_set.cohort in cohorts for mark in test_set.marks)
        tables.append(replace(table, marks=marks_among(marks)))
    return tables


def _estimate(row: Row) -> Row:
    return {"patients": row["patients"], "value": row["value"], "CI low": row["low"], "CI high": row["high"]}


def _performance(test_set: TestSet) -> Exhibit:
    rows = [
        {"measure": capitalised(metric_name(metric, test_set.experiment.classes)), "by": level}
        | _estimate(row)
        | {"mean of folds": row["fold_mean"], "SD of folds": row["fold_sd"], "note": row["note"]}
        for level in dict.fromkeys((test_set.experiment.unit, "patient"))
        for metric, row in test_set.pooled(level).items()
        if not OF_SURVIVAL.match(metric)
    ]
    caption = f"All folds' predictions for {test_set.in_words}, pooled, with 95% intervals."
    if excluded := test_set.headline["excluded"]:
        caption += f" Unusable slides, which are left out: {excluded:,}."
    return test_set.labelled(Exhibit("performance", "Performance", caption, rows))


def _subgroups(experiment: Experiment) -> Exhibit:
    rows = [
        {"cohort": row["cohort"], "part": row["part"], "column": row["subgroup"], "group": row["subgroup_value"]}
        | _estimate(row)
        | {"note": row["note"]}
        for test_set in experiment.test_sets
        for row in test_set.subgroups
    ]
    caption = f"By {experiment.unit}, with 95% intervals, which do not allow for the number of groups."
    return Exhibit("subgroups", f"{capitalised(metric_name(experiment.metric))} in subgroups", caption, rows)


def _queried(experiment: Experiment) -> Iterator[Exhibit]:
    words = {
        "metric": metric_name(experiment.metric),
        "unit": experiment.unit,
        "coefficients": _COEFFICIENTS[experiment.quantity],
        "scoring_model": experiment.scoring_model,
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


def patient_table(experiment: Experiment, columns: Mapping[str, bool]) -> Exhibit:
    """`columns` says of each whether it holds codes."""
    steps = _groups(experiment)
    rows = [
        {"characteristic": noun.capitalize(), "value": None} | {name: f"{step[noun]:,}" for name, step in steps.items()}
        for noun in ("patients", "slides")
    ]
    for column in sorted(columns):
        is_a_class = experiment.classes and column == experiment.row["target"]  # It may be called NA.
        groups: dict[str, list[Patient]] = {name: [] for name in steps}
        for row in experiment.rows(_CELLS, name=column):
            for name, step in steps.items():
                if step["cohort"] == row["cohort"] and (step["kind"] == "analysed" or step["reason"] == row["outcome"]):
                    groups[name].append([cell for cell in row["cells"] or () if is_a_class or stated(cell)])
        rows += _described(experiment, column, groups, holds_codes=columns[column])
    caption = (
        "Those who were analysed. A category has its patients and their share, and a number its median and quartiles. "
        "Where a patient's slides differ in a number, their mean counts."
    )
    return Exhibit("patients", "Patients", caption, rows)


def _groups(experiment: Experiment) -> dict[str, Row]:
    """Return the step of the flow behind each column: each cohort, and each outcome of the first if those are few."""
    own, *external = (step for step in experiment.flow if step["kind"] == "analysed")
    outcomes = [step for step in experiment.flow if (step["cohort"], step["kind"]) == (own["cohort"], "outcome")]
    groups = {f"{own['cohort']}: all": own}
    if len(outcomes) <= _MOST_OUTCOMES:
        groups |= {f"{own['cohort']}: {step['reason']}": step for step in outcomes}
    return groups | {f"{step['cohort']} (external)": step for step in external}


def _described(
    experiment: Experiment, column: str, groups: Mapping[str, list[Patient]], *, holds_codes: bool
) -> Iterator[Row]:
    def row(value: str, cell_of: Callable[[list[Patient]], str]) -> Row:
        return {"characteristic": column, "value": value} | {name: cell_of(own) for name, own in groups.items()}

    def category(patient: Patient) -> str:
        if len(set(patient)) == 1:
            return experiment.printable(column, patient[0]) or _WITHHELD
        return _MIXED if patient else _MISSING

    def shares(value: str) -> Row:
        return row(value, lambda own: _share([category(patient) == value for patient in own]))

    everyone = [patient for own in groups.values() for patient in own]
    categories = set(map(category, everyone))
    numbers = {} if holds_codes else _numbers(column, set().union(*everyone))
    if numbers:
        yield row("median (quartiles)", lambda own: _quartiles(own, numbers))
    elif categories.issubset(_UNNAMED):
        return
    elif len(categories.difference(_UNNAMED)) > _MOST_CATEGORIES:
        yield row("different values", lambda own: f"{len(set().union(*own)):,}")
    else:
        yield from map(
            shares, sorted(categories - {_MISSING}, key=lambda name: (name in _UNNAMED, as_people_sort(name)))
        )
    if _MISSING in categories:
        yield shares(_MISSING)


def _numbers(column: str, texts: set[str]) -> dict[str, float]:
    """Return nothing unless the texts are numbers, and too many to list."""
    with suppress(StudyError):
        return numbers_among({text: text for text in texts}, column) if len(texts) > _MOST_CATEGORIES else {}
    return {}


def _share(hits: list[bool]) -> str:
    return f"{sum(hits):,} ({fmean(hits):.1%})" if hits else ""


def _quartiles(patients: list[Patient], numbers: Mapping[str, float]) -> str:
    values = [fmean(numbers[cell] for cell in patient) for patient in patients if patient]
    if not values:
        return ""
    low, median, high = map(rounded, np.quantile(values, [0.25, 0.5, 0.75]))
    return f"{median} ({low} to {high})"
