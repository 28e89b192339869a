"""Train one fold, and save its weights and training curve."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self

from wsi_assets.digests import digest
from wsi_assets.models.catalog import row_of
from wsi_assets.scoring.model_folder import ModelFolder
from wsi_assets.stages.experiment.experiment_inputs import ExperimentInputsStage
from wsi_assets.stages.experiment.nagcn_codebook import NagcnCodebookStage
from wsi_assets.stages.experiment.scope import ExperimentScope, FoldScope
from wsi_assets.stages.experiment.starting_weights import StartingWeightsStage
from wsi_assets.stages.inputs import Called
from wsi_assets.stages.sources import SourceFile
from wsi_assets.stages.stage import Output
from wsi_assets.stages.training.training_stage import WEIGHTS, FoldSummary, TrainingStage
from wsi_assets.store.artifacts import Draft

Start = Output[StartingWeightsStage] | SourceFile | None


@dataclass(frozen=True, kw_only=True)
class FoldCheckpointStage(TrainingStage[FoldSummary]):
    """One fold's trained model, as safetensors, with its training curve."""

    name, per, main_file = "fold_checkpoint", FoldScope, WEIGHTS
    tables = ("training_curves",)

    codebook: Annotated[Output[NagcnCodebookStage] | None, Called("nagcn_codebook")]
    start: Annotated[Start, Called("init_from")] = None

    @classmethod
    def of(cls, fold: FoldScope) -> Self:
        recipe = fold.experiment.recipe
        return cls(
            inputs=fold.experiment.output(ExperimentInputsStage.of),
            fold=fold.number,
            bags=fold.bags("train", "val"),
            recipe=recipe,
            codebook=fold.output(NagcnCodebookStage.of) if row_of(recipe).family == "nagcn" else None,
            start=_start_of(fold.experiment),
            threads=fold.threads,
        )

    def make(self, draft: Draft) -> FoldSummary:
        codebook = self.codebook.path if self.codebook else None
        return self.train_and_save(self.trainer(draft, codebook=codebook, start=weights_of(self.start)), draft)


def checkpoints_of(experiment: ExperimentScope) -> tuple[Output[FoldCheckpointStage], ...]:
    return tuple(fold.output(FoldCheckpointStage.of) for fold in experiment.fold_scopes)


def weights_of(start: Start) -> Path | None:
    return start.file(WEIGHTS) if isinstance(start, Output) else start.path if start else None


def _start_of(experiment: ExperimentScope) -> Start:
    if isinstance(model := experiment.start, ModelFolder):
        first = model.members[0]
        return SourceFile(
            "model", model.folder / first.checkpoint, digest([model.file_hashes[name] for name in first.files[:2]])
        )
    return experiment.output(StartingWeightsStage.of) if model else None
