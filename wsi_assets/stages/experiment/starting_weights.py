"""Train the first fold of the experiment that another starts from."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from wsi_assets.stages.experiment.experiment_inputs import ExperimentInputsStage
from wsi_assets.stages.experiment.scope import ExperimentScope
from wsi_assets.stages.stage import Stage
from wsi_assets.stages.training.training_stage import CURVES, FoldSummary, TrainingStage
from wsi_assets.store.artifacts import Draft

if TYPE_CHECKING:
    from wsi_assets.study.schema import StudySettings


@dataclass(frozen=True, kw_only=True)
class StartingWeightsStage(TrainingStage[FoldSummary]):
    """The first fold of the experiment that `init_from` names. That experiment's own first fold reuses it."""

    name, per, main_file = "starting_weights", ExperimentScope, CURVES

    @classmethod
    def of(cls, experiment: ExperimentScope) -> Self:
        source = experiment.start
        assert isinstance(source, ExperimentScope)
        first, inputs = source.fold_scopes[0], source.output(ExperimentInputsStage.of)
        return cls(inputs=inputs, fold=0, bags=first.bags("train", "val"), recipe=source.recipe, threads=first.threads)

    @classmethod
    def is_used(cls, study: "StudySettings") -> bool:
        return any(experiment.init_from in study.experiments for experiment in study.experiments.values())

    def resolved(self) -> Stage[object]:
        """This is a fold's checkpoint. It has its own stage only because an asset cannot depend on itself."""
        from wsi_assets.stages.experiment.fold_checkpoint import FoldCheckpointStage

        return FoldCheckpointStage(**vars(self), codebook=None)

    def make(self, draft: Draft) -> FoldSummary:
        return self.train_and_save(self.trainer(draft), draft)
