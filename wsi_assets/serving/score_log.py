"""The record of every inbox's scores and shifts. A score outlives its file, its model and its inbox."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple

from wsi_assets.doubts import Doubt
from wsi_assets.drafts import Json
from wsi_assets.engine.artifacts import Artifact
from wsi_assets.engine.database import Row
from wsi_assets.engine.records import Record
from wsi_assets.grouping import grouped
from wsi_assets.heatmaps import FOR_QUPATH
from wsi_assets.pipeline.experiment.heatmap import HeatmapStage
from wsi_assets.pipeline.registry import stages
from wsi_assets.pipeline.scan.scan_score import Prediction
from wsi_assets.scoring.shift import LASTS_BELOW

ACCEPT = "accept"
CHAIN_MARK = "+"
"""A chain's id and name are its inbox's, this, and its experiment's. No name of the study's holds it."""


@dataclass(frozen=True, kw_only=True)
class FirstScan:
    """How the same model scores the slide that a rescan repeats. An unusable one has only its fingerprint."""

    fingerprint: str | None
    predicted: str | None = None
    confidence: float | None = None
    probability_change: float | None = None
    value: float | None = None


@dataclass(frozen=True, kw_only=True)
class Watched:
    """A scan's part in the test of a shift. An arrival has the verdict on the scans that end with it."""

    space: str
    """A hash of how its features were made."""
    sketch: str
    """Its mean feature, narrowed and in base 64. This is personal data, and no table, message or export holds it."""
    is_arrival: bool = False
    """False for a scan that was scored again."""
    baseline: str | None = None
    """When what it was tested against was accepted. None stands for the training data."""
    p_value: float | None = None
    shifted: bool = False

    def is_comparable(self, other: "Watched") -> bool:
        return (self.space, self.baseline) == (other.space, other.baseline)


@dataclass(frozen=True, kw_only=True)
class Score:
    key: str
    inbox_id: str
    """Or that of one of its chains."""
    scan_id: str
    path: str
    fingerprint: str
    settings: str
    """A hash of the inbox's settings that shape a score."""
    experiment: str
    """Its name at the time."""
    experiment_id: str | None
    """None for the model in an inbox's `model_folder`."""
    model: str
    """The model's identity."""
    model_key: str
    model_version: int
    stage_versions: dict[str, int]
    seen_in_training: bool | None
    scored_at: str
    prediction: Prediction
    release: str | None = None
    read_as: Json | None = None
    """All that its inbox added to the file and the model, so that it can be repeated when that inbox has changed."""
    heatmap_key: str | None = None
    first_scan: FirstScan | None = None
    finding: str | None = None
    """The class that its model detects, if that is its task."""
    watched: Watched | None = None
    batch: int | None = None
    challenger: str | None = None
    """The identity of the training that waited at the time, and so owes this scan a shadow score."""
    is_shadow: bool = False
    """It is by a challenger. `ScoreLog` gives such a score only to whoever asks for `shadows`."""

    @property
    def is_of_this_release(self) -> bool:
        """Whether every stage behind it would still do the same."""
        return all(name in stages() and stages()[name].version == own for name, own in self.stage_versions.items())

    def heatmap(self, store: Path) -> Artifact | None:
        return Artifact(store, HeatmapStage.name, self.heatmap_key) if self.heatmap_key else None


class Acceptance(NamedTuple):
    """An entry of the audit log, by which someone took an inbox's scans as its baseline."""

    at: str
    scans: dict[str, str]
    """Each scan's id, by its fingerprint."""
    batches: list[int]
    """Those whose shift it settles."""


class Batch(NamedTuple):
    """Scans that came one after another, and were tested against the same thing. Its latest test speaks for all."""

    number: int
    scores: list[Score]
    verdict: Watched
    is_accepted: bool

    @property
    def is_in_shift(self) -> bool:
        return self.verdict.shifted and not self.is_accepted

    @property
    def against(self) -> str:
        return "baseline" if self.verdict.baseline else "training"


