"""The default splits: five folds that test every patient once, with whole sites held out wherever that can be done."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from wsi_assets.cohorts.sheet import Sheet, SheetRow
from wsi_assets.errors import StudyError
from wsi_assets.plan.folds import Fold
from wsi_assets.plurals import counted
from wsi_assets.recipes import Splits

_FOLDS, _LARGEST_TEST_SHARE, _DRAWS = 5, 0.4, 20
_UNKNOWN = ""


class Division(NamedTuple):
    splits: Splits
    folds: list[Fold]
    why_shared: str | None = None
    """Why the default has several sites on both sides."""


def default_division(
    asked: Splits,
    sheet: Sheet,
    rows: Sequence[SheetRow],
    classes: Sequence[Mapping[str, str]],
    draw: Callable[[Splits, Mapping[str, str] | None], list[Fold]],
) -> Division:
    """`rows` are the labelled ones. `classes` holds each patient's class for each target, and none for an outcome."""
    by_patient = replace(asked, scheme="kfold", folds=_FOLDS)
    if len(sites_of(sheet, rows)) < 2:
        return Division(by_patient, draw(by_patient, None))
    site_of = site_of_patients(sheet, rows)
    if not (why := _too_few_sites(site_of, classes)):
        why = f"a fold would test over {_LARGEST_TEST_SHARE:.0%} of the patients"
        patient_of = {row.slide_id: row.case_id for row in rows}
        is_possible = max(Counter(site_of.values()).values()) <= _LARGEST_TEST_SHARE * len(site_of)
        for attempt in range(_DRAWS if is_possible else 0):  # One draw may put two large sites into the same fold.
            by_site = replace(by_patient, group_by=sheet.site_column, seed=asked.seed + 1000 * attempt)
            try:
                folds = draw(by_site, site_of)
            except StudyError:  # A fold would have nothing to learn from, as where all events are at one site.
                why = "some fold would lack a class or an event"
                continue
            tested = [len({patient_of[one] for one, part in fold.items() if part == "test"}) for fold in folds]
            if min(tested) and max(tested) <= _LARGEST_TEST_SHARE * len(site_of):
                return Division(by_site, folds)
    return Division(by_patient, draw(by_patient, None), why)


def sites_of(sheet: Sheet, rows: Iterable[SheetRow]) -> set[str]:
    return {sheet.sites[row.slide_id] for row in rows if row.slide_id in sheet.sites}


def site_of_patients(sheet: Sheet, rows: Sequence[SheetRow]) -> dict[str, str]:
    """Sites that share a patient move together, and so do the patients whose site is unknown."""
    of_patient: dict[str, set[str]] = defaultdict(set)
    for row in rows:
        of_patient[row.case_id] |= sites_of(sheet, [row])
    linked: dict[str, set[str]] = {}
    for sites in (sites for sites in of_patient.values() if len(sites) > 1):
        together = sites.union(*(linked.get(site, ()) for site in sites))
        linked |= dict.fromkeys(together, together)
    return {patient: min(linked.get(min(own), own)) if own else _UNKNOWN for patient, own in of_patient.items()}


def _too_few_sites(site_of: Mapping[str, str], classes: Sequence[Mapping[str, str]]) -> str | None:
    if (count := len(set(site_of.values()) - {_UNKNOWN})) < _FOLDS:
        return f"that needs {_FOLDS} sites that share no patient, and it has {count}"
    for class_of in classes:
        held = {(name, site_of[patient]) for patient, name in class_of.items()}
        sites = Counter(name for name, site in held if site != _UNKNOWN)
        for name in sorted(set(class_of.values())):
            if sites[name] < _FOLDS:
                return f"that needs {_FOLDS} sites of each class, and '{name}' has {counted(sites[name], 'site')}"
    return None
