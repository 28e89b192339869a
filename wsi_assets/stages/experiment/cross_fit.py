"""Predict each of a fold's training patients with a network that did not train on them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Self

import polars as pl

from wsi_assets.cohorts.splits import INNER_FOLDS
from wsi_assets.digests import random_seed
from wsi_assets.objectives.catalog import objective_of
from wsi_assets.stages.experiment.fold_checkpoint import FoldCheckpointStage, Start, weights_of
from wsi_assets.stages.experiment.nagcn_codebook import NagcnCodebookStage
from wsi_assets.stages.experiment.scope import ExperimentScope, FoldScope
from wsi_assets.stages.inputs import Called
from wsi_assets.stages.sources import reading_bags
from wsi_assets.stages.stage import Output
from wsi_assets.stages.training.training_stage import TrainingStage
from wsi_assets.store.artifacts import Draft

if TYPE_CHECKING:
    from wsi_assets.study.schema import StudySettings


@dataclass(frozen=True, kw_only=True)
class CrossFitSummary:
    bags: int
    networks: int


@dataclass(frozen=True, kw_only=True)
class CrossFitStage(TrainingStage[CrossFitSummary]):
    """Honest predictions of a fold's training patients. They weigh covariates, and set intervals and risk groups."""

    name, per, main_file = "cross_fit", FoldScope, "cross_fit.parquet"

    inner_folds: Annotated[Mapping[str, int], Called("labels or splits")]
    codebook: Annotated[Output[NagcnCodebookStage] | None, Called("nagcn_codebook")]
    start: Annotated[Start, Called("init_from")] = None

    @classmethod
    def of(cls, fold: FoldScope) -> Self:
        return cls(**vars(FoldCheckpointStage.of(fold)), inner_folds=fold.inner_folds)

    @classmethod
    def is_used(cls, study: "StudySettings") -> bool:
        return any(experiment.is_cross_fitted for experiment in study.experiments.values())

    def make(self, draft: Draft) -> CrossFitSummary:
        codebook = self.codebook.path if self.codebook else None
        trainer = self.trainer(draft, codebook=codebook, start=weights_of(self.start))
        groups = trainer.training_bags
        rows = []
        for inner in range(INNER_FOLDS):
            if not (held := [group for group in groups if self.inner_folds.get(group[0].slide_id) == inner]):
                continue
            model, _ = trainer.train(
                [group for group in groups if self.inner_folds.get(group[0].slide_id) != inner],
                seed=random_seed(self.recipe.training.seed, self.fold, inner),
                on_progress=partial(_report, draft, inner),
            )
            with reading_bags():
                outputs = [model.scaled(model.predict(bag)).tolist() for bag in trainer.bag_set(held)]
            rows += [(group[0].slide_id, inner, *own) for group, own in zip(held, outputs, strict=True)]
        columns = ["slide_id", "inner_fold", *(f"output_{at}" for at in range(objective_of(self.recipe).outputs))]
        pl.DataFrame(rows, schema=columns, orient="row").write_parquet(draft.folder / self.main_file)
        return CrossFitSummary(bags=len(rows), networks=len({row[1] for row in rows}))


def _report(draft: Draft, networks_done: int, share: float) -> None:
    draft.report((networks_done + share) / INNER_FOLDS)


def cross_fits_of(experiment: ExperimentScope) -> tuple[Output[CrossFitStage], ...]:
    """Return each fold's cross-fit, or nothing if the experiment needs none."""
    folds = experiment.fold_scopes if experiment.settings.is_cross_fitted else ()
    return tuple(fold.output(CrossFitStage.of) for fold in folds)
