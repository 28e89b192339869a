"""One experiment's models: which a user means, which is live for its inboxes, and changing that."""

import json
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from wsi_assets.digests import stat_signature
from wsi_assets.doubts import Doubt
from wsi_assets.drafts import replacing
from wsi_assets.engine.artifacts import share
from wsi_assets.engine.freshness import Freshness, last_made_of, of_earlier_versions
from wsi_assets.errors import DamagedModelError, StudyError, some_of
from wsi_assets.pipeline.experiment.deployed_model import BestModelStage, DeployedModelStage, model_of
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.scoring.model_card import CARD
from wsi_assets.scoring.model_folder import MANIFEST, ModelFolder
from wsi_assets.serving.deployments import Deployments, Version, VersionHistory
from wsi_assets.serving.score_log import ScoreLog
from wsi_assets.study.sweeps import require_deployable

# The folders of deployed versions. They are no cache: only `clean` removes one, once nothing refers to it.


def kept_folder(store: Path, identity: str) -> Path:
    return store / "models" / identity


def load_kept(store: Path, identity: str) -> ModelFolder:
    model = ModelFolder.load(folder := kept_folder(store, identity))
    if model.identity != identity:
        raise DamagedModelError(f"The model in {folder} is not the one that was deployed.", "another model is")
    return model


def is_sound(store: Path, identity: str) -> bool:
    """Tell whether the model loads. A run asks several times, so it is loaded again only once a file has changed."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return _loads(store, identity, stat_signature(sorted(kept_folder(store, identity).iterdir())))
    return False


def keep(store: Path, model: ModelFolder) -> None:
    """Give the model a folder of its own, unless it has a sound one. Its large files are not copied."""
    with FileLock(store / "locks" / "models.lock"):
        if not is_sound(store, model.identity):
            with replacing(kept_folder(store, model.identity), over_folder=True) as draft:
                for name in model.file_hashes:
                    _place(model.folder / name, draft / name)
                with suppress(FileNotFoundError):
                    _place(model.folder / CARD, draft / CARD)
                replace(model, folder=draft).save()


def mend(store: Path, identity: str) -> None:
    """Restore a damaged folder from whatever else in the store has its files."""
    if is_sound(store, identity):
        return
    others = list(_sound_models(store))
    if same := next((model for model in others if model.identity == identity), None):
        keep(store, same)
        return
    by_hash = {own: model.folder / name for model in others for name, own in model.file_hashes.items()}
    folder = kept_folder(store, identity)
    with FileLock(store / "locks" / "models.lock"), suppress(FileNotFoundError, ValueError, KeyError):
        for name, own in json.loads((folder / MANIFEST).read_bytes())["file_hashes"].items():
            if own in by_hash:
                with replacing(folder / name) as draft:
                    _place(by_hash[own], draft)


def _place(source: Path, target: Path) -> None:
    (share if source.suffix not in {".json", ".md"} else shutil.copyfile)(source, target)


@lru_cache(maxsize=4096)
def _loads(store: Path, identity: str, _stat: str) -> bool:
    with suppress(DamagedModelError):
        return bool(load_kept(store, identity))
    return False


def _sound_models(store: Path) -> Iterator[ModelFolder]:
    places = (f"{DeployedModelStage.name}/??/*", f"{BestModelStage.name}/??/*", "models/*")
    for folder in (folder for place in places for folder in store.glob(place)):
        with suppress(DamagedModelError):
            yield ModelFolder.load(folder)


class Meant(NamedTuple):
    model: ModelFolder
    stale: str | None = None
    """What to say of it, if the study has changed since it was trained."""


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

    @property
    def has_scored(self) -> bool:
        return bool(self._scored())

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

    def deploy_unasked(self, freshness: Freshness, reason: str) -> None:
        if not self.history.by_hand and (model := self.latest_training(freshness)):
            keep(self._plan.store, model)
            self._deployments.deploy(self.id, model, self._scored(), by_hand=False, reason=reason)

    def meant(self, freshness: Freshness, number: int | None = None) -> Meant:
        """Return the model for a user who names the experiment: the one that someone deployed, or else the latest."""
        if number is not None or self.history.by_hand:
            return Meant(self.load(number))
        require_deployable(self._plan.study, self.name)
        try:
            model, stale = self.latest_training(freshness), None
        except StudyError:  # A sheet that is being edited must not stop all scoring.
            model = None
        if model is None:
            model = self._last_training()
            stale = f"{Doubt.STALE_MODEL.message} Run `wsi-assets run {self.name}`."
        known = self.history.version_of(model.identity)
        number = self.history.numbers.get(model.identity) or self.note_use(model)
        return Meant(replace(model, experiment=self.name, version=number, key=known.key if known else model.key), stale)

    def note_use(self, model: ModelFolder) -> int:
        return self._deployments.note_use(self.id, model.identity, self._scored())

    def latest_training(self, freshness: Freshness) -> ModelFolder | None:
        """Return None unless it is of the study as that is now."""
        output = model_of(self._plan.experiment(self.name))
        return ModelFolder.load(output.artifact.folder) if output and freshness.current(output.task) else None

    def was_trained_by_earlier_release(self, freshness: Freshness) -> bool:
        output = model_of(self._plan.experiment(self.name))
        return bool(output and any(of_earlier_versions(self._plan.store, [output.task], freshness)))

    def awaits_deployment(self, freshness: Freshness) -> bool:
        """Tell whether the latest training is not the live model, unless someone has gone back from it."""
        if not (live := self.history.live) or not (model := self.latest_training(freshness)):
            return False
        is_declined = self.history.rolled_back and self.history.version_of(model.identity)
        return model.identity != live.model and not is_declined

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

    def _last_training(self) -> ModelFolder:
        stage = BestModelStage if self._plan.study.experiments[self.name].select else DeployedModelStage
        if (last := last_made_of(self._plan.store, stage.name, self.name)) and last.metadata():
            return ModelFolder.load(last.folder)
        raise StudyError(
            f"Experiment '{self.name}' is not up to date. Run `wsi-assets run {self.name}` first, or choose its "
            f"earlier model: wsi-assets deploy {self.name} --version {self._version(None).number}"
        )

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
