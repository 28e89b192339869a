"""Predictions of a fold's training patients, each by a network that did not train on that patient."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from wsi_assets.errors import StudyError
from wsi_assets.evaluation.weighted import Floats
from wsi_assets.objectives.covariate_head import CovariateHead
from wsi_assets.objectives.objective import Objective
from wsi_assets.stages.experiment.scope import Example


class CrossFitted(NamedTuple):
    examples: list[Example]
    """One for each bag."""
    inner_folds: np.ndarray
    outputs: Floats

    @classmethod
    def read(cls, path: Path, fold: Sequence[Example]) -> Self:
        rows, by_id = pl.read_parquet(path, glob=False), {one.slide_id: one for one in fold if one.part == "train"}
        rows = rows.filter(pl.all_horizontal(pl.col("^output_.*$").is_finite()))
        if rows["inner_fold"].n_unique() < 2:
            raise StudyError("A fold has too few usable training patients to hold any out. Change the splits.")
        return cls(
            [by_id[name] for name in rows["slide_id"]],
            rows["inner_fold"].to_numpy(),
            rows.select("^output_.*$").to_numpy(),
        )

    def head(self, objective: Objective, covariates: Sequence[str]) -> CovariateHead:
        targets = objective.targets([one.label for one in self.examples])
        return CovariateHead.fit(
            objective, covariates, [one.covariates for one in self.examples], self.outputs, targets
        )

    def predictions(self, objective: Objective, covariates: Sequence[str]) -> dict[Example, Floats]:
        """Decode the outputs. Any covariates are joined by weights that were fitted without that patient too."""
        outputs = self.outputs.copy()
        for inner in np.unique(self.inner_folds) if covariates else ():
            held = self._where(is_held := self.inner_folds == inner)
            head = self._where(~is_held).head(objective, covariates)
            outputs[is_held] = head([one.covariates for one in held.examples], held.outputs)
        return dict(zip(self.examples, objective.decode(outputs), strict=True))

    def _where(self, chosen: np.ndarray) -> "CrossFitted":
        examples = [self.examples[at] for at in np.flatnonzero(chosen)]
        return CrossFitted(examples, self.inner_folds[chosen], self.outputs[chosen])
