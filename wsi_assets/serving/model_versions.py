"""An experiment's model versions: the record of which is live, their folders, and which one a user means."""

import json
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from filelock import FileLock

from wsi_assets.digests import cached_full_hash
from wsi_assets.doubts import Doubt
from wsi_assets.drafts import Json, replace_bytes, replacing
from wsi_assets.engine.artifacts import share
from wsi_assets.engine.freshness import Freshness, last_made_of, note_made, of_earlier_versions
from wsi_assets.engine.records import Record, signed
from wsi_assets.engine.stage import AnyOutput
from wsi_assets.errors import DamagedModelError, StudyError, some_of
from wsi_assets.pipeline.experiment.deployed_model import BestModelStage, DeployedModelStage, model_of
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.scoring.model_card import CARD
from wsi_assets.scoring.model_folder import MANIFEST, ModelFolder
from wsi_assets.serving.score_log import ScoreLog
from wsi_assets.study.sweeps import require_deployable

_FOR_AN_INBOX = "Its first inbox begins with the latest training."
_BESIDE_ITS_SCORES = ("seen", "class_of_value", "marks", "held_out", "best_of", "feature_folder", "unrelated_folders")
"""What a later training may know better of a model that scores alike."""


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
    """Those that have been deployed."""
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
    """A version's folder is no cache: only `clean` removes it, once nothing refers to it."""
    return store / "models" / identity


def _load_kept(store: Path, identity: str) -> ModelFolder:
    model = ModelFolder.load(folder := kept_folder(store, identity))
    if model.identity != identity:
        raise DamagedModelError(f"The model in {folder} is not the one that was deployed.", "another model is")
    return model


def kept_if_sound(store: Path, identity: str) -> ModelFolder | None:
    with suppress(DamagedModelError):
        return _load_kept(store, identity)
    return None


def keep(store: Path, model: ModelFolder) -> None:
    """Give the model a folder of its own, without copying its large files, or tell that folder what is new of it."""
    with FileLock(store / "locks" / "models.lock"):
        if (kept := kept_if_sound(store, model.identity)) is None:
            with replacing(kept_folder(store, model.identity), over_folder=True) as draft:
                for name in model.file_hashes:
                    _place(model.folder / name, draft / name)
                with suppress(FileNotFoundError):
                    _place(model.folder / CARD, draft / CARD)
                replace(model, folder=draft).save()
            return
        described = _described_as(model, kept)
        # A sweep's winner keeps the card that allows for the choice, even if it is deployed under its own name too.
        # Nor is what `forget` wrote there ever undone.
        if described != kept and model.best_of >= kept.best_of and Doubt.WITHDRAWN not in kept.marks:
            replace_bytes(kept.folder / CARD, (model.folder / CARD).read_bytes())
            described.save()


def _described_as(training: ModelFolder, kept: ModelFolder) -> ModelFolder:
    return replace(kept, **{name: getattr(training, name) for name in _BESIDE_ITS_SCORES})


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


