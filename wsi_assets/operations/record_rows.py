"""The rows of the tables that come from records: scores, model versions, reviews and the audit log."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from wsi_assets.doubts import Doubt, marks_among
from wsi_assets.engine.database import Row, frame, table_columns, timestamp
from wsi_assets.engine.records import Record
from wsi_assets.errors import Status
from wsi_assets.evaluation.judging import Labelled, Sample, class_estimates
from wsi_assets.objectives.calibration import calibration_error, set_metrics
from wsi_assets.objectives.classification import Subtyping
from wsi_assets.operations.comparisons import challenger_rows
from wsi_assets.pipeline.plan.reviews import Review, Signature, label_in_words
from wsi_assets.pipeline.shared.metric_rows import estimates
from wsi_assets.scoring import NOTICE
from wsi_assets.serving.inbox import Chain, Inbox
from wsi_assets.serving.inbox_labels import InboxLabels
from wsi_assets.serving.live_study import LiveStudy
from wsi_assets.serving.model_versions import kept_folder
from wsi_assets.serving.score_log import Score, score_columns, unchained

Pieces = dict[str, list[pl.LazyFrame]]
"""By table."""


def record_tables(study: LiveStudy) -> Pieces:
    """An inbox that has left the study keeps its rows, under its last name."""
    rows: list[Row] = []
    metrics: list[Row] = []
    for inbox_id in dict.fromkeys(map(unchained, study.scores.by_inbox())):
        own = scan_rows(study, inbox_id, dict.fromkeys(study.scores.changes(inbox_id)))
        rows += own
        metrics += _metric_rows(own) if inbox_id in study.identities.inboxes.values() else ()
    return score_tables(rows) | {
        "inbox_metrics": [frame(metrics)],
        "inbox_shifts": [frame(row for id_ in study.scores.by_inbox() for row in shift_rows(study, id_))],
        "shadow_scores": [frame(_shadow_rows(study))],
        "challengers": [frame(challenger_rows(study))],
        "model_versions": [frame(_version_rows(study))],
        "reviews": [frame(_review_row(study, review) for review in study.plan.reviews.by_id.values())],
        "audit_log": [frame(_audit_rows(study))],
    }


def score_tables(rows: list[Row]) -> Pieces:
    probabilities = (
        {"key": row["key"], "class": name, "probability": probability}
        for row in rows
        for name, probability in (row["probabilities"] or {}).items()
    )
    log = ({name: row[name] for name in row.keys() - {"settings", "probabilities", "doubts"}} for row in rows)
    return {"score_log": [frame(log)], "score_log_probabilities": [frame(probabilities)]}


def scan_rows(study: LiveStudy, inbox_id: str, scan_ids: Collection[str]) -> list[Row]:
    """Return every score that these scans have had. Scores by a chain rank after those by the inbox's own model."""
    present = {one.id: one for one in study.inboxes_with_chains}
    rows: list[Row] = []
    for id_ in sorted(id_ for id_ in study.scores.by_inbox() if unchained(id_) == inbox_id):
        scores = [score for scan_id in scan_ids for score in study.scores.of_scan(id_, scan_id)]
        if id_ in present:
            rows += _present_rows(study, present[id_], scores)
        else:
            newest_first = sorted(scores, key=lambda score: score.scored_at, reverse=True)
            doubts = study.scores.shift_doubts
            marked = (replace(one, prediction=one.prediction.with_doubts(doubts(one))) for one in newest_first)
            rows += [_score_row(study, score) | {"outdated": not score.is_of_this_release} for score in marked]
    ranks = Counter[str]()
    for row in rows:
        row["rank"] = ranks[row["scan_id"]] = ranks[row["scan_id"]] + 1
    return rows


def shift_rows(study: LiveStudy, inbox_id: str) -> Iterator[Row]:
    for batch in reversed(list(study.scores.latest_batches(inbox_id))):
        first, last = batch.scores[0], batch.scores[-1]
        yield {
            "inbox": study.identities.name_of("inbox", inbox_id),
            "model_version": last.model_version,
            "batch": batch.number,
            "first_at": timestamp(first.scored_at),
            "last_at": timestamp(last.scored_at),
            "scans": len(batch.scores),
            "p_value": batch.verdict.p_value,
            "shifted": batch.verdict.shifted,
            "against": batch.against,
            "accepted": batch.is_accepted,
        }


