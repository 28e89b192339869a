"""A paper's first table: who the patients were, by their class or by the image's risk group."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from statistics import fmean

import numpy as np
from scipy.stats import chi2_contingency, mannwhitneyu

from wsi_assets.cohorts.clinical import numbers_among, stated
from wsi_assets.cohorts.spellings import as_people_sort
from wsi_assets.errors import StudyError
from wsi_assets.recipes import COVARIATES_ONLY
from wsi_assets.reports.charts import Exhibit
from wsi_assets.reports.disclosure import rounded
from wsi_assets.reports.experiment import Experiment
from wsi_assets.reports.wording import Row, p_cell

_PATIENTS = """SELECT cohort, case_id, count(*) AS slides, any_value(outcome) AS outcome,
        any_value(risk_group) AS risk_group, any_value(value) AS risk
    FROM flow_slides LEFT JOIN (
        SELECT cohort, case_id, risk_group, value FROM all_predictions
        WHERE experiment = $by AND kind = 'pooled' AND level = 'patient' AND part IN ('test', 'external')
    ) USING (cohort, case_id)
    WHERE experiment = $experiment AND excluded IS NULL GROUP BY ALL"""
_CELLS = """SELECT cohort, case_id, list(value) AS cells FROM flow_slides
    JOIN (FROM slide_attributes UNION ALL SELECT cohort, slide_id, 'label', label FROM slides) USING (cohort, slide_id)
    WHERE experiment = $experiment AND excluded IS NULL AND name = $name AND value NOT NULL GROUP BY ALL"""
_Cells = Mapping[str, list[list[str]]]
"""By group, what the slides of each of its patients state in one column of the sheet."""
_MOST_CATEGORIES, _MOST_OUTCOMES = 12, 5
_MIXED, _WITHHELD, _MISSING = _UNNAMED = "differs between slides", "other values", "missing"


def patient_table(experiment: Experiment, columns: Mapping[str, bool]) -> Exhibit:
    """`columns` says of each whether it holds codes."""
    patients = experiment.rows(_PATIENTS, by=experiment.baselines.get("image_only", experiment).name)
    groups = _groups(experiment, patients)
    compared = list(groups)[1:3] if experiment.quantity == "risk" else []
    rows = [
        _row("Patients", None, {name: f"{len(own):,}" for name, own in groups.items()}),
        _row("Slides", None, {name: f"{sum(one['slides'] for one in own):,}" for name, own in groups.items()}),
    ]
    caption = (
        "Those who were analysed. A category has its patients and their share, and a number its median and quartiles. "
        "Where a patient's slides differ in a number, their mean counts."
    )
    if compared:
        whose = "covariates'" if experiment.row["model"] == COVARIATES_ONLY else "image's own"
        risks = {name: [one["risk"] for one in own if one["risk"] is not None] for name, own in groups.items()}
        rows.append(_quartiles(f"The {whose} score", risks))
        caption += (
            f" The groups are of the tested patients, by the {whose} score. They are compared by the Mann\N{EN DASH}"
            "Whitney test, or by Pearson's χ² where its expected counts are large enough, without missing values."
        )
    for column in sorted(columns):
        is_a_class = experiment.classes and column == experiment.row["target"]  # It may be called NA.
        cells = {
            (one["cohort"], one["case_id"]): [cell for cell in one["cells"] if is_a_class or stated(cell)]
            for one in experiment.rows(_CELLS, name=column)
        }
        by_group = {name: [cells.get((o["cohort"], o["case_id"]), []) for o in own] for name, own in groups.items()}
        sides = [] if column == experiment.row["event"] else compared  # Its share ignores the time.
        numbers = {} if columns[column] else _numbers(column, set().union(*cells.values()))
        rows += _described(experiment, column, by_group, numbers, sides)
    return Exhibit("patients", "Patients", caption, [row | {"p": row.get("p")} for row in rows] if compared else rows)


def _groups(experiment: Experiment, patients: Sequence[Row]) -> dict[str, list[Row]]:
    """Return each column's patients: each cohort, and the first one's risk groups, or its classes if those are few."""
    cohort, *external = (row["cohort"] for row in experiment.rows_of("flow_counts", "AND kind = 'sheet' ORDER BY step"))
    own = [one for one in patients if one["cohort"] == cohort]
    groups = {f"{cohort}: all": own}
    if experiment.quantity == "risk":
        groups |= {f"{cohort}: {name} risk": [o for o in own if o["risk_group"] == name] for name in ("low", "high")}
    elif len(experiment.classes) <= _MOST_OUTCOMES:
        groups |= {f"{cohort}: {name}": [one for one in own if one["outcome"] == name] for name in experiment.classes}
    return groups | {f"{name} (external)": [one for one in patients if one["cohort"] == name] for name in external}


def _described(
    experiment: Experiment, column: str, groups: _Cells, numbers: Mapping[str, float], compared: Sequence[str]
) -> Iterator[Row]:
    """`numbers` has each cell's, unless they are categories."""

    def category(cells: list[str]) -> str:
        if len(set(cells)) == 1:
            return experiment.printable(column, cells[0]) or _WITHHELD
        return _MIXED if cells else _MISSING

    counts = {name: Counter(map(category, own)) for name, own in groups.items()}
    categories = set().union(*counts.values())
    if numbers:
        means = {name: [fmean(numbers[cell] for cell in one) for one in own if one] for name, own in groups.items()}
        sides = [means[name] for name in compared]
        yield _quartiles(column, means) | _tested(mannwhitneyu(*sides).pvalue if sides and all(sides) else None)
    elif categories.issubset(_UNNAMED):
        return
    elif len(categories.difference(_UNNAMED)) > _MOST_CATEGORIES:
        yield _row(column, "different values", {name: f"{len(set().union(*own)):,}" for name, own in groups.items()})
    else:
        first, *others = sorted(categories - {_MISSING}, key=lambda name: (name in _UNNAMED, as_people_sort(name)))
        known = [Counter(map(category, filter(None, groups[name]))) for name in compared]
        yield _shares(column, first, counts) | _tested(_chi_squared(known))
        yield from (_shares(column, name, counts) for name in others)
    if _MISSING in categories:
        yield _shares(column, _MISSING, counts)