@dataclass(frozen=True)
class ModelVersions:
    """One experiment's. A training that scores as an earlier one did has that one's identity, and so its number."""

    plan: Plan
    deployments: Deployments
    log: ScoreLog
    name: str
    id: str

    @property
    def history(self) -> VersionHistory:
        return self.deployments.of(self.id)

    def load(self, number: int) -> ModelFolder:
        """Return a version that has been deployed or used, or the last training if it would get that number."""
        identities = {own: identity for identity, own in self.history.numbers.items()}
        if number not in identities:
            require_deployable(self.plan.study, self.name)
            last = [self._as_version(model) for model in filter(None, [self._last_training()])]
            if last and last[0].version == number:
                return last[0]
            known = some_of(sorted({*identities, *(model.version for model in last)})) or "no model yet"
            raise StudyError(f"Experiment '{self.name}' has no version {number}: it has {known}.")
        try:
            return self._as_version(_load_kept(self.plan.store, identities[number]))
        except DamagedModelError as error:
            raise DamagedModelError(
                f"Version {number} of {self.name} is damaged: {error.fault} in "
                f"{kept_folder(self.plan.store, identities[number])}. `wsi-assets run` mends it where training gives "
                "the same model again. Otherwise copy a backup or an export of that version into the folder, or put "
                f"the latest training in its place: wsi-assets deploy {self.name}"
            ) from None

    def meant(self, freshness: Freshness, number: int | None = None) -> tuple[ModelFolder, str | None]:
        """Return the model for a user who names the experiment: the one that someone deployed, or else the latest.

        With it comes a warning, if the study has changed since it was trained.
        """
        if number is None and self.history.by_hand and self.history.live:
            number = self.history.live.number
        model, stale = self._newest(freshness) if number is None else (self.load(number), None)
        if not (self.history.used and model.identity in self.history.numbers) and os.access(self.plan.store, os.W_OK):
            keep(self.plan.store, model)  # What it gives can then be had again, under the same number.
            use, scored = {"action": "use", "model": model.identity}, self._scored()
            self.deployments.add(self.id, lambda now: use | {"version": now.number_for(model.identity, scored)})
        return self._as_version(model), stale

    def deploy(self, freshness: Freshness, number: int | None = None, *, reason: str | None = None) -> int:
        """Put the latest training to use, or go back to an earlier version. Return its number."""
        require_deployable(self.plan.study, self.name)
        if number is not None:
            self.mend()
        model = self._latest_training(freshness) if number is None else self.load(number)
        if model is None:
            raise StudyError(f"Experiment '{self.name}' is not up to date. Run `wsi-assets run {self.name}` first.")
        self._go_live(model, reason, by_hand=True)
        return self.history.numbers[model.identity]

    def deploy_for_first_inbox(self, freshness: Freshness) -> None:
        """That inbox has no version to keep, so it begins with the latest training, even if the study has changed."""
        if not (self.history.by_hand or self._scored()):
            # The last training is found by name, and a renamed experiment's name may have been another's.
            model = self._latest_training(freshness) or (self._last_training() if self.id == self.name else None)
            if model:
                self._go_live(model, _FOR_AN_INBOX, by_hand=False)

    def follow_training(self, freshness: Freshness, *, is_served: bool) -> None:
        """Take in the latest training. Only for an inbox that has no model yet is it deployed unasked."""
        if not ((is_served or self.history.numbers) and (model := self._latest_training(freshness))):
            return
        if is_served and (output := self._output()):
            note_made(self.plan.store, [output.task])  # It challenges at once, before the run has published it.
        if is_served and not self.history.live:
            self._go_live(model, _FOR_AN_INBOX, by_hand=False)
        elif model.identity in self.history.numbers:
            keep(self.plan.store, model)

    def was_trained_by_earlier_release(self, freshness: Freshness) -> bool:
        output = self._output()
        return bool(output and any(of_earlier_versions(self.plan.store, [output.task], freshness)))

    def awaits_deployment(self, freshness: Freshness) -> bool:
        """Tell whether the latest training is not the live model, unless someone has gone back from it."""
        model = self.history.live and (self._latest_training(freshness) or self._last_training())
        return bool(model and self._is_waiting(model))  # An edit deploys nothing.

    def challenger(self) -> ModelFolder | None:
        """Return the training that waits, with the number that it would get. It needs no look at the experiment."""
        with suppress(DamagedModelError):
            if (model := self._last_training()) and self._is_waiting(model):
                return self._as_version(model)
        return None

    def mend(self) -> dict[Version, str]:
        """Restore damaged versions from the store where that is possible, and say what is wrong with the others."""
        for version in self.damage():
            _mend(self.plan.store, version.model)
        return self.damage()

    def damage(self) -> dict[Version, str]:
        """Say what is wrong with each deployed version that does not load."""
        faults = {}
        for version in self.history.versions.values():
            try:
                self.load(version.number)
            except DamagedModelError as error:
                faults[version] = str(error)
        return faults

    def _go_live(self, model: ModelFolder, reason: str | None, *, by_hand: bool) -> None:
        """It becomes the next version, unless it has been one. A run never overrules a person."""
        keep(self.plan.store, model)
        scored = self._scored()

        def event(history: VersionHistory) -> Json | None:
            number, before = history.number_for(model.identity, scored), history.live.number if history.live else None
            if not by_hand and (history.by_hand or number == before):
                return None
            action = "rollback" if before and number < before else "deploy"
            version = {"version": number, "before": before, "model": model.identity, "key": model.key}
            return {"action": action, **version, "by_hand": by_hand, "reason": reason}

        self.deployments.add(self.id, event)

    def _newest(self, freshness: Freshness) -> tuple[ModelFolder, str | None]:
        require_deployable(self.plan.study, self.name)
        with suppress(StudyError):  # A sheet that is being edited must not stop all scoring.
            if model := self._latest_training(freshness):
                return model, None
        run = f"Run `wsi-assets run {self.name}`"
        if model := self._last_training():
            return model, f"{Doubt.STALE_MODEL.message} {run}."
        if not self.history.numbers:
            raise StudyError(f"Experiment '{self.name}' has no model yet. {run} first.")
        back = f"wsi-assets deploy {self.name} --version {max(self.history.numbers.values())}"
        raise StudyError(
            f"Experiment '{self.name}' is not up to date. {run} first, or choose its earlier model: {back}"
        )

    def _as_version(self, model: ModelFolder) -> ModelFolder:
        history = self.history
        number = history.numbers.get(model.identity) or history.number_for(model.identity, self._scored())
        key = history.versions[number].key if number in history.versions else model.key
        return replace(model, experiment=self.name, version=number, key=key)

    def _is_waiting(self, model: ModelFolder) -> bool:
        history = self.history
        is_declined = history.rolled_back and history.numbers.get(model.identity) in history.versions
        return bool(history.live and model.identity != history.live.model and not is_declined)

    def _output(self) -> AnyOutput | None:
        return model_of(self.plan.experiment(self.name))

    def _latest_training(self, freshness: Freshness) -> ModelFolder | None:
        """Return None unless it is of the study as that is now."""
        output = self._output()
        return self._trained(output.artifact.folder) if output and freshness.current(output.task) else None

    def _last_training(self) -> ModelFolder | None:
        """Return the one that was last published, whatever the study asks for now."""
        stage = BestModelStage if self.plan.study.experiments[self.name].select else DeployedModelStage
        last = last_made_of(self.plan.store, stage.name, self.name)
        return self._trained(last.folder) if last and last.metadata() else None

    def _trained(self, folder: Path) -> ModelFolder:
        """Return a training, or the version from which only rounding parts it."""
        model, store, known = ModelFolder.load(folder), self.plan.store, self.history.numbers
        first = model.members[0].checkpoint
        for identity in () if model.identity in known else known:
            with suppress(OSError, DamagedModelError):
                has_its_weights = cached_full_hash([kept_folder(store, identity) / first]) == model.file_hashes[first]
                if has_its_weights and model.is_but_rounded_otherwise(kept := _load_kept(store, identity)):
                    return _described_as(model, kept)
        return model

    def _scored(self) -> dict[str, int]:
        return {score.model: score.model_version for score in self.log if score.experiment_id == self.id}
