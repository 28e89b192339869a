"""What the records say of an inbox's shifts: each batch's verdict, and what the user has accepted."""

from dataclasses import replace
from typing import NamedTuple

from wsi_assets.doubts import Doubt
from wsi_assets.engine.records import Record, signed
from wsi_assets.errors import counted
from wsi_assets.scoring.shift import LASTS_BELOW
from wsi_assets.serving.score_log import Score, ScoreLog, Watched

_ACCEPT = "accept"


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


class Acceptance(NamedTuple):
    at: str
    scans: dict[str, str]
    """The baseline: each scan's id, by its fingerprint."""
    batches: list[int]
    """Those whose shift it settles."""


def acceptances(log: ScoreLog, inbox_id: str) -> list[Acceptance]:
    """They are entries of the audit log."""
    entries = (entry for entry in Record(log.store, "audit").entries() if entry["action"] == _ACCEPT)
    return [Acceptance(one["at"], one["scans"], one["batches"]) for one in entries if one["inbox_id"] == inbox_id]


def record_acceptance(
    log: ScoreLog, inbox_id: str, name: str, scans: dict[str, str], batches: list[int], reason: str | None
) -> None:
    event = {"action": _ACCEPT, "subject": name, "detail": f"Its baseline is now {counted(len(scans), 'scan')}."}
    Record(log.store, "audit").append(
        signed(reason) | event | {"inbox_id": inbox_id, "scans": scans, "batches": batches}
    )


def batch_of(log: ScoreLog, inbox_id: str, number: int | None) -> Batch | None:
    batches = log.batches(inbox_id)
    if number is None or number not in batches:
        return None
    scores = list(batches[number].values())
    verdict = scores[-1].watched
    later = next((score.watched for score in reversed(batches.get(number + 1, {}).values())), None)
    assert verdict is not None
    if later and later.shifted and later.is_comparable(verdict) and verdict.p_value is not None:
        # A shift is sure only some scans after it began, and those may be this batch's.
        verdict = replace(verdict, shifted=verdict.p_value < LASTS_BELOW)
    is_accepted = verdict.shifted and any(number in one.batches for one in acceptances(log, inbox_id))
    return Batch(number, scores, verdict, is_accepted)


def batches_of(log: ScoreLog, inbox_id: str) -> list[Batch]:
    return list(filter(None, (batch_of(log, inbox_id, number) for number in list(log.batches(inbox_id)))))


def latest_batch(log: ScoreLog, inbox_id: str) -> Batch | None:
    return batch_of(log, inbox_id, next(reversed(log.batches(inbox_id)), None))


def shift_doubts(log: ScoreLog, score: Score) -> dict[str, str]:
    batch = batch_of(log, score.inbox_id, score.batch)
    return {Doubt.SHIFT: Doubt.SHIFT.message} if batch and batch.is_in_shift else {}


def with_shift(log: ScoreLog, score: Score) -> Score:
    doubts = shift_doubts(log, score)
    return replace(score, prediction=score.prediction.with_doubts(doubts)) if doubts else score
