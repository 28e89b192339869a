"""Test an inbox's latest scans whenever one arrives: against the training data, or the baseline that was accepted."""

from base64 import b64decode, b64encode
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import islice, takewhile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from wsi_assets.digests import digest
from wsi_assets.engine.records import Record, signed
from wsi_assets.errors import StudyError, counted
from wsi_assets.evaluation.weighted import Floats
from wsi_assets.scoring.model_folder import TRUST_FILES, ModelFolder
from wsi_assets.scoring.shift import FEWEST_OF_A_KIND, FEWEST_TO_TEST, SKETCH_TYPE, WINDOW, Reference, Verdict
from wsi_assets.serving.inbox import Inbox
from wsi_assets.serving.inbox_labels import InboxLabels
from wsi_assets.serving.score_log import ACCEPT, Acceptance, Score, Watched

_MOST_IN_A_BASELINE = 500
_labels_of = lru_cache(maxsize=2)(InboxLabels)
"""A run reads an inbox's sheet once, and not for each scan."""


def with_verdict(inbox: Inbox, model: ModelFolder, score: Score, sketch: bytes) -> Score:
    """Give a new score its batch, and the verdict on the scans that end with it."""
    own = Watched(space=space_of(model), sketch=b64encode(sketch).decode())
    accepted = next(reversed(inbox.log.acceptances(inbox.id)), None)
    if accepted and score.fingerprint in accepted.scans:
        return replace(score, watched=own)
    for earlier in inbox.log.of_scan(inbox.id, score.scan_id):
        if earlier.model == score.model and earlier.watched and earlier.watched.sketch == own.sketch:
            return replace(score, watched=own, batch=earlier.batch)  # To score it again is no new evidence.

    baseline = _baseline_in(inbox, own.space, accepted) if accepted else []
    own = replace(own, is_arrival=True, baseline=accepted.at if accepted and baseline else None)
    score, latest = replace(score, watched=own), next(inbox.log.latest_batches(inbox.id), None)
    goes_on = bool(latest and latest.verdict.is_comparable(own))
    window = list(islice(_one_of_each_case(inbox, _arrivals(inbox, score)), WINDOW))
    reference, sketches = _to_test(model, window, baseline)
    was_shifted = bool(latest and goes_on and latest.verdict.shifted)
    knows_cases = all(_labels_of(inbox).of(one.scan_id).case_id for one in window)
    verdict = reference.judge(sketches, was_shifted=was_shifted, knows_cases=knows_cases) if reference else Verdict()
    has_room = latest and goes_on and latest.scores[-1].model == score.model and len(latest.scores) < WINDOW
    number = (latest.number if latest else 0) + (not has_room)
    return replace(score, watched=replace(own, **verdict._asdict()), batch=number)


def space_of(model: ModelFolder) -> str:
    """Sketches by two models can be compared if this is the same, so a shift and a baseline outlast a deployment."""
    return digest(model.members[0].provenance, model.encoder_name)


def accept_baseline(inbox: Inbox, reason: str | None) -> int:
    """Take the scans since a shift last began or ended as the baseline, or else the last twenty. Return how many."""
    batches, scans = list(inbox.log.latest_batches(inbox.id)), []
    if batches:
        now, earlier = batches[0].verdict, inbox.log.acceptances(inbox.id)
        scans = list(_one_of_each_case(inbox, _arrivals(inbox, batches[0].scores[-1])))
        alike = takewhile(lambda score: score.watched and score.watched.shifted == now.shifted, scans)
        scans = scans[: max(WINDOW, len(list(alike)))]
        if now.baseline and not now.shifted:  # Nothing has changed, so the baseline grows.
            scans = list(_one_of_each_case(inbox, [*scans, *_baseline_in(inbox, now.space, earlier[-1])]))
    if len(scans) < WINDOW:
        raise StudyError(
            f"A baseline needs usable scans of {WINDOW} cases, and '{inbox.name}' has {len(scans)} that can be one. "
            "Accept it when more have been scored. Scores by an earlier release count after: wsi-assets run --redo "
            f"scan_score {inbox.name}"
        )
    scan_ids = {score.fingerprint: score.scan_id for score in scans[:_MOST_IN_A_BASELINE]}
    settled = [batch.number for batch in takewhile(lambda batch: batch.verdict.shifted, batches)]
    event = {
        "action": ACCEPT,
        "subject": inbox.name,
        "detail": f"Its baseline is now {counted(len(scan_ids), 'scan')}.",
    }
    baseline = {"inbox_id": inbox.id, "scans": scan_ids, "batches": settled}
    Record(inbox.plan.store, "audit").append(signed(reason) | event | baseline)
    return len(scan_ids)


