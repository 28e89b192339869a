"""An experiment's model versions: the record of which is live, their folders, and which one a user means."""

import json
import shutil
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from filelock import FileLock

from wsi_assets.doubts import Doubt
from wsi_assets.drafts import Json, replacing
from wsi_assets.engine.artifacts import share
from wsi_assets.engine.freshness import Freshness, last_made_of, note_made, of_earlier_versions
from wsi_assets.engine.records import Record, signed
from wsi_assets.errors import DamagedModelError, StudyError, some_of
from wsi_assets.pipeline.experiment.deployed_model import BestModelStage, DeployedModelStage, model_of
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.scoring.model_card import CARD
from wsi_assets.scoring.model_folder import MANIFEST, ModelFolder
from wsi_assets.serving.score_log import ScoreLog
from wsi_assets.study.sweeps import require_deployable


@dataclass(frozen=True)
class Version:
    number: int
    model: str
    """The model's identity."""
    key: str
    deployed_at: str


@dataclass
class VersionHistory:
    versions: dict[int, Version] = field(default_factory=dict)
    live: Version | None = None
    by_hand: bool = False
    """Whether anyone has deployed or rolled back, beyond what a run does unasked."""
    used: bool = False
    """Whether one of its models has been used outside any inbox."""
    rolled_back: bool = False
    """Whether the live version is one that someone went back to."""
    numbers: dict[str, int] = field(default_factory=dict)
    """By identity. A training that is used before it is deployed has its number too, which no other then gets."""

    @property
    def is_relied_on(self) -> bool:
        return self.by_hand or self.used

    def number_for(self, model: str, scored: Mapping[str, int]) -> int:
        """`scored` has the versions that scores name, by model. No other gets their numbers, even after a salvage."""
        numbers = {**scored, **self.numbers}
        return numbers.get(model, max(numbers.values(), default=0) + 1)

    def version_of(self, model: str) -> Version | None:
        return next((version for version in self.versions.values() if version.model == model), None)


class Deployments:
    """The record of deployments. It knows an experiment by its id, and not by its name."""

    def __init__(self, store: Path) -> None:
        self._record = Record(store, "deployments")

    @cached_property
    def histories(self) -> dict[str, VersionHistory]:
        return _replay(self._record.entries())

    def of(self, experiment: str) -> VersionHistory:
        return self.histories.get(experiment) or VersionHistory()

    def add(self, experiment: str, event_after: Callable[[VersionHistory], Json | None]) -> None:
        """Record an event, if there is one, that follows from the experiment's history as it is by then."""

        def new_entries(entries: Sequence[Json]) -> list[Json]:
            event = event_after(_replay(entries)[experiment])
            return [{"experiment": experiment, **signed(), **event}] if event else []

        self._record.extend(new_entries)
        vars(self).pop("histories", None)


def _replay(entries: Sequence[Json]) -> dict[str, VersionHistory]:
    histories: dict[str, VersionHistory] = defaultdict(VersionHistory)
    for entry in entries:
        history = histories[entry["experiment"]]
        if "model" in entry:
            history.numbers[entry["model"]] = entry["version"]
        if entry["action"] == "retire":
            del histories[entry["experiment"]]
        elif entry["action"] == "use":
            history.used = True
        else:
            version = Version(entry["version"], entry["model"], entry["key"], entry["at"])
            history.live = history.versions.setdefault(version.number, version)
            history.by_hand |= entry["by_hand"]
            history.rolled_back = entry["action"] == "rollback" and entry["by_hand"]
    return histories


def kept_folder(store: Path, identity: str) -> Path:
    """A deployed version's folder is no cache: only `clean` removes it, once nothing refers to it."""
    return store / "models" / identity


def _load_kept(store: Path, identity: str) -> ModelFolder:
    folder = kept_folder(store, identity)
    model = ModelFolder.load(folder)
    if model.identity != identity:
        raise DamagedModelError(f"The model in {folder} is not the one that was deployed.", "another model is")
    return model


def kept_if_sound(store: Path, identity: str) -> ModelFolder | None:
    with suppress(DamagedModelError):
        return _load_kept(store, identity)
    return None


