"""One experiment's deployed models: which is live, and changing that."""

from dataclasses import replace

from wsi_assets.errors import DamagedModelError, StudyError, some_of
from wsi_assets.plan.freshness import Freshness
from wsi_assets.plan.study import Plan
from wsi_assets.scoring.model_folder import ModelFolder
from wsi_assets.serving.deployments import Deployments, Version, VersionHistory
from wsi_assets.serving.kept_models import is_sound, keep, kept_folder, load_kept, mend
from wsi_assets.serving.score_log import ScoreLog
from wsi_assets.stages.experiment.best_model import model_of
from wsi_assets.study.selections import require_deployable


class ModelVersions:
    def __init__(self, plan: Plan, deployments: Deployments, log: ScoreLog, name: str, id_: str) -> None:
        self.name = name
        self.id = id_
        self._plan = plan
        self._log = log
        self._deployments = deployments

    @property
    def history(self) -> VersionHistory:
        return self._deployments.of(self.id)

    def load(self, number: int | None = None) -> ModelFolder:
        """Return the given version, by default the live one."""
        version = self._version(number)
        try:
            model = load_kept(self._plan.store, version.model)
        except DamagedModelError as error:
            raise DamagedModelError(self._way_out(version, error)) from None
        return replace(model, experiment=self.name, version=version.number, key=version.key)

    def deploy(self, freshness: Freshness, number: int | None = None, *, reason: str | None = None) -> None:
        """Put the latest training to use, or go back to an earlier version."""
        require_deployable(self._plan.study, self.name)
        if number is not None:
            mend(self._plan.store, self._version(number).model)
        if (model := self.latest_training(freshness) if number is None else self.load(number)) is None:
            raise StudyError(f"Experiment '{self.name}' is not up to date. Run `wsi-assets run {self.name}` first.")
        keep(self._plan.store, model)
        self._deployments.deploy(self.id, model, self._scored(), by_hand=True, reason=reason)

    def deploy_first(self, freshness: Freshness) -> None:
        if not self.history.versions and (model := self.latest_training(freshness)):
            keep(self._plan.store, model)
            self._deployments.deploy(
                self.id, model, self._scored(), by_hand=False, reason="An experiment's first model goes live."
            )

    def latest_training(self, freshness: Freshness) -> ModelFolder | None:
        output = model_of(self._plan.experiment(self.name))
        return ModelFolder.load(output.artifact.folder) if output and freshness.current(output.task) else None

    def awaits_deployment(self, freshness: Freshness) -> bool:
        """Tell whether the latest training is a model that has never been deployed."""
        model = self.latest_training(freshness) if self.history.versions else None
        return model is not None and self.history.version_of(model.identity) is None

    def mend(self) -> dict[Version, str]:
        """Restore damaged versions from the store where that is possible, and say what is wrong with the others."""
        for version in self.history.versions:
            mend(self._plan.store, version.model)
        return self.damage()

    def damage(self) -> dict[Version, str]:
        """Say what is wrong with each version that does not load."""
        faults = {}
        for version in (one for one in self.history.versions if not is_sound(self._plan.store, one.model)):
            try:
                self.load(version.number)
            except DamagedModelError as error:
                faults[version] = str(error)
        return faults

    def _scored(self) -> dict[str, int]:
        scores = (score for own in self._log.by_inbox().values() for score in own.values())
        return {score.model: score.model_version for score in scores if score.experiment_id == self.id}

    def _version(self, number: int | None) -> Version:
        if (live := self.history.live) is None:
            require_deployable(self._plan.study, self.name)
            raise StudyError(f"Experiment '{self.name}' has no model yet. Run `wsi-assets run {self.name}` first.")
        by_number = {version.number: version for version in self.history.versions}
        if number is not None and number not in by_number:
            raise StudyError(f"Experiment '{self.name}' has no version {number}: it has {some_of(by_number)}.")
        return live if number is None else by_number[number]

    def _way_out(self, version: Version, error: DamagedModelError) -> str:
        return (
            f"Version {version.number} of {self.name} is damaged: {error.fault} in "
            f"{kept_folder(self._plan.store, version.model)}. `wsi-assets run` mends it where training gives the same "
            "model again. Otherwise copy a backup or an export of that version into the folder, or put the latest "
            f"training in its place: wsi-assets deploy {self.name}"
        )
