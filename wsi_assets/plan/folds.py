"""Which part each labelled slide plays in each fold of an experiment."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import mode

from wsi_assets.cohorts.conditions import slides_where
from wsi_assets.cohorts.sheet import Sheet, SheetRow
from wsi_assets.cohorts.spellings import one_spelling_each
from wsi_assets.cohorts.split_files import read_split_folder
from wsi_assets.cohorts.splits import Part, keep_fraction, patients_on_both_sides, split_patients
from wsi_assets.errors import PatientOverlapError, StudyError, some_of
from wsi_assets.objectives.objective import Objective, Target
from wsi_assets.plurals import agreeing, counted
from wsi_assets.recipes import Splits
from wsi_assets.study.experiment_table import ExperimentSettings

Fold = dict[str, Part]
"""Keyed by slide id. A slide that the fold does not use has no entry."""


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
