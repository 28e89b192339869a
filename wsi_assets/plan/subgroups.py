"""Divide an experiment's slides by the columns that `subgroups` names."""

from collections.abc import Callable, Sequence

import numpy as np

from wsi_assets.cohorts.numbers import looks_like_a_number, read_numbers, stated
from wsi_assets.cohorts.sheet import SheetRow
from wsi_assets.cohorts.spellings import plain
from wsi_assets.errors import StudyError
from wsi_assets.plan.designs import Design
from wsi_assets.stages.experiment.scope import Subgroups

_MOST_GROUPS, _MOST_NUMBERS_AS_GROUPS = 200, 10


def subgroups_of(design: Design) -> tuple[Subgroups, ...]:
    """Return the groups of each column. `leave_one_out` adds its own column, since each group's result is its point."""
    settings, sheet = design.settings, design.cohort.sheet
    held_out = [str(settings.splits.group_by)] if settings.splits.scheme == "leave_one_out" else []
    categorical = set(map(sheet.column, (*settings.categorical, *filter(None, [settings.splits.group_by]))))
    found = []
    for column in dict.fromkeys(map(sheet.column, (*settings.subgroups, *held_out))):
        texts = {text for row in design.rows if (text := stated(row.get(column)))}
        if not texts:
            raise StudyError(f"The column '{column}' has no value in these rows. Remove it from subgroups.")
        is_numeric = len(texts) > _MOST_NUMBERS_AS_GROUPS and sum(map(looks_like_a_number, texts)) > 0.9 * len(texts)
        group_of = (_thirds if is_numeric and column not in categorical else _categories)(design, column)
        slides = (
            (cohort.name, row.case_id, row.slide_id, group_of(text) if (text := stated(row.get(column))) else None)
            for cohort, row in design.slides
        )
        found.append(Subgroups(column, tuple(slides)))
    return tuple(found)


def _categories(design: Design, column: str) -> Callable[[str], str]:
    texts = [text for _, row in design.slides if (text := stated(row.get(column)))]
    first_spelling = {plain(text): text for text in reversed(texts)}
    if len(first_spelling) > _MOST_GROUPS:
        raise StudyError(
            f"The column '{column}' has {len(first_spelling)} different values, and the limit for subgroups is "
            f"{_MOST_GROUPS}. Merge some in a column of their own."
        )
    return lambda text: first_spelling[plain(text)]


def _thirds(design: Design, column: str) -> Callable[[str], str]:
    """Cut at the thirds of the experiment's own patients."""
    cohorts: list[Sequence[SheetRow]] = [design.rows, *(other.sheet.rows for other in design.external)]
    remedy = f' If it holds categories, set categorical = ["{column}"].'
    numbers = {text: own for rows in cohorts for text, own in read_numbers(rows, column, remedy=remedy).items()}
    by_patient = {row.case_id: numbers[text] for row in design.rows if (text := stated(row.get(column)))}
    low, high = np.quantile(list(by_patient.values()), [1 / 3, 2 / 3], method="lower").tolist()
    names = (f"up to {low:.10g}", f"over {low:.10g}, up to {high:.10g}", f"over {high:.10g}")
    return lambda text: names[(numbers[text] > low) + (numbers[text] > high)]
