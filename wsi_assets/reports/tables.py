"""The tables of an experiment's results, for its page and its paper."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from statistics import fmean

import numpy as np

from wsi_assets.cohorts.clinical import numbers_among, stated
from wsi_assets.doubts import marks_among
from wsi_assets.errors import StudyError
from wsi_assets.evaluation.judging import RESAMPLES
from wsi_assets.reports.charts import Exhibit
from wsi_assets.reports.citations import cite
from wsi_assets.reports.disclosure import rounded
from wsi_assets.reports.experiment import Experiment, TestSet
from wsi_assets.reports.wording import Row, capitalised, metric_name

FLOW_TITLE, FLOW_CAPTION = "Flow of slides and patients", "A patient is left out with their last slide."
_OF_A_POINT = ("fold", "aim", "target", "threshold", "positives", "negatives")
_TESTS = {"bootstrap": "paired bootstrap", "delong": "paired DeLong"}
_COVERAGE = {
    None: " Coverage is the share of labels in their prediction set.",
    "value": " Coverage is the share of values within their interval.",
    "risk": "",
}
_COEFFICIENTS = {None: "Changes in the logit", "value": "Changes in the outcome", "risk": "Log hazard ratios"}
Patient = tuple[str, str]
"""A cohort, and an id."""
Texts = Mapping[Patient, list[str]]
"""One column's cells, for each of a patient's slides."""
Groups = Mapping[str, Collection[Patient]]
_MOST_CATEGORIES, _MOST_OUTCOMES = 12, 5
_MIXED, _WITHHELD = "differs between slides", "other values"


def result_tables(experiment: Experiment) -> list[Exhibit]:
    others = [_by_fold(experiment), _subgroups(experiment), _comparisons(experiment), *_queried(experiment)]
    return [*map(_performance, experiment.test_sets), *(_marked(experiment, table) for table in others if table)]


def flow_table(experiment: Experiment) -> Exhibit:
    words = {"excluded": "left out, {}", "outcome": "analysed: {}"}
    rows = [
        {"cohort": step["cohort"], "step": words.get(step["kind"], "{}").format(step["reason"])}
        | {name: step[name] for name in ("slides", "patients")}
        for step in experiment.flow
    ]
    return Exhibit("flow", FLOW_TITLE, FLOW_CAPTION, rows)


def _marked(experiment: Experiment, table: Exhibit) -> Exhibit:
    """Give it the marks of each cohort whose results it holds. One that names no cohort is of the experiment's own."""
    cohorts = {row.get("cohort", experiment.row["cohort"]) for row in table.rows}
    marks = (mark for test_set in experiment.test_sets if test_set.cohort in cohorts for mark in test_set.marks)
    return replace(table, marks=marks_among(marks))


def _estimate(row: Row, value: str = "value") -> Row:
    return {"patients": row["patients"], value: row[value], "CI low": row["low"], "CI high": row["high"]}


def _performance(test_set: TestSet) -> Exhibit:
    rows = [
        {"measure": capitalised(metric_name(metric, test_set.experiment.classes)), "by": level}
        | _estimate(row)
        | {"mean of folds": row["fold_mean"], "SD of folds": row["fold_sd"], "note": row["note"]}
        for level in dict.fromkeys((test_set.experiment.unit, "patient"))
        for metric, row in test_set.pooled(level).items()
        if not metric.startswith("log_rank")
    ]
    caption = f"All folds' predictions for {test_set.in_words}, pooled, with 95% intervals."
    if excluded := test_set.headline["excluded"]:
        caption += f" Unusable slides, which are left out: {excluded:,}."
    return test_set.labelled(Exhibit("performance", "Performance", caption, rows))


def _by_fold(experiment: Experiment) -> Exhibit:
    rows = [
        {name: row[name] for name in ("cohort", "part", "fold")} | _estimate(row) | {"note": row["note"]}
        for row in experiment.by_fold
    ]
    title = f"{capitalised(metric_name(experiment.metric))} of each fold"
    return Exhibit("folds", title, f"By {experiment.unit}, with 95% intervals.", rows)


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


def _comparisons(experiment: Experiment) -> Exhibit:
    rows = [
        {"against": row["baseline"], "cohort": row["cohort"], "part": row["part"]}
        | _estimate(row, "difference")
        | {"p": row["p_value"], "p, Holm": row["p_holm"], "of comparisons": row["comparisons"]}
        | {
            "test": _TESTS.get(row["method"]),
            "the other's marks": " ".join(row["marks"] or ()) or None,
            "note": row["note"],
        }
        for row in experiment.comparisons
    ]
    caption = (
        f"This experiment's {metric_name(experiment.metric)} minus the other's, by patient and within folds, on the "
        "patients that both tested. The intervals and the plain p allow for one comparison. The other p is "
        f"adjusted by Holm's method{cite('holm')} for all comparisons of this outcome in that cohort. "
        f"A bootstrap's p cannot fall below {2 / RESAMPLES:g}."
    )
    return Exhibit("comparisons", "Against other experiments", caption, rows)


