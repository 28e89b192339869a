"""Train one fold. Its starting weights and its cross-fitted predictions are trained in the same way."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Self

import polars as pl

from wsi_assets.cohorts.splits import INNER_FOLDS
from wsi_assets.digests import digest, random_seed
from wsi_assets.drafts import Json
from wsi_assets.engine.artifacts import Draft
from wsi_assets.engine.sources import SourceFile, reading_bags
from wsi_assets.engine.stage import AnyOutput, Called, Gate, Output, Stage, Unkeyed
from wsi_assets.errors import StudyError
from wsi_assets.models.catalog import row_of
from wsi_assets.objectives import objective_of
from wsi_assets.pipeline.experiment.experiment_inputs import ExperimentInputsStage, bag_sizes, sound_inputs
from wsi_assets.pipeline.experiment.nagcn_codebook import NagcnCodebookStage
from wsi_assets.pipeline.experiment.scope import ExperimentScope, FoldScope, LabelledBag
from wsi_assets.pipeline.experiment.site_reference import SiteReferenceStage
from wsi_assets.recipes import ModelRecipe
from wsi_assets.scoring.model_folder import ModelFolder

if TYPE_CHECKING:
    from wsi_assets.pipeline.shared.fold_training import FoldTraining

WEIGHTS, CURVES = "model.safetensors", "training_curves.parquet"


class TrainingStage(Stage[Json]):
    """What the stages that train networks have in common."""

    group = "experiments"
    runs_on_cluster = True

    inputs: Annotated[Output[ExperimentInputsStage], Gate()]
    fold: int
    bags: Annotated[tuple[LabelledBag, ...], Called("labels or splits")]
    recipe: Annotated[ModelRecipe, Called("model settings")]
    threads: Annotated[int, Unkeyed("A study keeps its results on another machine.")]
    origins: Annotated[Mapping[str, tuple[str, str]] | None, Called("labels or splits")] = None
    reference: Annotated[Output[SiteReferenceStage] | None, Called("site_reference")] = None

    @staticmethod
    def inputs_of(fold: FoldScope) -> dict[str, Any]:
        experiment, bags = fold.experiment, fold.bags("train", "val")
        training = (one.slide_id for one in bags if one.part == "train" and experiment.recipe.site_robust)
        return {
            "inputs": experiment.output(ExperimentInputsStage.of),
            "fold": fold.number,
            "bags": bags,
            "recipe": experiment.recipe,
            "threads": fold.threads,
            "origins": {one: experiment.origins[one] for one in training if one in experiment.origins} or None,
            "reference": fold.output(SiteReferenceStage.of) if experiment.references else None,
        }

    def cores(self) -> int:
        return self.threads

    def uses_gpu(self) -> bool:
        return row_of(self.recipe).batching != "solved"

    def read_from_gates(self, gates: Sequence[AnyOutput]) -> object:
        return bag_sizes(self.inputs, self.fold, "train"), bag_sizes(self.inputs, self.fold, "val")

    def trainer(self, draft: Draft, codebook: Output[NagcnCodebookStage] | None, start: "Start") -> "FoldTraining":
        from wsi_assets.pipeline.shared.fold_training import FoldTraining

        inputs = sound_inputs(self.inputs)
        if self.recipe.task == "detection" and inputs["provenance"].str.contains('"max_patches"', literal=True).any():
            raise StudyError(
                "A detection experiment has bags that were made with max_patches, and a sample could miss a small "
                "focus. Make them again with every patch."
            )
        training, val = (bag_sizes(self.inputs, self.fold, part) for part in ("train", "val"))
        return FoldTraining(
            recipe=self.recipe,
            fold=self.fold,
            slides=[one for one in self.bags if one.slide_id in training or one.slide_id in val],
            training_sizes=list(training.values()),
            codebook=codebook.path if codebook else None,
            start=start.file(WEIGHTS) if isinstance(start, Output) else start.path if start else None,
            origins=self.origins,
            reference=self.reference.path if self.reference else None,
            cores=draft.cores,
            device=draft.device,
        )


class StartingWeightsStage(TrainingStage):
    """The first fold of the experiment that `init_from` names. That experiment's own first fold reuses it."""

    name, per, main_file = "starting_weights", ExperimentScope, CURVES

    @classmethod
    def of(cls, experiment: ExperimentScope) -> Self:
        source = experiment.start
        assert isinstance(source, ExperimentScope)
        return cls(**cls.inputs_of(source.fold_scopes[0]))

    def resolved(self) -> "FoldCheckpointStage":
        """This is a fold's checkpoint. It has its own stage only because an asset cannot depend on itself."""
        return FoldCheckpointStage(**vars(self), codebook=None)

    def make(self, draft: Draft) -> Json:
        return self.resolved().make(draft)


