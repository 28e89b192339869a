"""Give one of an inbox's scans its score, its heatmap and its comparison with the first scan, and tell the webhook."""

from collections import ChainMap
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock
from pydantic_core import to_json

from wsi_assets.digests import digest
from wsi_assets.drafts import replace_bytes
from wsi_assets.engine.records import audit
from wsi_assets.engine.workers import Workers
from wsi_assets.errors import Status, UnreachableError, counted, some_of
from wsi_assets.pipeline.plan.cohort_files import as_text
from wsi_assets.pipeline.registry import with_needs
from wsi_assets.pipeline.scan.scan_score import SKETCH, Prediction, ScanScoreStage, was_seen
from wsi_assets.pipeline.scan.scope import ScanScope
from wsi_assets.recipes import BRIEF_HEATMAP
from wsi_assets.scoring import NOTICE
from wsi_assets.scoring.model_folder import ModelFolder
from wsi_assets.serving.batches import with_shift
from wsi_assets.serving.inbox import Arrived, Chain, Inbox
from wsi_assets.serving.score_log import FirstScan, Score, score_columns, unchained
from wsi_assets.serving.scorer import Progress, make_output, predict
from wsi_assets.serving.shift_watch import space_of, with_verdict

_TIMEOUT_S = 5
_MOST_REFUSALS = 10
"""After so many in a row, the webhook is taken to refuse everything for now."""


class Outbox:
    """A file for each score that the webhook has yet to accept, whatever it has answered."""

    def __init__(self, store: Path, inbox_id: str) -> None:
        self.folder = store / "outbox" / inbox_id

    def expect(self, key: str) -> None:
        """Call before the score is recorded, so that a kill just afterwards loses no message."""
        replace_bytes(self.folder / key, b"")

    def waiting(self, recorded: Container[str]) -> dict[str, str]:
        """Return what the webhook last did with each, by key. That never holds the URL, which may be a secret.

        New messages come first, and then the others as they were last tried, so that none blocks the rest.
        """
        found = []
        for path in (path for path in self.folder.glob("*") if path.name in recorded):
            with suppress(FileNotFoundError):  # It has just been delivered.
                fault = path.read_text("utf-8", "replace")
                found.append((bool(fault), path.stat().st_mtime_ns, path.name, fault))
        return {key: fault for *_, key, fault in sorted(found)}

    def deliver(self, url: str, recorded: Container[str], message_of: Callable[[str], Mapping[str, object]]) -> bool:
        """Offer what waits, and return whether the webhook seems to be listening."""
        import requests  # Slow to import, and most studies have no webhook.

        refusals = 0
        with FileLock(self.folder.with_name(f"{self.folder.name}.lock")):
            for key in self.waiting(recorded):
                try:
                    code = _post(url, message_of(key))
                except requests.RequestException as error:
                    replace_bytes(self.folder / key, f"failed ({type(error).__name__})".encode())
                    return False
                if code < 300:
                    (self.folder / key).unlink()
                    refusals = 0
                    continue
                replace_bytes(self.folder / key, f"answered {code}".encode())
                refusals += 1
                if refusals == _MOST_REFUSALS:
                    return False
        return True


def _post(url: str, message: Mapping[str, object]) -> int:
    import requests

    body = to_json({**message, "notice": NOTICE}, inf_nan_mode="null")
    headers = {"Content-Type": "application/json"}
    return requests.post(url, body, headers=headers, timeout=_TIMEOUT_S, allow_redirects=False).status_code


def score_scan(scan: Arrived, workers: Workers, on_progress: Progress) -> Score:
    """Score a scan and record that, even if its heatmap or the comparison with its first scan then fails."""
    inbox = scan.inbox
    assert inbox.model is not None
    scope, redo = inbox.scope(scan, inbox.model), scan.scan_id in inbox.redo
    score = _new_score(scan, scope, predict(workers, scope, on_progress, redo=redo))
    sketch = scope.output(ScanScoreStage.of).file(SKETCH)  # What an earlier release stored has none.
    if score.prediction.status == Status.OK and not isinstance(inbox, Chain) and sketch.exists():
        score = with_verdict(inbox, scope.model, score, sketch.read_bytes())
    inbox.redo.discard(scan.scan_id)
    if redo and (chain := inbox.chain_after(score)):
        chain.redo.add(scan.scan_id)
    if not inbox.versions and score.model not in inbox.log.versions(inbox.id):
        detail = f"The model in {as_text(scope.model.folder)} is version {score.model_version} of this inbox."
        audit(inbox.plan.store, "deploy", inbox.name, detail, "It was found in the inbox's model_folder.")
    if inbox.settings.webhook:
        Outbox(inbox.plan.store, unchained(inbox.id)).expect(score.key)
    return _complete_and_record(scan, score, scope, workers)