def _shadow_rows(study: LiveStudy) -> Iterator[Row]:
    """A challenger keeps its number only once it is used or deployed, so one that was passed over has none."""
    for inbox in study.inboxes_with_chains:
        if not (inbox.versions and (shadows := inbox.log.shadows(inbox.id))):
            continue
        labels, challenger = InboxLabels(inbox), inbox.challenger
        numbers = inbox.versions.history.numbers | ({challenger.identity: challenger.version} if challenger else {})
        for score in (score for score in shadows.values() if score.experiment_id == inbox.versions.id):
            label, patient = labels.of_score(score)
            row = _score_row(study, score) | {"model_version": numbers.get(score.model), "case_id": patient}
            row |= {"label": label, "outdated": True, "notice": NOTICE}
            if challenger and challenger.identity == score.model:
                row["label"] = label and challenger.class_of_value.get(label.casefold(), label)
                row["seen_in_training"] = score.seen_in_training or challenger.training_data.includes(patient)
                row["outdated"] = score.settings != inbox.settings_hash(score.scan_id)
            yield {name: row.get(name) for name in table_columns()["shadow_scores"]}


def _score_row(study: LiveStudy, score: Score) -> Row:
    name_of = study.identities.name_of
    row = score_columns(score, study.store, inbox=name_of("inbox", unchained(score.inbox_id)))
    return row | {
        **{name: row[name] and json.dumps(row[name]) for name in ("covariates", "survival")},
        "experiment": name_of("experiment", score.experiment_id) if score.experiment_id else score.experiment,
        "scored_at": timestamp(score.scored_at),
    }


def _present_rows(study: LiveStudy, inbox: Inbox, scores: Iterable[Score]) -> Iterator[Row]:
    """Yield the rows of an inbox that is still in the study, with each scan's present score before its others."""
    labels = InboxLabels(inbox)
    for score in sorted(scores, key=inbox.precedence, reverse=True):
        label, patient = labels.of_score(score)
        now = inbox.as_it_stands(score, patient)
        # A comparison with a first scan that has been replaced since says nothing of the present one.
        row = _score_row(study, replace(now, first_scan=None) if inbox.lacks_first_scan(score) else now)
        if (label or patient) and (model := inbox.model_of(score)):
            label = label and model.class_of_value.get(label.casefold(), label)
            row["finding"] = model.finding  # A score of format 1 does not say.
        elif label:
            label = next((name for name in row["probabilities"] or () if name.casefold() == label.casefold()), label)
        yield row | {
            "label": label,
            "case_id": patient,
            "rescan_of": inbox.settings.rescan_of if inbox.first_row(score.scan_id) else None,
            "outdated": inbox.is_outdated(score),
            "sent_as": inbox.sent_as(score) if isinstance(inbox, Chain) else None,
        }


def _metric_rows(scores: list[Row]) -> Iterator[Row]:
    model_columns = ("inbox", "experiment", "model_version", "model_key")
    by_model: dict[tuple[object, ...], dict[str, Row]] = defaultdict(dict)
    for score in sorted(scores, key=lambda score: -score["rank"]):
        if score["label"]:
            by_model[tuple(map(score.get, model_columns))][score["scan_id"]] = score
    for model, by_scan in by_model.items():
        usable = [score for score in by_scan.values() if score["status"] == Status.OK]
        if any(score["probabilities"] is None for score in usable):  # The table is of classes.
            continue
        unseen = [score for score in usable if not score["seen_in_training"]]
        judged = [score for score in unseen if score["label"] in score["probabilities"]]
        doubts = [kind for score in judged for kind in score["doubts"] or ()]
        doubts += [Doubt.UNKNOWN_START for score in judged if score["seen_in_training"] is None]
        yield {
            **dict(zip(model_columns, model, strict=True)),
            "slides": len(judged),
            "excluded": len(by_scan) - len(usable),
            "seen_in_training": len(usable) - len(unseen),
            "other_labels": len(unseen) - len(judged),
            "marks": list(map(str, marks_among(doubts))) or None,
            **(_metrics(judged) if judged else {}),
        }