def shift_note(inbox: Inbox) -> str | None:
    """Say that the inbox is in a shift now, or that one would go unnoticed."""
    batch, accepted = next(inbox.log.latest_batches(inbox.id), None), inbox.log.acceptances(inbox.id)
    if batch is None or (accepted and accepted[-1].at > batch.scores[-1].scored_at):
        return None
    remedy = f"wsi-assets accept {inbox.name}"
    if batch.is_in_shift:
        other = "its baseline" if batch.verdict.baseline else "the training slides"
        return (
            f"its scans have shifted from {other} (p = {batch.verdict.p_value:.1g}), and their scores are marked. "
            f"Check the scanner and the stain. If this is how its scans are to be: {remedy}"
        )
    model = inbox.model if inbox.can_score and not batch.verdict.baseline else None
    if model and model.sees_image and not _reference_of(model) and len(inbox.log.of(inbox.id)) >= WINDOW:
        return f"its model knows too little of its training slides to notice a change. To test against these: {remedy}"
    return None


def _arrivals(inbox: Inbox, newest: Score) -> Iterator[Score]:
    """Yield it, and then the scans before it, back to the last change of features or of baseline."""
    assert newest.watched is not None
    yield newest
    for batch in reversed(inbox.log.batches(inbox.id).values()):
        for score in reversed(batch.values()):
            if not (score.watched and score.watched.is_comparable(newest.watched)):
                return
            yield score


def _one_of_each_case(inbox: Inbox, scores: Iterable[Score]) -> Iterator[Score]:
    """A patient's slides are alike, and would pass for a shift. So would copies of one file."""
    labels, cases, files = _labels_of(inbox), set(), set()
    for score in scores:
        case = labels.of_score(score).case_id or score.scan_id
        if case not in cases and score.fingerprint not in files:
            yield score
        cases.add(case)
        files.add(score.fingerprint)


def _baseline_in(inbox: Inbox, space: str, accepted: Acceptance) -> list[Score]:
    """Return none where too few of its scans were scored with these features."""
    scores = {
        fingerprint: score
        for fingerprint, scan_id in accepted.scans.items()
        for score in inbox.log.of_scan(inbox.id, scan_id)
        if score.fingerprint == fingerprint and score.watched and score.watched.space == space
    }
    return list(scores.values()) if len(scores) >= FEWEST_TO_TEST else []


def _to_test(model: ModelFolder, window: Sequence[Score], baseline: Sequence[Score]) -> tuple[Reference | None, Floats]:
    reference, sketches = _reference_of(model), _decoded(_sketches(window))
    if baseline:
        sketches = reference.without_kinds(sketches) if reference else sketches
        kinds = tuple(score.prediction.predicted or score.prediction.risk_group for score in baseline)
        reference = _fitted(_sketches(baseline), kinds, reference)
    return reference, sketches


@lru_cache(maxsize=8)
def _fitted(texts: tuple[str, ...], kinds: tuple[str | None, ...], training: Reference | None) -> Reference | None:
    """A kind that is too rare to be a group joins the commonest."""
    counts, sketches = Counter(kinds), _decoded(texts)
    merged = [kind if counts[kind] >= FEWEST_OF_A_KIND else counts.most_common(1)[0][0] for kind in kinds]
    return Reference.fit(training.without_kinds(sketches) if training else sketches, merged)


def _reference_of(model: ModelFolder) -> Reference | None:
    return _stored_reference(model.folder, model.identity)


@lru_cache(maxsize=8)
def _stored_reference(folder: Path, _identity: str) -> Reference | None:
    return Reference.among(load_file(folder / TRUST_FILES[1]))


def _sketches(scores: Iterable[Score]) -> tuple[str, ...]:
    return tuple(score.watched.sketch for score in scores if score.watched)


def _decoded(texts: Iterable[str]) -> Floats:
    return np.array([np.frombuffer(b64decode(text), SKETCH_TYPE) for text in texts], float)
