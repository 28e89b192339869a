"""The rules that an experiment's stored inputs must meet before anything trains on them.

Each check returns what is wrong, or None. Its docstring describes it in Dagster's UI.
"""

import json
from collections.abc import Callable
from itertools import combinations

import polars as pl

from wsi_assets.bags.provenance import conflict
from wsi_assets.cohorts.splits import patients_on_both_sides
from wsi_assets.errors import Status, StudyError, some_of
from wsi_assets.plurals import counted

_USABLE = pl.col("status") == Status.OK.value


def no_patient_overlap(inputs: pl.DataFrame) -> str | None:
    """In each fold, all of a patient's slides are in one part."""
    for (fold,), rows in inputs.group_by("fold", maintain_order=True):
        if shared := patients_on_both_sides(rows.select("case_id", "part").iter_rows()):
            return f"Fold {fold} has patients in more than one part: {some_of(shared)}. Correct the splits."
    return None


def no_shared_content(inputs: pl.DataFrame) -> str | None:
    """In each fold, no file is in two parts under two names."""
    copies = inputs.filter(_USABLE, pl.col("part").n_unique().over("fold", "content") > 1)
    if copies.is_empty():
        return None
    twins = copies.filter(fold=copies["fold"][0], content=copies["content"][0])
    names = (f"{cohort}/{slide_id} ({part})" for cohort, slide_id, part in twins["cohort", "slide_id", "part"].rows())
    return f"These slides have identical content, in different parts: {some_of(names)}. Keep one of them."


def one_feature_space(inputs: pl.DataFrame) -> str | None:
    """All bags of a fold have the same width, encoder and geometry."""
    for _, rows in inputs.filter(_USABLE).group_by("fold", maintain_order=True):
        spaces = sorted(rows.partition_by("provenance"), key=len, reverse=True)
        for many, few in combinations(spaces, 2):
            usual, odd = json.loads(many["provenance"][0]), json.loads(few["provenance"][0])
            if key := conflict(usual, odd):
                return (
                    f"The bags of {some_of(few['slide_id'])} have {key} {odd.get(key, 'unknown')}, but "
                    f"{counted(len(many), 'other has', 'others have')} {usual.get(key, 'unknown')}. "
                    "Make all bags with one encoder."
                )
    return None


def no_empty_bag(inputs: pl.DataFrame) -> str | None:
    """Every bag that will be read holds at least one patch."""
    empty = inputs.filter(_USABLE, pl.col("patches").fill_null(0) == 0)["slide_id"].unique().sort()
    return f"The bags of {some_of(empty)} are empty. Remove their rows from the sheet." if len(empty) else None


def every_class_trains(inputs: pl.DataFrame) -> str | None:
    """Each fold has a usable training slide of every class."""
    classes = set(inputs["label"].drop_nulls())
    for (fold,), rows in inputs.group_by("fold", maintain_order=True):
        training = rows.filter(part="train")
        if absent := sorted(classes - set(training.filter(_USABLE)["label"])):
            causes = training.filter(label=absent[0])["reason"].unique().sort()
            why = f" Its slides are unusable: {some_of(causes, 2)}" if len(causes) else " Correct the splits."
            return f"Fold {fold} has no usable training slide of class '{absent[0]}'.{why}"
    return None


CHECKS: tuple[Callable[[pl.DataFrame], str | None], ...] = (
    no_patient_overlap,
    no_shared_content,
    one_feature_space,
    no_empty_bag,
    every_class_trains,
)


def require_sound(inputs: pl.DataFrame) -> None:
    for check in CHECKS:
        if fault := check(inputs):
            raise StudyError(fault)
