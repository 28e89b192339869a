"""Give one of an inbox's scans its score, its heatmap and its comparison with the first scan."""

from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from wsi_assets.digests import digest
from wsi_assets.drafts import scratch_folder
from wsi_assets.encoders.weights import tiling_of
from wsi_assets.engine.records import audit
from wsi_assets.engine.workers import Workers
from wsi_assets.errors import Status, UnreachableError, WsiAssetsError
from wsi_assets.pipeline.plan.cohort_files import as_text
from wsi_assets.pipeline.registry import with_needs
from wsi_assets.pipeline.scan.scan_score import SKETCH, Prediction, ScanScoreStage, was_seen
from wsi_assets.pipeline.scan.scope import ScanScope
from wsi_assets.recipes import BRIEF_HEATMAP
from wsi_assets.scoring import RELEASE
from wsi_assets.scoring.model_folder import FoldModel, ModelFolder
from wsi_assets.serving.inbox import Arrived, Chain, Inbox
from wsi_assets.serving.score_log import FirstScan, Score
from wsi_assets.serving.scorer import NamedFiles, Progress, make_output, predict
from wsi_assets.serving.shift_watch import space_of, with_verdict
from wsi_assets.serving.webhook import Outbox
from wsi_assets.study.schema import StudySettings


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
        Outbox(inbox.plan.store, inbox.id).expect(score.key)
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
        release=RELEASE,
        read_as=scope.read_as,
        finding=scope.model.finding,
        challenger=inbox.challenger.identity if inbox.challenger else None,
    )


def complete_score(scan: Arrived, workers: Workers) -> None:
    """Add what a recorded score lacks, with the model that gave it."""
    if scan.score and (model := scan.inbox.model_of(scan.score)):
        _complete_and_record(scan, scan.score, scan.inbox.scope(scan, model), workers)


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


def warm_up(workers: Workers, model: ModelFolder, study: StudySettings) -> None:
    """Score a synthetic scan and keep nothing. Faults are ignored, since a real scan will meet and report them."""
    with scratch_folder() as folder, suppress(WsiAssetsError):
        file = _synthetic_scan(folder, model.members[0])
        scan = NamedFiles(folder, model, preset="photo", study=study).scope(file)
        if predict(workers, scan).status == Status.OK and (heatmap := scan.heatmap(BRIEF_HEATMAP)):
            make_output(workers, heatmap)


def _synthetic_scan(folder: Path, member: FoldModel) -> Path:
    import h5py

    from wsi_assets.slides.synthetic import draw_slide, write_pyramid

    if not member.encoder_weights:
        with h5py.File(path := folder / "warm_up.h5", "w") as file:
            file["features"] = np.ones((4, member.provenance["width"]), np.float32)
        return path
    tiling = tiling_of(member.provenance)
    side_um = 1.5 * tiling.patch_px * tiling.mpp
    pixels = draw_slide("glands", seed=0, mpp=tiling.mpp, tissue_um=(side_um, side_um), margin_um=side_um / 8)
    write_pyramid(path := folder / "warm_up.tiff", pixels, mpp=tiling.mpp)
    return path
