"""A paper's first table: who the patients were, by their class or by the image's risk group."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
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
Patient = list[str]
"""What their slides state in one column of the sheet."""
_MOST_CATEGORIES, _MOST_OUTCOMES = 12, 5
_MIXED, _WITHHELD, _MISSING = _UNNAMED = "differs between slides", "other values", "missing"


def patient_table(experiment: Experiment, columns: Mapping[str, bool]) -> Exhibit:
    """`columns` says of each whether it holds codes."""
    patients = experiment.rows(_PATIENTS, by=experiment.baselines.get("image_only", experiment).name)
    groups, is_survival = _groups(experiment, patients), experiment.quantity == "risk"
    compared = list(groups)[1:3] if is_survival else []

    def row(characteristic: str, value: str | None, cell_of: Callable[[Sequence[Row]], str]) -> Row:
        cells = {name: cell_of(own) for name, own in groups.items()}
        return {"characteristic": characteristic, "value": value} | cells | ({"p": None} if compared else {})

    rows = [
        row("Patients", None, lambda own: f"{len(own):,}"),
        row("Slides", None, lambda own: f"{sum(one['slides'] for one in own):,}"),
    ]
    caption = (
        "Those who were analysed. A category has its patients and their share, and a number its median and quartiles. "
        "Where a patient's slides differ in a number, their mean counts."
    )
    if is_survival:
        whose = "covariates'" if experiment.row["model"] == COVARIATES_ONLY else "image's own"
        rows.append(row(f"The {whose} score", "median (quartiles)", lambda own: _quartiles([o["risk"] for o in own])))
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
        found = _described(experiment, column, by_group, sides, holds_codes=columns[column])
        rows += [dict.fromkeys(rows[0]) | one for one in found]
    return Exhibit("patients", "Patients", caption, rows)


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
    experiment: Experiment,
    column: str,
    groups: Mapping[str, list[Patient]],
    compared: Sequence[str],
    *,
    holds_codes: bool,
) -> Iterator[Row]:
    def row(value: str, cell_of: Callable[[list[Patient]], str], p: float | None = None) -> Row:
        cells = {name: cell_of(own) for name, own in groups.items()}
        return {"characteristic": column, "value": value} | cells | ({} if p is None else {"p": p_cell(p)})

    def category(patient: Patient) -> str:
        if len(set(patient)) == 1:
            return experiment.printable(column, patient[0]) or _WITHHELD
        return _MIXED if patient else _MISSING

    def shares(value: str, p: float | None = None) -> Row:
        return row(value, lambda own: _share([category(patient) == value for patient in own]), p)

    def means(own: list[Patient]) -> list[float]:
        return [fmean(numbers[cell] for cell in patient) for patient in own if patient]

    everyone = [patient for own in groups.values() for patient in own]
    categories = set(map(category, everyone))
    numbers = {} if holds_codes else _numbers(column, set().union(*everyone))
    if numbers:
        sides = [means(groups[name]) for name in compared]
        p = mannwhitneyu(*sides).pvalue if sides and all(sides) else None
        yield row("median (quartiles)", lambda own: _quartiles(means(own)), p)
    elif categories.issubset(_UNNAMED):
        return
    elif len(categories.difference(_UNNAMED)) > _MOST_CATEGORIES:
        yield row("different values", lambda own: f"{len(set().union(*own)):,}")
    else:
        first, *others = sorted(categories - {_MISSING}, key=lambda name: (name in _UNNAMED, as_people_sort(name)))
        yield shares(first, _chi_squared([Counter(map(category, filter(None, groups[name]))) for name in compared]))
        yield from map(shares, others)
    if _MISSING in categories:
        yield shares(_MISSING)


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


def _share(hits: list[bool]) -> str:
    return f"{sum(hits):,} ({fmean(hits):.1%})" if hits else ""


def _quartiles(values: Sequence[float | None]) -> str:
    if not (known := [value for value in values if value is not None]):
        return ""
    low, median, high = map(rounded, np.quantile(known, [0.25, 0.5, 0.75]))
    return f"{median} ({low} to {high})"
