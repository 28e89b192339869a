"""One sensor per inbox. It only looks: what is pending follows from the stored scores, never from a cursor."""

import json
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import dagster as dg

from wsi_assets.defs.jobs import SCORING_JOB
from wsi_assets.defs.liveness import UNFINISHED, fail_killed_runs
from wsi_assets.defs.plain_errors import plain_errors
from wsi_assets.defs.scan_asset import INBOX_TAG
from wsi_assets.defs.sensors import REST
from wsi_assets.defs.warm_process import WarmProcess
from wsi_assets.engine.layout import is_held
from wsi_assets.errors import Status, counted, some_of
from wsi_assets.operations.opening import open_live_study
from wsi_assets.operations.publishing import inbox_state, publish_scores, scores_are_published, write_report
from wsi_assets.operations.status import folder_notes
from wsi_assets.serving.inbox import Arrived, Inbox
from wsi_assets.serving.inbox_labels import check_inbox
from wsi_assets.serving.inbox_scoring import tell_webhook
from wsi_assets.serving.inventory import Inventory, take_inventory
from wsi_assets.serving.live_study import LiveStudy
from wsi_assets.serving.watcher import point_out

_STARTING_S = 45
_WEBHOOK_RETRY_S = 60
_BUSY = "A run is scoring this inbox, and takes new scans as they come."


@dataclass
class _Cursor:
    """It only spares work."""

    webhook_at: float = 0
    rests_until: float = 0
    said: str = ""
    reported: str = ""

    @classmethod
    def of(cls, text: str) -> Self:
        """Anyone may have typed anything into the UI's field."""
        with suppress(TypeError, ValueError):
            return cls(**json.loads(text))
        return cls()


def inbox_sensor(study_folder: Path, name: str, *, keeps_warm: bool) -> dg.SensorDefinition:
    process = WarmProcess(study_folder, name)

    def evaluate(context: dg.SensorEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        cursor = _Cursor.of(context.cursor or "")
        with plain_errors():
            inbox = (study := open_live_study(study_folder, catches_up=False)).inbox(name)
            fail_killed_runs(study.store, context.instance)
            if (
                keeps_warm
                and inbox.settings.keep_warm
                and inbox.can_score
                and process.keep_running(context.sensor_name)
            ):
                answer: dg.RunRequest | str = _beside_warm_scorer(study, inbox, cursor)
            else:
                answer = _on_its_own(context, study, inbox, cursor)
        context.update_cursor(json.dumps(asdict(cursor)))
        return dg.SkipReason(answer) if isinstance(answer, str) else answer

    sensor = partial(
        dg.SensorDefinition,
        evaluation_fn=evaluate,
        job_name=SCORING_JOB,
        description=f"Scores each scan that arrives in the inbox {name}, once its copy is complete.",
        minimum_interval_seconds=3,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    try:
        return sensor(name=name)
    except dg.DagsterInvalidDefinitionError:  # Dagster refuses hyphens, and words such as "input".
        return sensor(name=name.replace("-", "_") if "-" in name else f"{name}_inbox")


def _on_its_own(
    context: dg.SensorEvaluationContext, study: LiveStudy, inbox: Inbox, cursor: _Cursor
) -> dg.RunRequest | str:
    study.remember()
    found = take_inventory(inbox)
    if inbox.model is None:
        return (
            f"{counted(len(found.pending), 'scan waits', 'scans wait')} for a model of '{inbox.settings.experiment}'."
        )
    if is_held(inbox.lock) or _has_run_on_its_way(context.instance, inbox.name):
        return _BUSY
    if scan := next(filter(Arrived.is_due, found.pending), None):
        return dg.RunRequest(tags={INBOX_TAG: inbox.name, "dagster/priority": "10" if scan in found.new else "1"})
    return _tidy(study, inbox, found, cursor)


def _beside_warm_scorer(study: LiveStudy, inbox: Inbox, cursor: _Cursor) -> str:
    """Do all that takes longer as the inbox grows, so that no arrival waits for it."""
    if time.time() < cursor.rests_until:
        return cursor.said
    started = time.thread_time()
    study.remember()
    found = take_inventory(inbox, admits=False)
    point_out(inbox, [*found.copying.values(), *(scan.file.path for scan in found.due().pending)])
    cursor.said = _BUSY if is_held(inbox.lock) else _tidy(study, inbox, found, cursor)
    if cursor.said != _BUSY and (state := inbox_state(inbox)) != cursor.reported:
        write_report(study.plan)
        cursor.reported = state
    cursor.rests_until = time.time() + REST * (time.thread_time() - started)
    return cursor.said


def _tidy(study: LiveStudy, inbox: Inbox, found: Inventory, cursor: _Cursor) -> str:
    """Return how the inbox stands."""
    if not scores_are_published(inbox):  # New labels, a file that came back, or a run that was killed.
        publish_scores(study.settings.folder)
    if inbox.settings.webhook and time.time() - cursor.webhook_at > _WEBHOOK_RETRY_S:
        cursor.webhook_at = time.time()
        tell_webhook(inbox)
    check_inbox(inbox)
    scores = [scan.score for scan in found.scored if scan.score and scan.inbox is inbox]
    unusable = [score.scan_id for score in scores if score.prediction.status != Status.OK]
    others = {
        "Unusable": unusable,
        "Being copied": list(found.copying),
        "Waiting": [*dict.fromkeys(scan.scan_id for scan in found.pending), *found.unreachable],
        "Waiting for their second model": [scan.scan_id for scan in found.without_model],
    }
    notes = [f"{state}: {some_of(names)}." for state, names in others.items() if names]
    away = (note[0].upper() + note[1:] for note in folder_notes(inbox, replace(found, unreachable=[])))
    return " ".join([next(away, f"{counted(len(scores) - len(unusable), 'scan is', 'scans are')} scored."), *notes])


def _has_run_on_its_way(instance: dg.DagsterInstance, inbox: str) -> bool:
    records = instance.get_run_records(dg.RunsFilter(statuses=UNFINISHED, tags={INBOX_TAG: inbox}))
    return any(
        record.dagster_run.status == dg.DagsterRunStatus.QUEUED
        or time.time() - record.update_timestamp.timestamp() < _STARTING_S
        for record in records
    )
