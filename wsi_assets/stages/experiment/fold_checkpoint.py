"""Train one fold, and save its weights and training curve."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Self

import numpy as np
import polars as pl

from wsi_assets import machine
from wsi_assets.cohorts.splits import Part
from wsi_assets.digests import random_seed
from wsi_assets.recipes import ModelRecipe
from wsi_assets.stages.common.input_checks import require_sound
from wsi_assets.stages.experiment.experiment_inputs import ExperimentInputsStage, bag_sizes, read_inputs
from wsi_assets.stages.experiment.nagcn_codebook import NagcnCodebookStage
from wsi_assets.stages.experiment.scope import ExperimentScope, FoldScope, LabelledBag
from wsi_assets.stages.inputs import AnyOutput, Called, Gate, Unkeyed
from wsi_assets.stages.sources import reading_bags
from wsi_assets.stages.stage import Output, Stage
from wsi_assets.store.artifacts import Draft

if TYPE_CHECKING:
    from wsi_assets.models.aggregator import Aggregator
    from wsi_assets.models.bag_set import BagSet

CURVES = "training_curves.parquet"
_MEMORY_SHARE_FOR_BAGS = {"train": 0.3, "val": 0.05}


@dataclass(frozen=True, kw_only=True)
class FoldSummary:
    train_slides: int
    val_slides: int
    epochs: int
    kept_epoch: int
    val_loss: float | None


@dataclass(frozen=True, kw_only=True)
class FoldCheckpointStage(Stage[FoldSummary]):
    """One fold's trained model, as safetensors, with its training curve."""

    name, per, group, main_file = "fold_checkpoint", FoldScope, "experiments", "model.safetensors"
    tables = ("training_curves",)
    partitions_per_run = 100
    runs_on_cluster = True

    inputs: Annotated[Output[ExperimentInputsStage], Gate()]
    fold: int
    bags: Annotated[tuple[LabelledBag, ...], Called("labels or splits")]
    recipe: Annotated[ModelRecipe, Called("model settings")]
    codebook: Annotated[Output[NagcnCodebookStage] | None, Called("nagcn_codebook")]
    threads: Annotated[int, Unkeyed("A study keeps its results on another machine.")]

    @classmethod
    def of(cls, fold: FoldScope) -> Self:
        recipe = fold.experiment.recipe
        return cls(
            inputs=fold.experiment.output(ExperimentInputsStage.of),
            fold=fold.number,
            bags=fold.bags("train", "val"),
            recipe=recipe,
            codebook=fold.output(NagcnCodebookStage.of) if recipe.model == "nagcn" else None,
            threads=fold.threads,
        )

    def cores(self) -> int:
        return self.threads

    def read_from_gates(self, gates: Sequence[AnyOutput]) -> object:
        inputs = read_inputs(self.inputs)
        return bag_sizes(inputs, self.fold, "train"), bag_sizes(inputs, self.fold, "val")

    def make(self, draft: Draft) -> FoldSummary:
        import torch
        from threadpoolctl import threadpool_limits

        from wsi_assets.models.aggregator import best_device
        from wsi_assets.models.checkpoints import save_model
        from wsi_assets.models.training import Epoch, train

        require_sound(inputs := read_inputs(self.inputs))
        settings = self.recipe.training

        def report(epoch: Epoch) -> None:
            likely_epochs = min(settings.max_epochs, max(settings.min_epochs, epoch.epoch) + settings.patience)
            draft.report((epoch.epoch + 1) / likely_epochs)

        torch.set_num_threads(draft.cores)
        threadpool_limits(draft.cores, "blas")
        torch.set_flush_denormal(True)  # Decaying weights become denormal, which CPUs multiply very slowly.
        torch.manual_seed(seed := random_seed(settings.seed, self.fold))
        try:
            with reading_bags():
                bags, val = self._bag_set(inputs, "train", draft.cores), self._bag_set(inputs, "val", draft.cores)
                model = self._untrained(inputs, bags[0].shape[1]).to(best_device(self.fold))
                history = train(model, bags, val, rng=np.random.default_rng(seed), on_epoch=report)
        finally:
            torch.set_flush_denormal(False)  # The worker's next task must not depend on this one.

        save_model(model, draft.folder / self.main_file)
        curve = pl.DataFrame(history.epochs).with_columns(kept=pl.col("epoch") == history.kept_epoch)
        curve.write_parquet(draft.folder / CURVES)
        return FoldSummary(
            train_slides=len(bags),
            val_slides=len(val),
            epochs=len(history.epochs),
            kept_epoch=history.kept_epoch,
            val_loss=history.epochs[history.kept_epoch].val_loss,
        )

    def _bag_set(self, inputs: pl.DataFrame, part: Part, cores: int) -> "BagSet":
        from wsi_assets.models.bag_set import BagSet

        usable = bag_sizes(inputs, self.fold, part)
        chosen = [(one.bag.path, str(one.label)) for one in self.bags if one.bag and one.slide_id in usable]
        own_bytes = machine.memory_bytes() * min(1, cores / machine.cores())
        return BagSet(
            [path for path, _ in chosen],
            [self.recipe.classes.index(label) for _, label in chosen],
            budget_bytes=int(own_bytes * _MEMORY_SHARE_FOR_BAGS[part]),
        )

    def _untrained(self, inputs: pl.DataFrame, width: int) -> "Aggregator":
        from safetensors.torch import load_file

        from wsi_assets.models.aggregator import build_model
        from wsi_assets.models.codebook import degrees_vary

        if self.codebook is None:
            return build_model(width, self.recipe)
        codebook = load_file(self.codebook.path)
        settings, words = self.recipe.nagcn, len(codebook["codebook"])
        if (averaged := settings.averaged) is None:
            averaged = degrees_vary(settings, words, list(bag_sizes(inputs, self.fold, "train").values()))
        model = build_model(width, replace(self.recipe, nagcn=replace(settings, words=words, averaged=averaged)))
        model.load_state_dict(codebook, strict=False)  # The checkpoint carries it from here on.
        return model


def checkpoints_of(experiment: ExperimentScope) -> tuple[Output[FoldCheckpointStage], ...]:
    return tuple(fold.output(FoldCheckpointStage.of) for fold in experiment.fold_scopes)