def _queried(experiment: Experiment) -> Iterator[Exhibit]:
    reviewed = experiment.rows(
        """SELECT cohort, part, level AS "by", metric AS measure, patients, corrected, unfit, value,
            low AS "CI low", high AS "CI high", note
        FROM reviewed_metrics WHERE experiment = $1 AND level IN ($2, 'patient')
        ORDER BY part DESC, cohort, level DESC, metric <> $3, metric""",
        experiment.unit,
        experiment.metric,
    )
    yield Exhibit(
        "reviewed",
        "Performance as reviewed",
        "The same predictions, with the labels that reviewers corrected and without the slides that they ruled out. "
        "They saw the predictions, so this flatters the model.",
        [row | {"measure": capitalised(metric_name(row["measure"], experiment.classes))} for row in reviewed],
    )
    yield Exhibit(
        "operating_points",
        "Operating points",
        f"Each fold's threshold on its probability of {''.join(experiment.classes[1:])}, which is the positive class, "
        "and the validation patients that it had for setting it.",
        [{name: point[name] for name in _OF_A_POINT} for point in experiment.operating_points],
    )
    yield Exhibit(
        "selection",
        "Choice within each fold",
        f"Each member's {metric_name(experiment.metric)} and loss on the fold's validation {experiment.unit}s.",
        experiment.rows(
            """SELECT fold, member, validation, validation_loss AS loss, CASE WHEN chosen THEN 'yes' END AS chosen
            FROM selections WHERE experiment = $1 AND validation_loss NOT NULL ORDER BY fold, validation DESC, loss"""
        ),
    )
    terms = experiment.rows(
        """SELECT term, output, count(*) AS folds, avg(coefficient) AS mean, stddev_samp(coefficient) AS "SD",
            min(coefficient) AS lowest, max(coefficient) AS highest
        FROM covariate_effects WHERE experiment = $1
        GROUP BY term, output ORDER BY starts_with(term, 'image'), term, output"""
    )
    yield Exhibit(
        "coefficients",
        "Coefficients of the covariates' model",
        f"{_COEFFICIENTS[experiment.quantity]}, for one unit of a number, or for a category "
        "against the commonest, which has no row. The image's unit is that of its own prediction, and 0 means that a "
        "fold left it out. The figures are over folds, which share patients, and give no interval.",
        [row for row in terms if " = " not in row["term"] or experiment.printable(*row["term"].split(" = ", 1))],
    )
    yield Exhibit(
        "trust",
        f"{'Calibration and novelty' if experiment.classes else 'Novelty'} in external cohorts",
        f"By slide, of the model that scores new scans: {experiment.scoring_model}." + _COVERAGE[experiment.quantity],
        experiment.rows(
            "SELECT * EXCLUDE (experiment, seen_patients, key) FROM trust_metrics WHERE experiment = $1 ORDER BY cohort"
        ),
    )
    yield Exhibit(
        "nearest_neighbours",
        "Nearest neighbours",
        "The features alone, by a vote of training patches. Each figure is a mean over folds.",
        experiment.rows(
            """SELECT cohort, part, level AS "by", avg(accuracy) AS accuracy,
                avg(balanced_accuracy) AS balanced_accuracy, avg(auc) AS "AUC"
            FROM knn_metrics WHERE experiment = $1 AND part <> 'val'
            GROUP BY cohort, part, level ORDER BY cohort, part, level = 'patient', level"""
        ),
    )
    yield Exhibit(
        "annotations",
        "Heatmaps against annotations",
        "Each figure is a mean over slides.",
        experiment.rows(
            """SELECT cohort, part, annotator, count(*) AS slides, avg(threshold) AS threshold,
                avg(dice) AS "Dice", avg(iou) AS "IoU", avg(kappa) AS kappa
            FROM annotation_metrics WHERE experiment = $1 GROUP BY ALL ORDER BY ALL"""
        ),
    )


def patient_table(experiment: Experiment, columns: Mapping[str, bool]) -> Exhibit:
    """`columns` says of each whether it holds codes."""
    slides = experiment.rows("FROM flow_slides WHERE experiment = $1 AND excluded IS NULL")
    groups = _groups(experiment, slides)
    slides_of = Counter((slide["cohort"], slide["case_id"]) for slide in slides)
    rows = [
        _row("Patients", None, {name: f"{len(own):,}" for name, own in groups.items()}),
        _row("Slides", None, {name: f"{sum(map(slides_of.__getitem__, own)):,}" for name, own in groups.items()}),
    ]
    for column, texts in _columns(experiment, list(columns)).items():
        rows += _described(experiment, column, texts, {} if columns[column] else _numbers(column, texts), groups)
    caption = (
        "Those who were analysed. A category has its patients and their share, and a number its median and quartiles. "
        "Where a patient's slides differ in a number, their mean counts."
    )
    return Exhibit("patients", "Patients", caption, rows)


