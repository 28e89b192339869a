"""The base class of the stages that train networks: their common inputs, and saving what was trained."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import polars as pl

from wsi_assets.digests import random_seed
from wsi_assets.engine.artifacts import Draft
from wsi_assets.engine.keys import AnyOutput, Called, Gate, Unkeyed
from wsi_assets.engine.stage import Output, Stage
from wsi_assets.errors import StudyError
from wsi_assets.models.catalog import row_of
from wsi_assets.pipeline.experiment.experiment_inputs import (
    ExperimentInputsStage,
    bag_sizes,
    read_inputs,
    require_sound,
)
from wsi_assets.pipeline.experiment.scope import LabelledBag
from wsi_assets.recipes import ModelRecipe

if TYPE_CHECKING:
    from wsi_assets.pipeline.shared.fold_training import FoldTraining

WEIGHTS, CURVES = "model.safetensors", "training_curves.parquet"
_Summary = TypeVar("_Summary")


@dataclass(frozen=True, kw_only=True)
class FoldSummary:
    train_slides: int
    val_slides: int
    epochs: int
    kept_epoch: int
    val_loss: float | None


@dataclass(frozen=True, kw_only=True)
class TrainingStage(Stage[_Summary]):
    group = "experiments"
    runs_on_cluster = True

    inputs: Annotated[Output[ExperimentInputsStage], Gate()]
    fold: int
    bags: Annotated[tuple[LabelledBag, ...], Called("labels or splits")]
    recipe: Annotated[ModelRecipe, Called("model settings")]
    threads: Annotated[int, Unkeyed("A study keeps its results on another machine.")]

    def cores(self) -> int:
        return self.threads

    def uses_gpu(self) -> bool:
        return row_of(self.recipe).batching != "solved"

    def read_from_gates(self, gates: Sequence[AnyOutput]) -> object:
        inputs = read_inputs(self.inputs)
        return bag_sizes(inputs, self.fold, "train"), bag_sizes(inputs, self.fold, "val")

    def trainer(self, draft: Draft, *, codebook: Path | None = None, start: Path | None = None) -> "FoldTraining":
        from wsi_assets.pipeline.shared.fold_training import FoldTraining

        require_sound(inputs := read_inputs(self.inputs))
        if self.recipe.task == "detection" and inputs["provenance"].str.contains('"max_patches"', literal=True).any():
            raise StudyError(
                "A detection experiment has bags that were made with max_patches, and a sample could miss a small "
                "focus. Make them again with every patch."
            )
        return FoldTraining(
            recipe=self.recipe,
            fold=self.fold,
            slides=self.bags,
            training_sizes=bag_sizes(inputs, self.fold, "train"),
            val_sizes=bag_sizes(inputs, self.fold, "val"),
            codebook=codebook,
            start=start,
            cores=draft.cores,
            device=draft.device,
        )

    def train_and_save(self, trainer: "FoldTraining", draft: Draft) -> FoldSummary:
        from wsi_assets.models.aggregator import save_model

        seed = random_seed(self.recipe.training.seed, self.fold)
        model, history = trainer.train(trainer.training_bags, seed=seed, on_progress=draft.report)
        save_model(model, draft.folder / WEIGHTS)
        curve = pl.DataFrame(history.epochs).with_columns(kept=pl.col("epoch") == history.kept_epoch)
        curve.write_parquet(draft.folder / CURVES)
        return FoldSummary(
            train_slides=len(trainer.training_sizes),
            val_slides=len(trainer.val_sizes),
            epochs=len(history.epochs),
            kept_epoch=history.kept_epoch,
            val_loss=history.epochs[history.kept_epoch].val_loss,
        )