def keep(store: Path, model: ModelFolder) -> None:
    """Give the model a folder of its own, unless it has a sound one. Its large files are not copied."""
    with FileLock(store / "locks" / "models.lock"):
        if not kept_if_sound(store, model.identity):
            with replacing(kept_folder(store, model.identity), over_folder=True) as draft:
                for name in model.file_hashes:
                    _place(model.folder / name, draft / name)
                with suppress(FileNotFoundError):
                    _place(model.folder / CARD, draft / CARD)
                replace(model, folder=draft).save()


def _mend(store: Path, identity: str) -> None:
    """Restore a damaged folder from whatever else in the store has its files."""
    by_hash: dict[str, Path] = {}
    for place in (f"{DeployedModelStage.name}/??/*", f"{BestModelStage.name}/??/*", "models/*"):
        for other in store.glob(place):
            with suppress(DamagedModelError):
                model = ModelFolder.load(other)
                if model.identity == identity:
                    keep(store, model)
                    return
                by_hash |= {own: other / name for name, own in model.file_hashes.items()}
    folder = kept_folder(store, identity)
    with FileLock(store / "locks" / "models.lock"), suppress(FileNotFoundError, ValueError, KeyError):
        for name, own in json.loads((folder / MANIFEST).read_bytes())["file_hashes"].items():
            if own in by_hash:
                with replacing(folder / name) as draft:
                    _place(by_hash[own], draft)


