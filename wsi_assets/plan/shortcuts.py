"""Find where an experiment's splits let a model pass by recognising a site."""

from collections.abc import Mapping
from typing import NamedTuple

from wsi_assets.cohorts.delimited import column_key
from wsi_assets.cohorts.sheet import MASK_PREFIX, SITE, Sheet
from wsi_assets.cohorts.shortcuts import find_shortcut, find_site_shortcut, is_twin_of_label, names_a_site
from wsi_assets.errors import StudyError
from wsi_assets.plan.designs import Design
from wsi_assets.plan.folds import divide, keep_labelled
from wsi_assets.recipes import Splits

_FOLDS_TO_TRY = (5, 4, 3, 2)


class OpenShortcut(NamedTuple):
    column: str
    balanced_accuracy: float
    chance: float
    advice: str
    is_site: bool


def open_shortcuts(design: Design) -> list[OpenShortcut]:
    """Return the columns that predict the label, do not describe the disease, and are on both sides of a split."""
    sheet, found = design.cohort.sheet, []
    others = design.study.experiments.values()
    targets = (name for other in others for name in (other.target, *other.time, other.event or ""))
    passed_over = {"case_id", "slide_id", "label", "attention_threshold", SITE}
    passed_over |= set(map(column_key, (*targets, *design.settings.covariates)))
    passed_over -= {sheet.site_column} - set(design.target.columns)
    rows = {row.case_id: row for row in design.labelled_rows}
    for column in sheet.columns if len(set(design.strata.values())) > 1 else ():
        is_site = column == sheet.site_column or names_a_site(column)
        if column in passed_over or design.is_no_shortcut(column) or column.startswith(MASK_PREFIX):
            continue
        # Much that a sheet holds foretells an outcome, and rightly so.
        if (is_site or design.objective.classes) and _is_divided(design, value_of := _values(sheet, column)):
            find = find_site_shortcut if column == sheet.site_column else find_shortcut
            patients = [(value_of.get(row.slide_id), design.strata[patient]) for patient, row in rows.items()]
            if (shortcut := find(column, patients)) and (is_site or not is_twin_of_label(column, patients)):
                found.append(OpenShortcut(*shortcut, advice=_advice(design, column), is_site=is_site))
    return found


def explain(shortcut: OpenShortcut) -> str:
    column, is_site = shortcut.column, shortcut.is_site
    condition = "So" if is_site else "If it tells where or how a slide was made,"
    return (
        f"The column '{column}' alone predicts the label (balanced accuracy {shortcut.balanced_accuracy:.2f}, "
        f"chance {shortcut.chance:.2f}), and the splits do not group by it. "
        f"{condition} the test result may reward recognising it. "
        f"{shortcut.advice} If it {'is no shortcut' if is_site else 'describes the disease'}, "
        f'set not_shortcuts = ["{column}"].'
    )


def _advice(design: Design, column: str) -> str:
    """Suggest splits that keep the column's values apart, after trying that they can be drawn."""
    for folds in _FOLDS_TO_TRY:
        splits = Splits(scheme="kfold", folds=folds, group_by=column)
        try:
            parts = divide(
                splits, design.cohort.sheet, design.rows, design.objective, [design.target], design.study.folder
            )
            keep_labelled(design.settings, design.rows, design.objective, design.target, parts)
        except StudyError as error:
            fault = str(error).partition(". ")[0].removesuffix(".")
        else:
            grouped = f'splits = {{ scheme = "kfold", folds = {folds}, group_by = "{column}" }}'
            return f"To measure that, add an experiment with {grouped} and compare."
    return f"No splits can keep its values apart ({fault}), so only an external cohort can measure that."


def _values(sheet: Sheet, column: str) -> Mapping[str, str]:
    return sheet.sites if column == sheet.site_column else {row.slide_id: row.get(column) or "" for row in sheet.rows}


def _is_divided(design: Design, value_of: Mapping[str, str]) -> bool:
    for parts in design.parts:
        trained, tested = ({value_of.get(one) for one in parts if parts[one] == side} for side in ("train", "test"))
        if trained & tested:
            return True
    return False
