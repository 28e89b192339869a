"""Deploy a sweep's best: all folds of the member that is best on validation over those folds."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Self

from wsi_assets.scoring.model_folder import MANIFEST
from wsi_assets.stages.experiment.deployed_model import DeployedModelStage, ModelSummary
from wsi_assets.stages.experiment.scope import ExperimentScope
from wsi_assets.stages.experiment.selection import SelectionStage
from wsi_assets.stages.inputs import Called
from wsi_assets.stages.stage import Output, Stage
from wsi_assets.store.artifacts import Draft

if TYPE_CHECKING:
    from wsi_assets.study.schema import StudySettings


@dataclass(frozen=True, kw_only=True)
class BestModelStage(Stage[ModelSummary]):
    """The model of the sweep's member that is best on validation. It is deployed as `deployed_model` is."""

    name, per, group, main_file = "best_model", ExperimentScope, "scoring", MANIFEST
    tables = DeployedModelStage.tables

    experiment: Annotated[str, Called("its name")]
    selection: Output[SelectionStage]
    candidates: Annotated[Mapping[str, DeployedModelStage], Called("members")]

    @classmethod
    def of(cls, experiment: ExperimentScope) -> Self:
        candidates = {member.subject: DeployedModelStage.of(member) for member in experiment.members}
        return cls(experiment=experiment.subject, selection=experiment.output(SelectionStage.of), candidates=candidates)

    @classmethod
    def is_used(cls, study: "StudySettings") -> bool:
        return any(experiment.select == "best" for experiment in study.experiments.values())

    def passed_on(self) -> Mapping[str, str]:
        return self._winner().passed_on()

    def make(self, draft: Draft) -> ModelSummary:
        chosen, winner = self.selection.summary(), self._winner()
        tested = (chosen.metric, chosen.test_mean, chosen.test_sd)
        return winner.assemble(draft, tested=tested, member=chosen.deployed, best_of=len(self.candidates))

    def _winner(self) -> DeployedModelStage:
        return replace(self.candidates[str(self.selection.summary().deployed)], experiment=self.experiment)


def model_of(experiment: ExperimentScope) -> Output[DeployedModelStage] | Output[BestModelStage] | None:
    """Return what can be deployed under the experiment's name. An ensemble is only reported."""
    if not experiment.members:
        return experiment.output(DeployedModelStage.of)
    return experiment.output(BestModelStage.of) if experiment.settings.select == "best" else None
