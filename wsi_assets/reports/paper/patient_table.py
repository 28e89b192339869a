"""The table of patients: the columns that the study names, for those who were analysed."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from statistics import fmean

import numpy as np

from wsi_assets.cohorts.numbers import numbers_among, stated
from wsi_assets.errors import StudyError
from wsi_assets.reports.experiment import Experiment
from wsi_assets.reports.rows import Row
from wsi_assets.reports.tables import Table

Patient = tuple[str, str]
"""A cohort, and an id."""
Groups = Mapping[str, Collection[Patient]]
_MOST_CATEGORIES, _MOST_OUTCOMES = 12, 5
_MIXED = "differs between slides"


def patient_table(experiment: Experiment, columns: Mapping[str, bool]) -> Table:
    """`columns` says of each whether it holds codes."""
    slides = experiment.rows("FROM flow_slides WHERE experiment = $1 AND excluded IS NULL")
    groups = _groups(experiment, slides)
    slides_of = Counter((slide["cohort"], slide["case_id"]) for slide in slides)
    rows = [
        _row("Patients", None, {name: f"{len(own):,}" for name, own in groups.items()}),
        _row("Slides", None, {name: f"{sum(map(slides_of.__getitem__, own)):,}" for name, own in groups.items()}),
    ]
    for column, texts in _columns(experiment, [name for name in columns if name not in experiment.withheld]).items():
        rows += _described(column, texts, {} if columns[column] else _numbers(column, texts), groups)
    caption = (
        "Those who were analysed. A category has its patients and their share, and a number its median and quartiles. "
        "Where a patient's slides differ in a number, their mean counts."
    )
    return Table("patients", "Patients", caption, rows)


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


def _numbers(column: str, texts: Mapping[Patient, list[str]]) -> dict[Patient, float]:
    """Return nothing unless the column holds numbers, and too many to list."""
    distinct = {text: text for own in texts.values() for text in own}
    with suppress(StudyError):
        if len(distinct) > _MOST_CATEGORIES and (numbers := numbers_among(distinct, column)):
            return {patient: fmean(map(numbers.__getitem__, own)) for patient, own in texts.items()}
    return {}


def _described(
    column: str, texts: Mapping[Patient, list[str]], numbers: Mapping[Patient, float], groups: Groups
) -> Iterator[Row]:
    def shares(value: str, patients: Collection[Patient]) -> Row:
        return _row(column, value, {name: _share(own, patients) for name, own in groups.items()})

    holders = defaultdict(set)
    for patient, own in texts.items():
        holders[own[0] if len(set(own)) == 1 else _MIXED].add(patient)
    if numbers:
        values = {name: [numbers[one] for one in own if one in numbers] for name, own in groups.items()}
        yield _row(column, "median (quartiles)", {name: _quartiles(own) for name, own in values.items()})
    elif len(holders.keys() - {_MIXED}) > _MOST_CATEGORIES:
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
    low, median, high = (
        np.format_float_positional(one, 4, fractional=False, trim="-") for one in np.quantile(values, [0.25, 0.5, 0.75])
    )
    return f"{median} ({low} to {high})"


def _as_people_sort(value: str) -> tuple[bool, str]:
    return value == _MIXED, re.sub(r"\d+", lambda digits: digits[0].zfill(9), value)