def score_in_shadow(scan: Arrived, workers: Workers) -> None:
    """Let any challenger score it too. It finds the scan's features stored, if it takes the same."""
    inbox = scan.inbox
    if inbox.model and inbox.challenger:
        scope = inbox.scope(scan, inbox.challenger)
        if scope.sampled_for:
            has_same_features = space_of(inbox.model) == space_of(inbox.challenger)
            scope = replace(scope, sampled_for=inbox.model if has_same_features else None)
        inbox.log.add(replace(_new_score(scan, scope, predict(workers, scope)), is_shadow=True))


def _new_score(scan: Arrived, scope: ScanScope, prediction: Prediction) -> Score:
    inbox, task, now = scan.inbox, scope.output(ScanScoreStage.of).task, datetime.now(UTC).isoformat()
    return Score(
        key=digest(inbox.id, scan.scan_id, task.artifact.key, now),
        inbox_id=inbox.id,
        scan_id=scan.scan_id,
        path=as_text(scan.file.address),
        fingerprint=scan.file.fingerprint,
        settings=inbox.settings_hash(scan.scan_id),
        experiment=scope.model.experiment,
        experiment_id=inbox.versions.id if inbox.versions else None,
        model=scope.model.identity,
        model_key=scope.model.key,
        model_version=scope.model.version,
        stage_versions={one.stage.name: one.stage.version for one in with_needs([task])},
        seen_in_training=was_seen(scope),
        scored_at=now,
        prediction=prediction,
        finding=finding_of(scope.model),
        challenger=inbox.challenger.identity if inbox.challenger else None,
    )


def finding_of(model: ModelFolder) -> str | None:
    return model.classes[-1] if model.task == "detection" else None


def complete_score(scan: Arrived, workers: Workers) -> None:
    """Add what a recorded score lacks, with the model that gave it."""
    if scan.score and (model := scan.inbox.model_of(scan.score)):
        _complete_and_record(scan, scan.score, scan.inbox.scope(scan, model), workers)


def tell_webhook(inbox: Inbox) -> bool:
    """Post the scores that the webhook has not accepted yet, and return whether it seems to be listening."""
    if not inbox.settings.webhook:
        return True
    store, scores = inbox.plan.store, _all_scores(inbox)

    def message_of(key: str) -> Mapping[str, object]:
        return score_columns(with_shift(inbox.log, scores[key]), store, inbox=inbox.name)

    return Outbox(store, inbox.id).deliver(str(inbox.settings.webhook), scores, message_of)


def undelivered(inbox: Inbox) -> str | None:
    """Say which scores the webhook has not accepted, and why. Its address may hold a secret beyond its host."""
    webhook, scores, outbox = inbox.settings.webhook, _all_scores(inbox), Outbox(inbox.plan.store, inbox.id)
    if not (waiting := outbox.waiting(scores)):
        return None
    kept = f"{counted(len(waiting), 'score is', 'scores are')} kept"
    scan_ids, fault = some_of(scores[key].scan_id for key in waiting), next(reversed(waiting.values()))
    if not webhook:
        return f"its webhook was removed, and {kept} for the next: {scan_ids}. To send none, delete {outbox.folder}."
    again = f"{kept}, to be sent again by `run` or the sensor: {scan_ids}."
    return f"its webhook at {webhook.host} {fault}. {again}" if fault else None


def _all_scores(inbox: Inbox) -> Mapping[str, Score]:
    """Return its scores by key, with those of every chain that it has had."""
    return ChainMap(*(scores for id_, scores in inbox.log.by_inbox().items() if unchained(id_) == inbox.id))


def _complete_and_record(scan: Arrived, score: Score, scope: ScanScope, workers: Workers) -> Score:
    inbox = scan.inbox
    try:
        if score.prediction.status == Status.OK:
            scored = replace(scope, score=score.prediction.stated())
            if inbox.lacks_heatmap(scan, score) and (heatmap := scored.heatmap(BRIEF_HEATMAP)):
                make_output(workers, heatmap)
                score = replace(score, heatmap_key=heatmap.artifact.key)
            if inbox.lacks_first_scan(score):
                score = replace(score, first_scan=_first_scan(inbox, score, scope, workers))
    finally:
        if score != scan.score:
            inbox.log.add(score)
    return score


def _first_scan(inbox: Inbox, score: Score, scope: ScanScope, workers: Workers) -> FirstScan | None:
    """Score the first scan with the same model. Return None if its file is unreachable and was never encoded for it."""
    first = inbox.first_scan(score.scan_id)
    assert first is not None
    try:
        before = predict(workers, replace(scope, file=first.file, slide=first.slide, sampled_for=None))
    except UnreachableError:
        return None
    if not (before.predicted and before.confidence and score.prediction.probabilities):
        return FirstScan(fingerprint=first.file.fingerprint, value=before.number)
    return FirstScan(
        fingerprint=first.file.fingerprint,
        predicted=before.predicted,
        confidence=before.confidence,
        probability_change=score.prediction.probabilities[before.predicted] - before.confidence,
    )
