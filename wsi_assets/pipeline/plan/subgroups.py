"""The groups within which an experiment is judged too: those that it asks for, its sites, and its confounders."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from wsi_assets.cohorts.clinical import looks_like_a_number, read_numbers, stated, stated_in
from wsi_assets.cohorts.leaks import confounding
from wsi_assets.cohorts.sheet import MASK_PREFIX, Sheet
from wsi_assets.cohorts.spellings import plain
from wsi_assets.errors import StudyError
from wsi_assets.pipeline.experiment.scope import Subgroups
from wsi_assets.pipeline.plan.designs import Design

_MOST_GROUPS, _MOST_NUMBERS_AS_GROUPS, _MOST_CONFOUNDERS = 200, 10, 5


def subgroups_of(design: Design) -> tuple[Subgroups, ...]:
    """Return the groups of each column. `leave_one_out` adds its own column, since each group's result is its point."""
    settings, sheet = design.settings, design.cohort.sheet
    held_out = [str(settings.splits.group_by)] if settings.splits.scheme == "leave_one_out" else []
    columns = dict.fromkeys(map(sheet.column, (*settings.subgroups, *held_out)))
    return tuple(_by_column(design, column) for column in columns)


def by_site(design: Design) -> Subgroups | None:
    """A cohort that names no site is left out."""
    sites = {cohort: _sites_as_written(cohort.sheet) for cohort in (design.cohort, *design.external)}
    slides = tuple(
        (of.name, row.case_id, row.slide_id, sites[of].get(row.slide_id)) for of, row in design.slides if sites[of]
    )
    are_several = len({(cohort, site) for cohort, _, _, site in slides}) > 1
    return Subgroups(design.cohort.sheet.site_column or "site", slides) if are_several else None


def _sites_as_written(sheet: Sheet) -> dict[str, str]:
    """The sheet compares sites without their letter case, and a reader wants it back."""
    cells = (row.get(str(sheet.site_column)) or "" for row in sheet.rows)
    written = {cell.casefold(): cell for cell in cells}
    return {slide_id: written.get(site, site) for slide_id, site in sheet.sites.items()}


def confounders_of(design: Design) -> tuple[Subgroups, ...]:
    """Return the columns that predict the label best, of those within whose values the label still varies."""
    labels, found = design.halves if design.objective.quantity == "value" else design.strata, []
    for groups in _candidates(design):
        own = tuple(slide for slide in groups.slides if slide[0] == design.cohort.name)
        value_of = {patient: value for _, patient, _, value in own}
        if strength := confounding([(value_of.get(patient), label) for patient, label in labels.items()]):
            found.append((strength, Subgroups(groups.column, own)))
    return tuple(groups for _, groups in sorted(found, key=lambda one: -one[0])[:_MOST_CONFOUNDERS])


def _candidates(design: Design) -> Iterator[Subgroups]:
    sheet = design.cohort.sheet
    passed_over = {"case_id", "slide_id", "attention_threshold", sheet.site_column, *design.target.columns}
    yield from filter(None, [by_site(design)])
    for column in (name for name in sheet.columns if name not in passed_over and not name.startswith(MASK_PREFIX)):
        with suppress(StudyError):  # Nobody asked for this column, so it may be empty, or free text.
            yield _by_column(design, column)


def _by_column(design: Design, column: str) -> Subgroups:
    settings = design.settings
    categorical = map(design.cohort.sheet.column, (*settings.categorical, *filter(None, [settings.splits.group_by])))
    texts = set(stated_in(design.rows, column).values())
    if not texts:
        raise StudyError(f"The column '{column}' has no value in these rows. Remove it from subgroups.")
    is_numeric = len(texts) > _MOST_NUMBERS_AS_GROUPS and sum(map(looks_like_a_number, texts)) > 0.9 * len(texts)
    group_of = (_thirds if is_numeric and column not in categorical else _categories)(design, column)
    slides = ((of.name, row.case_id, row.slide_id, group_of.get(row.get(column) or "")) for of, row in design.slides)
    return Subgroups(column, tuple(slides))


def _categories(design: Design, column: str) -> dict[str, str]:
    texts = [text for _, row in design.slides if (text := stated(row.get(column)))]
    first_spelling = {plain(text): text for text in reversed(texts)}
    if len(first_spelling) > _MOST_GROUPS:
        raise StudyError(
            f"The column '{column}' has {len(first_spelling)} different values, and the limit for subgroups is "
            f"{_MOST_GROUPS}. Merge some in a column of their own."
        )
    return {text: first_spelling[plain(text)] for text in texts}


def _thirds(design: Design, column: str) -> dict[str, str]:
    """Cut at the thirds of the experiment's own patients."""
    numbers = read_numbers(design.rows_by_cohort, column, is_target=False)
    by_patient = {row.case_id: numbers[text] for row in design.rows if (text := stated(row.get(column)))}
    low, high = np.quantile(list(by_patient.values()), [1 / 3, 2 / 3], method="lower").tolist()
    names = (f"up to {low:.10g}", f"over {low:.10g}, up to {high:.10g}", f"over {high:.10g}")
    return {text: names[(number > low) + (number > high)] for text, number in numbers.items()}
