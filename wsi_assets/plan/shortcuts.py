"""Warn where an experiment's splits let a model pass by recognising a site."""

from collections.abc import Iterator
from typing import NamedTuple

from wsi_assets.cohorts.delimited import column_key
from wsi_assets.cohorts.sheet import MASK_PREFIX
from wsi_assets.cohorts.shortcuts import find_shortcut, is_twin_of_label, names_a_site
from wsi_assets.errors import StudyError
from wsi_assets.plan.designs import Design
from wsi_assets.plan.folds import divide, keep_labelled
from wsi_assets.recipes import Splits
from wsi_assets.study.schema import StudySettings

_FOLDS_TO_TRY = (5, 4, 3, 2)


class OpenShortcut(NamedTuple):
    column: str
    balanced_accuracy: float
    chance: float
    advice: str


def open_shortcuts(study: StudySettings, design: Design) -> Iterator[OpenShortcut]:
    """Yield the columns that predict the label, do not describe the disease, and are on both sides of a split."""
    sheet = design.cohort.sheet
    targets = (name for other in study.experiments.values() for name in (other.target, *other.time, other.event or ""))
    passed_over = {
        "case_id",
        "slide_id",
        "label",
        "attention_threshold",
        *map(column_key, (*targets, *design.settings.not_shortcuts, *design.settings.covariates)),
    }
    rows = {row.case_id: row for row in design.rows if design.target.label(row) is not None}
    strata = design.objective.strata({patient: design.target.label(row) for patient, row in rows.items()})
    # Much that a sheet holds foretells an outcome, and rightly so.
    columns = (name for name in sheet.columns if design.objective.classes or names_a_site(name))
    for column in columns if len(set(strata.values())) > 1 else ():
        if column not in passed_over and not column.startswith(MASK_PREFIX) and _is_divided(design, column):
            patients = [(row.get(column), strata[patient]) for patient, row in rows.items()]
            if (shortcut := find_shortcut(column, patients)) and not is_twin_of_label(column, patients):
                yield OpenShortcut(*shortcut, advice=_advice(study, design, column))


def explain(shortcut: OpenShortcut) -> str:
    column, is_site = shortcut.column, names_a_site(shortcut.column)
    condition = "So" if is_site else "If it tells where or how a slide was made,"
    return (
        f"The column '{column}' alone predicts the label (balanced accuracy {shortcut.balanced_accuracy:.2f}, "
        f"chance {shortcut.chance:.2f}), and the splits do not group by it. "
        f"{condition} the test result may reward recognising it. "
        f"{shortcut.advice} If it {'is no shortcut' if is_site else 'describes the disease'}, "
        f'set not_shortcuts = ["{column}"].'
    )


def _advice(study: StudySettings, design: Design, column: str) -> str:
    """Suggest splits that keep the column's values apart, after trying that they can be drawn."""
    for folds in _FOLDS_TO_TRY:
        splits = Splits(scheme="kfold", folds=folds, group_by=column)
        try:
            parts = divide(splits, design.cohort.sheet, design.rows, design.objective, [design.target], study.folder)
            keep_labelled(design.settings, design.rows, design.objective, design.target, parts)
        except StudyError as error:
            fault = str(error).partition(". ")[0].removesuffix(".")
        else:
            grouped = f'splits = {{ scheme = "kfold", folds = {folds}, group_by = "{column}" }}'
            return f"To measure that, add an experiment with {grouped} and compare."
    return f"No splits can keep its values apart ({fault}), so only an external cohort can measure that."


def _is_divided(design: Design, column: str) -> bool:
    rows = design.cohort.sheet.by_slide
    for parts in design.parts:
        trained, tested = (
            {rows[name].get(column) for name in parts if parts[name] == side} for side in ("train", "test")
        )
        if trained & tested:
            return True
    return False
