"""The rows of the tables about inboxes and model versions."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any

import numpy as np

from wsi_assets.digests import digest
from wsi_assets.errors import Status, StudyError
from wsi_assets.plan.deploying import deployed
from wsi_assets.plan.inboxes import InboxPlan
from wsi_assets.plan.study import Plan
from wsi_assets.scoring.model_folder import ModelFolder
from wsi_assets.store.deployments import Deployments
from wsi_assets.store.scores import stored_scores

Row = dict[str, Any]
SCORE_TABLES = ("score_log", "score_log_probabilities", "inbox_metrics", "model_versions")


def score_rows(plan: Plan) -> dict[str, list[Row]]:
    tables: dict[str, list[Row]] = {name: [] for name in SCORE_TABLES}
    tables["model_versions"] = list(_version_rows(plan))
    for inbox in plan.inboxes:
        scores = _ranked_scores(inbox)
        _add_truth(plan, inbox, scores)
        tables["inbox_metrics"] += _metric_rows(scores)
        for score in scores:
            tables["score_log_probabilities"] += [
                {"key": score["key"], "class": name, "probability": probability}
                for name, probability in score.pop("probabilities", {}).items()
            ]
        tables["score_log"] += scores
    return tables


def inbox_state(inbox: InboxPlan) -> str:
    """Hash all that an inbox's rows depend on, without reading its labels."""
    labels = inbox.settings.labels
    return digest(
        inbox.settings.model_dump(mode="json"),
        labels and labels.exists() and labels.stat().st_ctime_ns,
        inbox.model and inbox.model.key,
        sorted(stored_scores(inbox.store, inbox.name)),
        {scan_id: seen.fingerprint for scan_id, seen in inbox.fingerprints().known.items()},
    )


def _ranked_scores(inbox: InboxPlan) -> list[Row]:
    """Rank a scan's scores so that 1 is the one for its file, settings and model as they are now, else the newest."""
    files = inbox.fingerprints().known

    def merit(score: Row) -> tuple[object, ...]:
        scan_id = score["scan_id"]
        return (
            scan_id in files and files[scan_id].fingerprint == score["fingerprint"],
            score["settings"] == inbox.settings_hash(scan_id),
            inbox.model is not None and inbox.model.key == score["model_key"],
            score["scored_at"],
        )

    scores = [score | {"key": key} for key, score in stored_scores(inbox.store, inbox.name).items()]
    ranks: dict[str, int] = defaultdict(int)
    for score in sorted(scores, key=merit, reverse=True):
        ranks[score["scan_id"]] += 1
        score |= {"rank": ranks[score["scan_id"]], "scored_at": datetime.fromisoformat(score["scored_at"])}
        del score["settings"]
    return scores


def _add_truth(plan: Plan, inbox: InboxPlan, scores: list[Row]) -> None:
    labels = plan.inbox_labels(inbox.name)
    try:
        labels.check()
    except StudyError:  # Scores must not wait for a sheet. `run` and the sensor report its fault.
        labels.listed = {}
    models: dict[str, ModelFolder | None] = {}
    for score in scores:
        label, patient = labels.of(score["scan_id"])
        if (label or patient) and score["model_key"] not in models:
            models[score["model_key"]] = _model_of(inbox, score)
        if model := models.get(score["model_key"]):
            label = label and model.class_of_value.get(label.casefold(), label)
            score["seen_in_training"] |= model.has_seen(patient=patient)
        first_slide_id = inbox.first_slide_id(score["scan_id"])
        score |= {"label": label, "case_id": patient, "rescan_of": first_slide_id and inbox.settings.rescan_of}


def _model_of(inbox: InboxPlan, score: Row) -> ModelFolder | None:
    if not (inbox.model and inbox.model.key == score["model_key"]):
        with suppress(StudyError):  # A model that is gone leaves its scores readable.
            return deployed(inbox.store, score["experiment"], score["model_version"]) or inbox.model
    return inbox.model


def _metric_rows(scores: list[Row]) -> Iterator[Row]:
    by_model: dict[tuple[str, str, int], dict[str, Row]] = defaultdict(dict)
    for score in sorted(scores, key=lambda score: -score["rank"]):
        if score["label"]:
            by_model[score["inbox"], score["experiment"], score["model_version"]][score["scan_id"]] = score
    for (inbox, experiment, version), by_scan in by_model.items():
        usable = [score for score in by_scan.values() if score["status"] == Status.OK]
        unseen = [score for score in usable if not score["seen_in_training"]]
        judged = [score for score in unseen if score["label"] in score["probabilities"]]
        yield {
            "inbox": inbox,
            "experiment": experiment,
            "model_version": version,
            "slides": len(judged),
            "excluded": len(by_scan) - len(usable),
            "seen_in_training": len(usable) - len(unseen),
            "other_labels": len(unseen) - len(judged),
            **(_figures(judged) if judged else {}),
        }


def _figures(judged: list[Row]) -> Row:
    # These take a second to import, which an inbox without labels need not wait for.
    from wsi_assets.evaluation.metrics import Predictions, overall_metrics
    from wsi_assets.scoring.calibration import calibration_error
    from wsi_assets.stages.trust_fitting import set_metrics

    predictions = Predictions(
        list(judged[0]["probabilities"]),
        [score["case_id"] or score["scan_id"] for score in judged],
        [score["label"] for score in judged],
        np.array([list(score["probabilities"].values()) for score in judged]),
    )
    labels, probabilities, _ = predictions.labelled()
    error = calibration_error(probabilities, labels)
    return overall_metrics(predictions) | set_metrics(judged) | {"calibration_error": error}


def _version_rows(plan: Plan) -> Iterator[Row]:
    for experiment in plan.study.experiments:
        for version in Deployments(plan.store, experiment).versions():
            yield {
                "experiment": experiment,
                "model_version": version.number,
                "current": version.current,
                "deployed_at": datetime.fromisoformat(version.deployed_at),
                "path": version.artifact.folder.relative_to(plan.study.folder).as_posix(),
                "key": version.artifact.key,
            }
