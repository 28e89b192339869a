"""Which part each labelled slide plays in each fold. By default, whole sites are held out."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mode
from typing import NamedTuple

from wsi_assets.cohorts.conditions import slides_where
from wsi_assets.cohorts.sheet import Sheet, SheetRow
from wsi_assets.cohorts.spellings import one_spelling_each
from wsi_assets.cohorts.splits import Part, keep_fraction, patients_on_both_sides, read_split_folder, split_patients
from wsi_assets.errors import PatientOverlapError, StudyError, agreeing, counted, some_of
from wsi_assets.objectives.objective import Objective, Target
from wsi_assets.recipes import Splits
from wsi_assets.study.schema import ExperimentSettings

Fold = dict[str, Part]
"""Keyed by slide id. A slide that the fold does not use has no entry."""
_FOLDS, _LARGEST_TEST_SHARE, _DRAWS = 5, 0.4, 20
_UNKNOWN = ""


def divide(
    splits: Splits,
    sheet: Sheet,
    rows: Sequence[SheetRow],
    objective: Objective,
    targets: Sequence[Target],
    folder: Path,
    groups: Mapping[str, str] | None = None,
) -> list[Fold]:
    """Split the rows that have a label for any of `targets`, so that a sweep over targets shares its splits.

    The first target is the one to stratify by, and `objective` is its own. `folder` is the study's. `groups`
    gives each patient's, in place of the column `group_by`.
    """
    if splits.folder:
        return read_split_folder(folder / splits.folder, {row.slide_id: row.case_id for row in sheet.rows})
    labelled = [row for row in rows if any(target.label(row) is not None for target in targets)]
    strata = patient_strata(objective, labelled, targets[0])
    others = {row.case_id for row in labelled} - strata.keys()
    strata |= dict.fromkeys(others, "" if len(others) >= max(3, splits.folds) else mode(strata.values()))
    if splits.group_by and not groups:
        groups = groups_by_column(sheet, labelled, sheet.column(splits.group_by))
    fixed_test = _fixed_test(sheet, labelled, splits.test_where, groups) if splits.test_where else None
    by_patient = split_patients(
        strata, splits, groups=groups, fixed_test=fixed_test, every_class=bool(objective.classes)
    )
    return [{row.slide_id: parts[row.case_id] for row in labelled} for parts in by_patient]


def keep_labelled(
    experiment: ExperimentSettings,
    rows: Sequence[SheetRow],
    objective: Objective,
    target: Target,
    folds: Sequence[Fold],
) -> list[Fold]:
    """Keep the slides that have this target's label, and of the training patients the label fraction."""
    strata = patient_strata(objective, rows, target)
    labels = {row.slide_id: label for row in rows if (label := target.label(row)) is not None}
    planned = []
    for number, parts in enumerate(folds):
        used = [row for row in rows if row.slide_id in parts and row.slide_id in labels]
        training = {row.case_id: strata[row.case_id] for row in used if parts[row.slide_id] == "train"}
        kept = keep_fraction(training, experiment.label_fraction, salt=(experiment.splits.seed, number))
        used = [row for row in used if row.case_id in kept or row.case_id not in training]
        if lack := objective.cannot_train([labels[row.slide_id] for row in used if parts[row.slide_id] == "train"]):
            raise StudyError(f"Fold {number} has {lack}.")
        planned.append({row.slide_id: parts[row.slide_id] for row in used})
    return planned


def patient_strata(objective: Objective, rows: Sequence[SheetRow], target: Target) -> dict[str, str]:
    return objective.strata_of((row.case_id, target.label(row)) for row in rows)


def groups_by_column(sheet: Sheet, rows: Sequence[SheetRow], column: str) -> dict[str, str]:
    values = one_spelling_each({row.slide_id: value for row in rows if (value := row.get(column))})
    values |= sheet.sites if column == sheet.site_column else {}
    if empty := [row.slide_id for row in rows if row.slide_id not in values]:
        have = agreeing(len(empty), "has", "have")
        raise StudyError(f"group_by needs a {column} for every slide, but {some_of(empty)} {have} none.")
    pairs = [(row.case_id, values[row.slide_id]) for row in rows]
    if divided := patients_on_both_sides(pairs):
        patients_have = counted(len(divided), "patient has", "patients have")
        raise StudyError(f"{patients_have} more than one {column}: {some_of(divided)}. Give each patient one.")
    return dict(pairs)


def _fixed_test(sheet: Sheet, rows: Sequence[SheetRow], condition: str, groups: Mapping[str, str] | None) -> set[str]:
    tested = slides_where(sheet, condition)
    sides = [(row.case_id, str(row.slide_id in tested)) for row in rows]
    if shared := patients_on_both_sides(sides):
        raise PatientOverlapError(
            f"test_where takes some slides but not others of {counted(len(shared), 'patient')}: {some_of(shared)}. "
            "Keep them together."
        )
    if groups and (shared := patients_on_both_sides((groups[case], side) for case, side in sides)):
        raise StudyError(
            f"test_where divides {counted(len(shared), 'group')}: {some_of(shared)}. "
            "Keep them together, or drop group_by."
        )
    patients = {row.case_id for row in rows if row.slide_id in tested}
    if not patients:
        raise StudyError(f'test_where = "{condition}" matches no labelled slide. Values are compared with their case.')
    return patients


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