def _metrics(judged: list[Row]) -> Row:
    objective = Subtyping(tuple(judged[0]["probabilities"]))
    rows = Labelled(
        [score["case_id"] or score["scan_id"] for score in judged],
        objective.targets([score["label"] for score in judged]),
        np.array([list(score["probabilities"].values()) for score in judged]),
        objective.targets([score["predicted"] for score in judged]),
    )
    found = estimates(Sample(rows), objective, objective.metrics, with_intervals=False)
    found |= class_estimates(rows, objective.classes)
    return {
        **{name: estimate.value for name, estimate in found.items() if ":" not in name},
        **{"auc_low": found["auc"].low, "auc_high": found["auc"].high, "note": found["auc"].note},
        **set_metrics(judged),
        "calibration_error": calibration_error(rows.predicted, rows.targets.astype(np.int64)),
    }


def _version_rows(study: LiveStudy) -> Iterator[Row]:
    for id_, history in study.lasting_histories().items():
        for version in history.versions.values():
            yield {
                "experiment": study.identities.name_of("experiment", id_),
                "model_version": version.number,
                "current": version == history.live,
                "deployed_at": timestamp(version.deployed_at),
                "path": kept_folder(study.store, version.model).relative_to(study.settings.folder).as_posix(),
                "key": version.key,
            }


def _review_events(study: LiveStudy) -> Iterator[Row]:
    for review in study.plan.reviews.by_id.values():
        subject, said = f"{review.cohort or _inbox(study, review)}/{review.slide_id}", in_words(review)
        yield _event(review.signed, said) | {"action": "review", "subject": subject, "reason": review.comment}
        if review.undone:
            detail = f"Undid the review by {review.signed.who}. {said}"
            yield _event(review.undone, detail) | {"action": "undo_review", "subject": subject, "reason": None}


def in_words(review: Review) -> str:
    if review.verdict == "correct":
        before = _sheet_label(review)
        if before == review.label:
            return f"Corrected the label back to {before}, as the sheet had it."
        return f"Corrected the label to {review.label}{f', where the sheet had {before}' if before else ''}."
    if review.verdict == "agree":
        return f"Agreed with {review.label}." if review.label else "Found nothing amiss."
    return "Marked it unfit."


def _review_row(study: LiveStudy, review: Review) -> Row:
    correction, undone = review.correction, review.undone
    copied = ("cohort", "slide_id", "verdict", "label", "comment", "experiment", "model_version", "predicted")
    return {
        **{name: getattr(review, name) for name in (*copied, "fingerprint")},
        "at": timestamp(review.signed.at),
        "who": review.signed.who,
        "inbox": _inbox(study, review),
        "target": ", ".join(review.values) or None,
        "corrects": correction and f"{correction.cohort}/{correction.change.slide_id}",
        "sheet_label": _sheet_label(review),
        "undone_at": undone and timestamp(undone.at),
        "undone_by": undone and undone.who,
        "review_id": review.id,
    }


def _event(signed: Signature, detail: str) -> Row:
    given_name = "" if signed.who == signed.login else f" The viewer ran as {signed.login}."
    return {"at": signed.at, "who": signed.who, "detail": detail + given_name}


def _inbox(study: LiveStudy, review: Review) -> str | None:
    return review.inbox_id and study.identities.name_of("inbox", review.inbox_id)


def _sheet_label(review: Review) -> str | None:
    replaced = review.correction.change.replaces if review.correction else {}
    return label_in_words({column: value for column, value in replaced.items() if value})


def _audit_rows(study: LiveStudy) -> list[Row]:
    """A deployment or a review is its own entry, so none can happen unlogged."""
    events = [*Record(study.store, "audit").entries(), *_review_events(study)]
    deployments = Record(study.store, "deployments").entries()
    for event in (entry for entry in deployments if entry["action"] in {"deploy", "rollback"}):
        before = f", in place of version {event['before']}" if event["before"] not in {None, event["version"]} else ""
        detail = f"Version {event['version']} ({event['key']}) went live{before}."
        name = study.identities.name_of("experiment", event["experiment"])
        events.append(event | {"subject": name, "detail": detail})
    columns = ("who", "action", "subject", "detail", "reason")
    rows = [{"at": timestamp(event["at"])} | {name: event[name] for name in columns} for event in events]
    return sorted(rows, key=lambda row: row["at"])