Start = Output[StartingWeightsStage] | SourceFile | None


class FoldCheckpointStage(TrainingStage):
    """One fold's trained model, as safetensors, with its training curve."""

    name, per, main_file = "fold_checkpoint", FoldScope, WEIGHTS
    tables = ("training_curves", "site_maps")

    codebook: Annotated[Output[NagcnCodebookStage] | None, Called("nagcn_codebook")]
    start: Annotated[Start, Called("init_from")] = None

    @classmethod
    def of(cls, fold: FoldScope) -> Self:
        codebook = fold.output(NagcnCodebookStage.of) if row_of(fold.experiment.recipe).family == "nagcn" else None
        return cls(**cls.inputs_of(fold), codebook=codebook, start=_start_of(fold.experiment))

    def make(self, draft: Draft) -> Json:
        from wsi_assets.models.aggregator import save_model

        trainer = self.trainer(draft, self.codebook, self.start)
        seed = random_seed(self.recipe.training.seed, self.fold)
        model, history, site_map = trainer.train(trainer.bags("train"), seed=seed, on_progress=draft.report)
        save_model(model, draft.folder / WEIGHTS)
        curve = pl.DataFrame(history.epochs).with_columns(kept=pl.col("epoch") == history.kept_epoch)
        curve.write_parquet(draft.folder / CURVES)
        if site_map:
            pl.DataFrame([site_map._asdict()]).write_parquet(draft.folder / "site_maps.parquet")
        return {
            "train_slides": len(trainer.training_sizes),
            "val_slides": len(bag_sizes(self.inputs, self.fold, "val")),
            "epochs": len(history.epochs),
            "kept_epoch": history.kept_epoch,
            "val_loss": history.epochs[history.kept_epoch].val_loss,
        }


def checkpoints_of(experiment: ExperimentScope) -> tuple[Output[FoldCheckpointStage], ...]:
    return tuple(fold.output(FoldCheckpointStage.of) for fold in experiment.fold_scopes)


def _start_of(experiment: ExperimentScope) -> Start:
    model = experiment.start
    if isinstance(model, ModelFolder):
        first = model.members[0]
        content = digest([model.file_hashes[name] for name in first.files[:2]])
        return SourceFile("model", model.folder / first.checkpoint, content)
    return experiment.output(StartingWeightsStage.of) if model else None


class CrossFitStage(TrainingStage):
    """Honest predictions of a fold's training patients. They weigh covariates, and set intervals and risk groups."""

    name, per, main_file = "cross_fit", FoldScope, "cross_fit.parquet"

    inner_folds: Annotated[Mapping[str, int], Called("labels or splits")]
    codebook: Annotated[Output[NagcnCodebookStage] | None, Called("nagcn_codebook")]
    start: Annotated[Start, Called("init_from")] = None

    @classmethod
    def of(cls, fold: FoldScope) -> Self:
        return cls(**vars(FoldCheckpointStage.of(fold)), inner_folds=fold.inner_folds)

    def make(self, draft: Draft) -> Json:
        trainer = self.trainer(draft, self.codebook, self.start)
        groups = trainer.bags("train")
        rows = []
        for inner in range(INNER_FOLDS):
            if not (held := [group for group in groups if self.inner_folds.get(group[0].slide_id) == inner]):
                continue
            model, *_ = trainer.train(
                [group for group in groups if self.inner_folds.get(group[0].slide_id) != inner],
                seed=random_seed(self.recipe.training.seed, self.fold, inner),
                on_progress=partial(_report, draft, inner),
            )
            with reading_bags():
                outputs = [model.scaled(model.predict(bag)).tolist() for bag in trainer.bag_set(held)]
            rows += [(group[0].slide_id, inner, *own) for group, own in zip(held, outputs, strict=True)]
        columns = ["slide_id", "inner_fold", *(f"output_{at}" for at in range(objective_of(self.recipe).outputs))]
        pl.DataFrame(rows, schema=columns, orient="row").write_parquet(draft.folder / self.main_file)
        return {"bags": len(rows), "networks": len({row[1] for row in rows})}


def _report(draft: Draft, networks_done: int, share: float) -> None:
    draft.report((networks_done + share) / INNER_FOLDS)


def cross_fits_of(experiment: ExperimentScope) -> tuple[Output[CrossFitStage], ...]:
    """Return each fold's cross-fit, or nothing if the experiment needs none."""
    folds = experiment.fold_scopes if experiment.settings.is_cross_fitted else ()
    return tuple(fold.output(CrossFitStage.of) for fold in folds)
