"""Choose among a sweep's members by their validation patients, or average them."""

from collections.abc import Mapping, Sequence
from functools import reduce
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import polars as pl

from wsi_assets.errors import StudyError
from wsi_assets.evaluation.weighted import Floats
from wsi_assets.objectives.objective import Objective
from wsi_assets.stages.experiment.scope import Example
from wsi_assets.stages.results.stored_predictions import headline_value, labelled, read_predictions


class Validation(NamedTuple):
    value: float | None
    """Of the headline metric. None where the validation patients are too few for it."""
    loss: float


def validate(folders: Mapping[str, Path], objective: Objective, unit: str, folds: int) -> list[dict[str, Validation]]:
    """Judge each member in each fold, on the validation bags that all of them could read. No other row is used."""
    row = ["fold", "case_id", *(["slide_id"] if unit == "slide" else [])]
    members = {name: read_predictions(own, objective).filter(part="val", level=unit) for name, own in folders.items()}
    shared = reduce(lambda kept, own: kept.join(own, row, "semi"), members.values())
    if lacking := set(range(folds)).difference(shared["fold"]):
        raise StudyError(f"Fold {min(lacking)} has no usable validation patient to choose by. Raise splits.val.")
    members = {name: own.join(shared, row, "semi") for name, own in members.items()}
    return [
        {name: _validation(own.filter(fold=fold), objective) for name, own in members.items()} for fold in range(folds)
    ]


def best_of(folds: Sequence[Mapping[str, Validation]]) -> str:
    """Return the member with the highest mean headline metric.

    Small validation sets often tie: then the loss decides.
    """
    judged_folds = [fold for fold in folds if any(own.value is not None for own in fold.values())]

    def merit(name: str) -> tuple[float, float]:
        values = [-1.0 if (value := fold[name].value) is None else value for fold in judged_folds]
        return round(fmean(values or [0]), 12), -fmean(fold[name].loss for fold in folds)

    return max(folds[0], key=merit)


def averaged(members: Sequence[Mapping[Example, Floats]]) -> dict[Example, Floats]:
    """Average the members' predictions, leaving out any bag that one of them could not read."""
    shared = (one for one in members[0] if all(one in member for member in members))
    return {one: np.mean([member[one] for member in members], axis=0) for one in shared}


def _validation(rows: pl.DataFrame, objective: Objective) -> Validation:
    own = labelled(rows)
    return Validation(headline_value(rows, objective), objective.held_out_loss(own.predicted, own.targets))
