"""The record of each experiment's model versions, and of which one is live."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from wsi_assets.drafts import Json
from wsi_assets.engine.records import Record, signed
from wsi_assets.scoring.model_folder import ModelFolder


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
    """Whether anyone has deployed or rolled back, beyond what a run does unasked."""
    used: bool = False
    """Whether one of its models has been used outside any inbox."""
    rolled_back: bool = False
    """Whether the live version is one that someone went back to."""
    numbers: dict[str, int] = field(default_factory=dict)
    """By identity. A training that is used before it is deployed has its number too, which no other then gets."""

    def number_for(self, model: str, scored: Mapping[str, int]) -> int:
        """`scored` has the versions that scores name, by model. No other gets their numbers, even after a salvage."""
        numbers = {**scored, **self.numbers}
        return numbers.get(model, max(numbers.values(), default=0) + 1)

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
        """Make `model` live. It becomes the next version, unless it has been one. A run never overrules a person."""

        def event(entries: Sequence[Json]) -> Iterator[Json]:
            history = _replay(entries)[experiment]
            number, before = history.number_for(model.identity, scored), history.live.number if history.live else None
            if by_hand or not (history.by_hand or number == before):
                action = "rollback" if before and number < before and history.version_of(model.identity) else "deploy"
                yield deployment(
                    action, experiment, model.identity, model.key, number, before, by_hand=by_hand
                ) | signed(reason)

        self._extend(event)

    def note_use(self, experiment: str, model: str, scored: Mapping[str, int]) -> int:
        """Return the model's number, which it keeps from now on."""

        def event(entries: Sequence[Json]) -> Iterator[Json]:
            number = _replay(entries)[experiment].number_for(model, scored)
            yield {"action": "use", "experiment": experiment, "model": model, "version": number, **signed()}

        if not (self.of(experiment).used and model in self.of(experiment).numbers):
            self._extend(event)
        return self.of(experiment).numbers[model]

    def retire(self, experiment: str) -> None:
        """Forget its versions, before their files are removed."""
        self._extend(lambda _: [{"action": "retire", "experiment": experiment, **signed()}])

    def events(self) -> list[Json]:
        return [entry for entry in self._record.entries() if entry["action"] in {"deploy", "rollback"}]

    def _extend(self, new_entries: Callable[[Sequence[Json]], Iterable[Json]]) -> None:
        self._record.extend(new_entries)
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
        if "model" in entry:
            history.numbers[entry["model"]] = entry["version"]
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
            history.rolled_back = entry["action"] == "rollback" and entry["by_hand"]
    return histories
