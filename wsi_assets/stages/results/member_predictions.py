"""Read what a sweep's member predicted back from its tables, as `predict` gave it."""

from pathlib import Path

import numpy as np
import polars as pl

from wsi_assets.evaluation.weighted import Floats
from wsi_assets.objectives.objective import Objective
from wsi_assets.stages.experiment.scope import Folds
from wsi_assets.stages.results.predicting import FoldPredictions, as_patient, by_patient

_Stored = dict[tuple[int, str, str], Floats]
"""By fold, cohort and the id of a slide or patient."""


def stored_folds(folder: Path, folds: Folds, objective: Objective, unit: str) -> list[FoldPredictions]:
    slides = _stored(folder, objective, "slide_id")
    patients = _stored(folder, objective, "case_id") if unit == "patient" else {}
    found = []
    for fold, examples in enumerate(folds):
        firsts = map(as_patient, by_patient(examples))
        found.append(
            FoldPredictions(
                {one: slides[key] for one in examples if (key := (fold, one.cohort, one.slide_id)) in slides},
                {one: patients[key] for one in firsts if (key := (fold, one.cohort, one.case_id)) in patients},
            )
        )
    return found


def _stored(folder: Path, objective: Objective, id_: str) -> _Stored:
    table, column = "outcome_predictions", "predicted"
    if objective.classes:
        table, column = "probabilities" if id_ == "slide_id" else "patient_probabilities", "probability"
    rows = pl.read_parquet(folder / f"{table}.parquet", glob=False).drop_nulls(id_)
    by_bag = rows.group_by("fold", "cohort", id_).agg(column)
    return {(fold, cohort, name): np.array(own) for fold, cohort, name, own in by_bag.iter_rows()}
