"""The record of each experiment's model versions, and of which one is live."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from wsi_assets.scoring.model_folder import ModelFolder
from wsi_assets.store.records import Record, signed
from wsi_assets.store.small_files import Json


@dataclass(frozen=True)
class Version:
    number: int
    model: str
    """The model's identity."""
    key: str
    deployed_at: str


@dataclass
class VersionHistory:
    versions: list[Version] = field(default_factory=list)
    live: Version | None = None
    by_hand: bool = False
    """Whether anyone has deployed or rolled back, beyond the first deployment that a run makes."""
    used: bool = False
    """Whether a version has scored a file outside any inbox."""

    def version_of(self, model: str) -> Version | None:
        return next((version for version in self.versions if version.model == model), None)


class Deployments:
    """The record of deployments. Its methods take an experiment's id, and not its name."""

    def __init__(self, store: Path) -> None:
        self._record = Record(store, "deployments")
        self._histories: dict[str, VersionHistory] | None = None

    @property
    def histories(self) -> dict[str, VersionHistory]:
        if self._histories is None:
            self._histories = _replay(self._record.entries())
        return self._histories

    def of(self, experiment: str) -> VersionHistory:
        return self.histories.get(experiment) or VersionHistory()

    def deploy(
        self,
        experiment: str,
        model: ModelFolder,
        scored: Mapping[str, int],
        *,
        by_hand: bool,
        reason: str | None = None,
    ) -> None:
        """Make `model` live. It becomes the next version, unless it has been one. A run deploys only the first.

        `scored` has the versions that scores name, by model. No other gets their numbers, even after a salvage.
        """

        def event(entries: Sequence[Json]) -> Iterator[Json]:
            history = _replay(entries)[experiment]
            if by_hand or not history.versions:
                numbers = {**scored, **{version.model: version.number for version in history.versions}}
                number = numbers.get(model.identity, max(numbers.values(), default=0) + 1)
                before = history.live.number if history.live else None
                action = "rollback" if before and number < before else "deploy"
                yield deployment(
                    action, experiment, model.identity, model.key, number, before, by_hand=by_hand
                ) | signed(reason)

        self._record.extend(event)
        self._histories = None

    def note_use(self, experiment: str) -> None:
        if not self.of(experiment).used:
            self._append("use", experiment)

    def retire(self, experiment: str) -> None:
        """Forget its versions, before their files are removed."""
        self._append("retire", experiment)

    def events(self) -> list[Json]:
        return [entry for entry in self._record.entries() if entry["action"] in {"deploy", "rollback"}]

    def _append(self, action: str, experiment: str) -> None:
        self._record.append({"action": action, "experiment": experiment, **signed()})
        self._histories = None


def deployment(
    action: str, experiment: str, model: str, key: str, number: int, before: int | None, *, by_hand: bool
) -> Json:
    version = {"version": number, "before": before, "model": model, "key": key}
    return {"action": action, "experiment": experiment, **version, "by_hand": by_hand}


def _replay(entries: Sequence[Json]) -> dict[str, VersionHistory]:
    histories: dict[str, VersionHistory] = defaultdict(VersionHistory)
    for entry in entries:
        history = histories[entry["experiment"]]
        if entry["action"] == "retire":
            del histories[entry["experiment"]]
        elif entry["action"] == "use":
            history.used = True
        else:
            history.live = next((one for one in history.versions if one.number == entry["version"]), None)
            if history.live is None:
                history.live = Version(entry["version"], entry["model"], entry["key"], entry["at"])
                history.versions.append(history.live)
            history.by_hand |= entry["by_hand"]
    return histories
