"""Compare each inbox's deployed model with the training that runs in its shadow, on the scans that both scored."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from wsi_assets.cohorts.delimited import column_key
from wsi_assets.cohorts.sheet import Sheet, SheetRow
from wsi_assets.cohorts.targets import Label
from wsi_assets.engine.database import Row
from wsi_assets.errors import Status, StudyError
from wsi_assets.evaluation import weighted
from wsi_assets.evaluation.judging import Estimate, Labelled, Sample, difference
from wsi_assets.objectives import OBJECTIVES
from wsi_assets.objectives.objective import Objective, Question
from wsi_assets.scoring.model_folder import ModelFolder
from wsi_assets.serving.inbox import Inbox
from wsi_assets.serving.inbox_labels import InboxLabels
from wsi_assets.serving.live_study import LiveStudy
from wsi_assets.serving.score_log import Score, unchained
from wsi_assets.serving.scorer import row_of

Pair = tuple[Score, Score]
"""One file's score by the deployed model, and by the challenger."""


def challenger_rows(study: LiveStudy, experiment: str | None = None) -> Iterator[Row]:
    """Yield the rows of `challengers`: all, or those of one experiment."""
    for inbox in study.inboxes_with_chains:
        is_asked_for = inbox.versions and experiment in {None, inbox.versions.name}
        if is_asked_for and inbox.can_score and inbox.versions and inbox.model and inbox.challenger:
            yield {
                "inbox": unchained(inbox.name),
                "experiment": inbox.versions.name,
                "model_version": inbox.model.version,
                "challenger_version": inbox.challenger.version,
                **_compared(inbox, inbox.model, inbox.challenger),
            }


def _compared(inbox: Inbox, live: ModelFolder, challenger: ModelFolder) -> Row:
    scored = _pairs(inbox, live, challenger)
    pairs = [pair for pair in scored if pair[1].prediction.status == Status.OK]
    row: Row = {"scans": len(pairs), "unusable": len(scored) - len(pairs), "labelled": 0}
    if not pairs:
        return row | {"note": "No scan has been scored by both yet."}
    objective, theirs = (OBJECTIVES[model.task](tuple(model.classes)) for model in (live, challenger))
    if (objective.quantity, set(objective.classes)) != (theirs.quantity, set(theirs.classes)):
        return row | {"note": "They predict different things."}
    row |= {"agreement": _agreement(pairs, objective), "metric": objective.metric}
    known = InboxLabels(inbox)
    try:
        labels = _labels(inbox, known, live, [own.scan_id for own, _ in pairs])
    except StudyError as fault:
        return row | {"note": str(fault)}
    patients = {scan_id: known.of(scan_id).case_id for scan_id in labels}
    labelled = [pair for pair in pairs if pair[0].scan_id in labels]
    # A challenger has often been trained on the very scans whose labels have come.
    fair = [
        pair
        for pair in labelled
        if not any(
            score.seen_in_training or model.training_data.includes(patients[score.scan_id])
            for score, model in zip(pair, (live, challenger), strict=True)
        )
    ]
    value, low, high, note = _gain(fair, objective, labels, patients)
    counts = {"labelled": len(fair), "seen_in_training": len(labelled) - len(fair)}
    return row | counts | {"difference": value, "low": low, "high": high, "note": note}


def _pairs(inbox: Inbox, live: ModelFolder, challenger: ModelFolder) -> list[Pair]:
    """Copies of one file count once."""
    pairs = {}
    for scan_id, shadow in inbox.log.shadows(inbox.id).items():
        own = inbox.present_score(scan_id)
        if own and own.prediction.status == Status.OK:
            is_of_same_input = (own.fingerprint, own.settings) == (shadow.fingerprint, shadow.settings)
            if is_of_same_input and (own.model, shadow.model) == (live.identity, challenger.identity):
                pairs[own.fingerprint] = own, shadow
    return list(pairs.values())


def _agreement(pairs: Sequence[Pair], objective: Objective) -> float | None:
    """Return the share with the same class or risk group. Of numbers, return the correlation."""
    if objective.quantity != "value":
        calls = [{score.prediction.predicted or score.prediction.risk_group for score in pair} for pair in pairs]
        return sum(len(own) == 1 for own in calls) / len(calls)
    numbers = np.array([[score.prediction.number for score in pair] for pair in pairs])
    (correlation,) = weighted.pearson_r(numbers[:, 0], numbers[:, 1:], np.ones((1, len(pairs))))
    return float(correlation) if np.isfinite(correlation) else None


def _labels(inbox: Inbox, known: InboxLabels, model: ModelFolder, scan_ids: Sequence[str]) -> dict[str, Label]:
    """Return those that have come. An outcome is read as a cohort's is, from the columns that its experiment names."""
    texts = {scan_id: text for scan_id in scan_ids if (text := known.of(scan_id).label)}
    if model.classes:
        class_of = {name.casefold(): name for name in model.classes} | model.class_of_value
        return {scan_id: class_of[text.casefold()] for scan_id, text in texts.items() if text.casefold() in class_of}
    settings = inbox.experiment
    assert settings is not None
    columns = list(map(column_key, filter(None, [*settings.time, settings.event])))
    sheet, rows = inbox.sheet_rows((), also=columns), []
    for scan_id in scan_ids:
        first = inbox.first_row(scan_id)
        cells = {**(first.values if first else {}), **row_of(sheet, scan_id), "label": texts.get(scan_id, "")}
        rows.append(SheetRow(scan_id, scan_id, {name: cells[name] for name in ("label", *columns) if cells.get(name)}))
    if not (rows := [row for row in rows if row.values]):
        return {}
    question = Question("label", positive=settings.positive, time=settings.time, event=settings.event)
    target = OBJECTIVES[model.task].read_target(question, Sheet(("label", *columns), tuple(rows)), [rows])
    return {row.slide_id: label for row in rows if (label := target.label(row)) is not None}


def _gain(
    pairs: Sequence[Pair], objective: Objective, labels: Mapping[str, Label], patients: Mapping[str, str | None]
) -> Estimate:
    """Return the challenger's headline metric minus the deployed model's."""
    if not pairs:
        return Estimate(note="No scan that is new to both has a label.")
    scan_ids = [own.scan_id for own, _ in pairs]
    targets = objective.targets([labels[scan_id] for scan_id in scan_ids])
    if note := objective.cannot_judge(targets):
        return Estimate(note=note)

    def sample(scores: Sequence[Score]) -> Sample:
        predicted = [
            [own.probabilities[name] for name in objective.classes] if own.probabilities else [own.number]
            for own in (score.prediction for score in scores)
        ]
        return Sample(Labelled([patients[one] or one for one in scan_ids], targets, np.array(predicted)))

    live, challenger = map(sample, zip(*pairs, strict=True))
    found, _ = difference(challenger, live, objective.metrics[objective.metric])
    return Estimate(note="It is undefined: the labels do not vary.") if found.value is None else found