class ScoreLog:
    """The record of scores. Each method first reads any new entries, and gives the oldest score first."""

    def __init__(self, store: Path) -> None:
        self.store = store
        self._record, self._audit = Record(store, "scores"), Record(store, "audit")
        self._entries: Sequence[Json] = []
        self._events: Sequence[Json] = []
        self._acceptances: Mapping[str, list[Acceptance]] = {}
        self._by_inbox: dict[str, dict[str, Score]] = defaultdict(dict)
        self._by_scan: dict[tuple[str, str], dict[str, Score]] = defaultdict(dict)
        self._batches: dict[str, dict[int, dict[str, Score]]] = defaultdict(dict)
        self._shadows: dict[str, dict[str, Score]] = defaultdict(dict)

    def __iter__(self) -> Iterator[Score]:
        return (score for scores in self.by_inbox().values() for score in scores.values())

    def by_inbox(self) -> dict[str, dict[str, Score]]:
        """Return the scores by key, under the id of each inbox and chain."""
        if (entries := self._record.entries()) is not self._entries:
            known = len(self._entries)
            if entries[:known] != self._entries:  # It was salvaged, or a patient was forgotten.
                known = 0
                for index in (self._by_inbox, self._by_scan, self._batches, self._shadows):
                    index.clear()
            for entry in entries[known:]:
                self._index(_parsed(entry))
            self._entries = entries
        return self._by_inbox

    def of(self, inbox_id: str) -> dict[str, Score]:
        return self.by_inbox().get(inbox_id, {})

    def of_scan(self, inbox_id: str, scan_id: str) -> list[Score]:
        return list(self._by_scan.get((inbox_id, scan_id), {}).values()) if self.of(inbox_id) else []

    def shadows(self, inbox_id: str) -> dict[str, Score]:
        """Return each scan's latest score by a challenger, by scan id."""
        return self._shadows.get(inbox_id, {}) if self.of(inbox_id) else {}

    def versions(self, inbox_id: str) -> dict[str, int]:
        """Return the number of each model that has scored there, by its identity."""
        return {score.model: score.model_version for score in self.of(inbox_id).values()}

    def changes(self, inbox_id: str) -> list[str]:
        """Return the scan's id for each entry of an inbox and its chains."""
        return [entry["scan_id"] for entry in self._record.entries() if unchained(entry["inbox_id"]) == inbox_id]

    def add(self, score: Score) -> None:
        """Record a score. One that later gains its heatmap or its first scan is added again, under the same key."""
        self._record.append(asdict(score))

    def batches(self, inbox_id: str) -> dict[int, dict[str, Score]]:
        """Return the arrivals of each batch, by key."""
        return self._batches.get(inbox_id, {}) if self.of(inbox_id) else {}

    def batch(self, inbox_id: str, number: int) -> Batch:
        batches = self.batches(inbox_id)
        scores = list(batches[number].values())
        verdict = scores[-1].watched
        later = next((score.watched for score in reversed(batches.get(number + 1, {}).values())), None)
        assert verdict is not None
        if later and later.shifted and later.is_comparable(verdict) and verdict.p_value is not None:
            # A shift is sure only some scans after it began, and those may be this batch's.
            verdict = replace(verdict, shifted=verdict.p_value < LASTS_BELOW)
        is_accepted = verdict.shifted and any(number in one.batches for one in self.acceptances(inbox_id))
        return Batch(number, scores, verdict, is_accepted)

    def latest_batches(self, inbox_id: str) -> Iterator[Batch]:
        return (self.batch(inbox_id, number) for number in reversed(list(self.batches(inbox_id))))

    def shift_doubts(self, score: Score) -> dict[str, str]:
        number = score.batch or 0
        is_in_shift = number in self.batches(score.inbox_id) and self.batch(score.inbox_id, number).is_in_shift
        return {Doubt.SHIFT: Doubt.SHIFT.message} if is_in_shift else {}

    def acceptances(self, inbox_id: str) -> list[Acceptance]:
        if (events := self._audit.entries()) is not self._events:
            accepted = (one for one in events if one["action"] == ACCEPT)
            own = ((one["inbox_id"], Acceptance(one["at"], one["scans"], one["batches"])) for one in accepted)
            self._events, self._acceptances = events, grouped(own)
        return self._acceptances.get(inbox_id, [])

    def _index(self, score: Score) -> None:
        if score.is_shadow:
            self._shadows[score.inbox_id][score.scan_id] = score
            return
        self._by_inbox[score.inbox_id][score.key] = self._by_scan[score.inbox_id, score.scan_id][score.key] = score
        if score.batch and score.watched and score.watched.is_arrival:
            self._batches[score.inbox_id].setdefault(score.batch, {})[score.key] = score


def _parsed(entry: Json) -> Score:
    first, watched = entry["first_scan"], entry.get("watched")
    return replace(
        Score(**entry),
        prediction=Prediction(**entry["prediction"]),
        first_scan=first and FirstScan(**first),
        watched=Watched(**watched) if watched else None,
    )


def unchained(id_or_name: str) -> str:
    """Return an inbox's id or name, given that or the id or name of one of its chains."""
    return id_or_name.partition(CHAIN_MARK)[0]


def score_columns(score: Score, store: Path, *, inbox: str) -> Row:
    heatmap, first = score.heatmap(store), score.first_scan or FirstScan(fingerprint=None)
    copied = ("key", "scan_id", "path", "fingerprint", "settings", "experiment", "model_version", "model_key")
    return {
        "inbox": inbox,
        **{
            name: getattr(score, name)
            for name in (*copied, "release", "seen_in_training", "scored_at", "finding", "batch")
        },
        "shifted": Doubt.SHIFT in (score.prediction.doubts or ()) if score.watched else None,
        "chained": CHAIN_MARK in score.inbox_id,
        **asdict(score.prediction),
        **{
            column: heatmap.path_in_study(name) if heatmap and (heatmap.folder / name).exists() else None
            for column, name in (("heatmap", HeatmapStage.main_file), ("geojson", FOR_QUPATH))
        },
        "first_predicted": first.predicted,
        "first_confidence": first.confidence,
        "probability_change": first.probability_change,
        "first_value": first.value,
    }