def _place(source: Path, target: Path) -> None:
    (share if source.suffix not in {".json", ".md"} else shutil.copyfile)(source, target)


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
            model = _load_kept(self._plan.store, version.model)
        except DamagedModelError as error:
            raise DamagedModelError(
                f"Version {version.number} of {self.name} is damaged: {error.fault} in "
                f"{kept_folder(self._plan.store, version.model)}. `wsi-assets run` mends it where training gives the "
                "same model again. Otherwise copy a backup or an export of that version into the folder, or put the "
                f"latest training in its place: wsi-assets deploy {self.name}"
            ) from None
        return replace(model, experiment=self.name, version=version.number, key=version.key)

    def deploy(self, freshness: Freshness, number: int | None = None, *, reason: str | None = None) -> None:
        """Put the latest training to use, or go back to an earlier version."""
        require_deployable(self._plan.study, self.name)
        if number is not None:
            self.mend()
        model = self.latest_training(freshness) if number is None else self.load(number)
        if model is None:
            raise StudyError(f"Experiment '{self.name}' is not up to date. Run `wsi-assets run {self.name}` first.")
        self._go_live(model, reason, by_hand=True)

    def deploy_first(self, freshness: Freshness) -> None:
        if not self.history.live and (model := self.latest_training(freshness)):
            self._go_live(model, "An experiment's first model goes live.", by_hand=False)

    def deploy_for_first_inbox(self, freshness: Freshness) -> None:
        """That inbox has no version to keep, so it begins with the latest training, even if the study has changed."""
        if self.history.live and not (self.history.by_hand or self._scored()):
            # The last training is found by name, and a renamed experiment's name may have been another's.
            model = self.latest_training(freshness) or (self._last_training() if self.id == self.name else None)
            if model:
                self._go_live(model, "Its first inbox begins with the latest training.", by_hand=False)

    def meant(self, freshness: Freshness, number: int | None = None) -> tuple[ModelFolder, str | None]:
        """Return the model for a user who names the experiment: the one that someone deployed, or else the latest.

        With it comes a warning, if the study has changed since it was trained.
        """
        if number is not None or self.history.by_hand:
            return self.load(number), None
        require_deployable(self._plan.study, self.name)
        try:
            model, stale = self.latest_training(freshness), None
        except StudyError:  # A sheet that is being edited must not stop all scoring.
            model = None
        if model is None:
            model = self._last_training()
            stale = f"{Doubt.STALE_MODEL.message} Run `wsi-assets run {self.name}`."
        if model is None:
            raise StudyError(
                f"Experiment '{self.name}' is not up to date. Run `wsi-assets run {self.name}` first, or choose its "
                f"earlier model: wsi-assets deploy {self.name} --version {self._version(None).number}"
            )
        known = self.history.version_of(model.identity)
        number = self.history.numbers.get(model.identity) or self.note_use(model)
        return replace(model, experiment=self.name, version=number, key=known.key if known else model.key), stale

    def note_use(self, model: ModelFolder) -> int:
        """Return the model's number, which it keeps from now on."""
        if not (self.history.used and model.identity in self.history.numbers):
            use, scored = {"action": "use", "model": model.identity}, self._scored()
            self._deployments.add(self.id, lambda now: use | {"version": now.number_for(model.identity, scored)})
        return self.history.numbers[model.identity]

    def latest_training(self, freshness: Freshness) -> ModelFolder | None:
        """Return None unless it is of the study as that is now."""
        output = model_of(self._plan.experiment(self.name))
        return ModelFolder.load(output.artifact.folder) if output and freshness.current(output.task) else None

    def was_trained_by_earlier_release(self, freshness: Freshness) -> bool:
        output = model_of(self._plan.experiment(self.name))
        return bool(output and any(of_earlier_versions(self._plan.store, [output.task], freshness)))

    def awaits_deployment(self, freshness: Freshness) -> bool:
        """Tell whether the latest training is not the live model, unless someone has gone back from it."""
        model = self.history.live and (self.latest_training(freshness) or self._last_training())
        return bool(model and self._is_waiting(model))  # An edit deploys nothing.

    def challenger(self) -> ModelFolder | None:
        """Return the training that waits, with the number that it would get. It needs no look at the experiment."""
        with suppress(DamagedModelError):
            if (model := self._last_training()) and self._is_waiting(model):
                number = self.history.number_for(model.identity, self._scored())
                return replace(model, experiment=self.name, version=number)
        return None

    def note_training(self, freshness: Freshness) -> None:
        """Let a training that was just made challenge at once, before the run has published it."""
        if (output := model_of(self._plan.experiment(self.name))) and freshness.current(output.task):
            note_made(self._plan.store, [output.task])

    def mend(self) -> dict[Version, str]:
        """Restore damaged versions from the store where that is possible, and say what is wrong with the others."""
        for version in self.damage():
            _mend(self._plan.store, version.model)
        return self.damage()

    def damage(self) -> dict[Version, str]:
        """Say what is wrong with each version that does not load."""
        faults = {}
        for version in self.history.versions.values():
            try:
                self.load(version.number)
            except DamagedModelError as error:
                faults[version] = str(error)
        return faults

    def _go_live(self, model: ModelFolder, reason: str | None, *, by_hand: bool) -> None:
        """It becomes the next version, unless it has been one. A run never overrules a person."""
        keep(self._plan.store, model)
        scored = self._scored()

        def event(history: VersionHistory) -> Json | None:
            number, before = history.number_for(model.identity, scored), history.live.number if history.live else None
            if not by_hand and (history.by_hand or number == before):
                return None
            action = "rollback" if before and number < before and history.version_of(model.identity) else "deploy"
            version = {"version": number, "before": before, "model": model.identity, "key": model.key}
            return {"action": action, **version, "by_hand": by_hand, "reason": reason}

        self._deployments.add(self.id, event)

    def _is_waiting(self, model: ModelFolder) -> bool:
        is_declined = self.history.rolled_back and self.history.version_of(model.identity)
        return bool(self.history.live and model.identity != self.history.live.model and not is_declined)

    def _last_training(self) -> ModelFolder | None:
        """Return the one that was last published, whatever the study asks for now."""
        stage = BestModelStage if self._plan.study.experiments[self.name].select else DeployedModelStage
        last = last_made_of(self._plan.store, stage.name, self.name)
        return ModelFolder.load(last.folder) if last and last.metadata() else None

    def _scored(self) -> dict[str, int]:
        return {score.model: score.model_version for score in self._log if score.experiment_id == self.id}

    def _version(self, number: int | None) -> Version:
        if (live := self.history.live) is None:
            require_deployable(self._plan.study, self.name)
            raise StudyError(f"Experiment '{self.name}' has no model yet. Run `wsi-assets run {self.name}` first.")
        versions = self.history.versions
        if number is not None and number not in versions:
            raise StudyError(f"Experiment '{self.name}' has no version {number}: it has {some_of(versions)}.")
        return live if number is None else versions[number]