def _groups(experiment: Experiment, slides: list[Row]) -> Groups:
    """Return the patients of each column of the table: each cohort, and each outcome of the first if those are few."""
    own = experiment.row["cohort"]
    outcomes = [step["reason"] for step in experiment.flow if (step["cohort"], step["kind"]) == (own, "outcome")]

    def patients(**wanted: str) -> set[Patient]:
        return {(slide["cohort"], slide["case_id"]) for slide in slides if wanted.items() <= slide.items()}

    groups = {f"{own}: all": patients(cohort=own)}
    if len(outcomes) <= _MOST_OUTCOMES:
        groups |= {f"{own}: {outcome}": patients(cohort=own, outcome=outcome) for outcome in outcomes}
    external = dict.fromkeys(step["cohort"] for step in experiment.flow if step["cohort"] != own)
    return groups | {f"{cohort} (external)": patients(cohort=cohort) for cohort in external}


def _columns(experiment: Experiment, names: list[str]) -> dict[str, dict[Patient, list[str]]]:
    cells = experiment.rows(
        """SELECT name, cohort, case_id, value
        FROM (FROM slide_attributes UNION ALL SELECT cohort, slide_id, 'label', label FROM slides WHERE label NOT NULL)
        JOIN flow_slides USING (cohort, slide_id)
        WHERE experiment = $1 AND excluded IS NULL AND list_contains($2, name) ORDER BY ALL""",
        names,
    )
    columns: dict[str, dict[Patient, list[str]]] = defaultdict(lambda: defaultdict(list))
    for cell in cells:
        is_a_class = experiment.classes and cell["name"] == experiment.row["target"]  # It may be called NA.
        if is_a_class or stated(cell["value"]):
            columns[cell["name"]][cell["cohort"], cell["case_id"]].append(cell["value"])
    return columns


def _numbers(column: str, texts: Texts) -> dict[Patient, float]:
    """Return nothing unless the column holds numbers, and too many to list."""
    distinct = {text: text for own in texts.values() for text in own}
    with suppress(StudyError):
        if len(distinct) > _MOST_CATEGORIES and (numbers := numbers_among(distinct, column)):
            return {patient: fmean(map(numbers.__getitem__, own)) for patient, own in texts.items()}
    return {}


def _described(
    experiment: Experiment, column: str, texts: Texts, numbers: Mapping[Patient, float], groups: Groups
) -> Iterator[Row]:
    def shares(value: str, patients: Collection[Patient]) -> Row:
        return _row(column, value, {name: _share(own, patients) for name, own in groups.items()})

    holders = defaultdict(set)
    for patient, own in texts.items():
        holders[_MIXED if len(set(own)) > 1 else experiment.printable(column, own[0]) or _WITHHELD].add(patient)
    if numbers:
        values = {name: [numbers[one] for one in own if one in numbers] for name, own in groups.items()}
        yield _row(column, "median (quartiles)", {name: _quartiles(own) for name, own in values.items()})
    elif holders.keys() <= {_MIXED, _WITHHELD}:
        return
    elif len(holders.keys() - {_MIXED, _WITHHELD}) > _MOST_CATEGORIES:
        counts = {name: len({text for one in own for text in texts.get(one, ())}) for name, own in groups.items()}
        yield _row(column, "different values", {name: f"{count:,}" for name, count in counts.items()})
    else:
        yield from (shares(value, holders[value]) for value in sorted(holders, key=_as_people_sort))
    if missing := {patient for own in groups.values() for patient in own if patient not in texts}:
        yield shares("missing", missing)


def _row(column: str, value: str | None, cells: Mapping[str, str]) -> Row:
    return {"characteristic": column, "value": value, **cells}


def _share(group: Collection[Patient], patients: Collection[Patient]) -> str:
    count = sum(patient in patients for patient in group)
    return f"{count:,} ({count / len(group):.1%})" if group else ""


def _quartiles(values: list[float]) -> str:
    if not values:
        return ""
    low, median, high = map(rounded, np.quantile(values, [0.25, 0.5, 0.75]))
    return f"{median} ({low} to {high})"


def _as_people_sort(value: str) -> tuple[bool, str]:
    return value in {_MIXED, _WITHHELD}, re.sub(r"\d+", lambda digits: digits[0].zfill(9), value)