def _chi_squared(sides: Sequence[Counter[str]]) -> float | None:
    """By Cochran's rule it needs an expected count of 1 in every cell, and of 5 in four fifths of them."""
    names = set().union(*sides)
    if len(names) < 2 or not all(sides):
        return None
    test = chi2_contingency([[side[name] for name in sorted(names)] for side in sides], correction=False)
    return float(test.pvalue) if test.expected_freq.min() >= 1 and (test.expected_freq >= 5).mean() >= 0.8 else None


def _numbers(column: str, texts: set[str]) -> dict[str, float]:
    """Return nothing unless the texts are numbers, and too many to list."""
    with suppress(StudyError):
        return numbers_among({text: text for text in texts}, column) if len(texts) > _MOST_CATEGORIES else {}
    return {}


def _row(characteristic: str, value: str | None, cells: Mapping[str, str]) -> Row:
    return {"characteristic": characteristic, "value": value, **cells}


def _tested(p: float | None) -> Row:
    return {} if p is None else {"p": p_cell(p)}


def _shares(column: str, value: str, counts: Mapping[str, Counter[str]]) -> Row:
    cells = {name: f"{own[value]:,} ({own[value] / own.total():.1%})" if own else "" for name, own in counts.items()}
    return _row(column, value, cells)


def _quartiles(characteristic: str, groups: Mapping[str, Sequence[float]]) -> Row:
    def cell(values: Sequence[float]) -> str:
        return "{} ({} to {})".format(*map(rounded, np.quantile(values, [0.5, 0.25, 0.75]))) if values else ""

    return _row(characteristic, "median (quartiles)", {name: cell(own) for name, own in groups.items()})
