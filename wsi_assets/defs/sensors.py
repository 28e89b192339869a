"""One sensor keeps Dagster in step with the study, and one for each inbox finds its scans. What is to do follows from
the store, never from a cursor. In a host they only request runs. Under `wsi-assets ui` they also do the light work.
"""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Self

import dagster as dg
from pydantic import BaseModel, ValidationError

from wsi_assets.defs.checks import results_despite
from wsi_assets.defs.jobs import SCORING_JOB
from wsi_assets.defs.recording import Recorder, report_new
from wsi_assets.defs.resources import INBOX_TAG, UNDER_WAY, StudyResource, unused_name
from wsi_assets.defs.warm_scoring import WarmProcess
from wsi_assets.engine.freshness import TaskState
from wsi_assets.engine.layout import is_held, is_in_use
from wsi_assets.errors import Status, WsiAssetsError, counted, some_of
from wsi_assets.operations.opening import open_for_scoring, open_valid_study
from wsi_assets.operations.publishing import (
    catch_up,
    catch_up_with_inbox,
    inbox_state,
    is_published,
    publish,
    scores_are_published,
    write_report,
)
from wsi_assets.operations.status import folder_notes
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.reports.wording import capitalised
from wsi_assets.serving.inbox import Arrived, Inbox
from wsi_assets.serving.inbox_labels import check_inbox
from wsi_assets.serving.inventory import Inventory, take_inventory
from wsi_assets.serving.live_study import LiveStudy, point_out
from wsi_assets.serving.shift_watch import shift_note
from wsi_assets.serving.webhook import tell_webhook, undelivered

_STUDY_SENSOR = "study_partitions"
_REST, _LONGEST_REST_S = 8, 900
"""After a look, a sensor rests for so many times the CPU time that the look took. Only a large study notices."""
_RECORDING_S = 15
"""A tick must end. The partitions that are left wait for the next one."""
_STARTING_S, _RETRY_S = 45, 60
_BUSY = "A run is scoring this inbox, and takes new scans as they come."
_UNFINISHED = [dg.DagsterRunStatus.QUEUED, *UNDER_WAY]


class _Cursor(BaseModel):
    """It only spares work, and anyone may have typed anything into the UI's field."""

    rests_until: float = 0
    retried_at: float = 0
    said: str = ""
    reported: str = ""
    compared: str = ""

    @classmethod
    def of(cls, context: dg.SensorEvaluationContext) -> Self:
        with suppress(ValidationError):
            return cls.model_validate_json(context.cursor or "")
        return cls()

    def is_resting(self) -> bool:
        return 0 < self.rests_until - time.time() <= _LONGEST_REST_S

    def rest(self, started: float) -> None:
        self.rests_until = time.time() + min(_REST * (time.thread_time() - started), _LONGEST_REST_S)

    def take_retry(self) -> bool:
        if 0 <= time.time() - self.retried_at < _RETRY_S:
            return False
        self.retried_at = time.time()
        return True


def build_sensors(resource: StudyResource, plan: Plan) -> Iterator[dg.SensorDefinition]:
    yield _study_sensor(resource, plan)
    taken = {resource.prefixed(_STUDY_SENSOR)}
    for inbox in sorted(plan.study.inboxes, key=lambda name: "-" in name):  # One that can have its own name does.
        try:
            sensor = _inbox_sensor(resource, inbox, unused_name(resource.prefixed(inbox), taken))
        except dg.DagsterInvalidDefinitionError:  # Dagster refuses words such as "input".
            sensor = _inbox_sensor(resource, inbox, unused_name(f"{inbox}_inbox", taken))
        taken.add(sensor.name)
        yield sensor


def _study_sensor(resource: StudyResource, loaded: Plan) -> dg.SensorDefinition:
    assets = list(loaded.assets)

    @dg.sensor(
        name=resource.prefixed(_STUDY_SENSOR),
        description="Turns new slides, cohorts and experiments into partitions, and marks what is stale.",
        minimum_interval_seconds=4,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def study_partitions(context: dg.SensorEvaluationContext) -> dg.SkipReason:
        cursor = _Cursor.of(context)
        if cursor.is_resting():
            return dg.SkipReason(cursor.said)
        instance, started = resource.instance_of(context), time.thread_time()
        with resource.plain_errors():
            resource.fail_killed_runs(instance)
            try:
                study = open_valid_study(resource.path, only_looking=True)
                cursor.rest(started)  # By what every look costs, and not by what there is to record this time.
                recorder = Recorder(resource, instance, study, cursor.compared)
                states = recorder.record_all(within_s=_RECORDING_S)
            except WsiAssetsError as fault:
                report_new(instance, results_despite(resource, assets, fault))
                raise
            if resource.is_own_ui and not is_in_use(study.store):
                _keep_published(study)
        cursor.said, cursor.compared = _summary(resource, study, states, loaded), recorder.compared
        context.update_cursor(cursor.model_dump_json())
        return dg.SkipReason(cursor.said)

    return study_partitions


def _keep_published(study: LiveStudy) -> None:
    """An edit that is undone brings earlier results back without a run, and a command may have failed to publish."""
    if all(map(study.freshness.is_done, study.plan.tasks)) and not is_published(study):
        publish(study.settings.folder)
        write_report(study.plan)
    catch_up(study.plan)


def _summary(resource: StudyResource, study: LiveStudy, states: Sequence[TaskState], loaded: Plan) -> str:
    due = dict.fromkeys((state.task.asset, state.task.partition) for state in states if state.is_due)
    counts = some_of(f"{count} {asset}" for asset, count in Counter(asset for asset, _ in due).items())
    said = f"To make: {counts}. Launch {resource.prefixed('update_study')}." if due else "Everything is up to date."
    assets = study.plan.assets.keys() ^ loaded.assets.keys()
    if changed := sorted(assets | (study.settings.inboxes.keys() ^ loaded.study.inboxes.keys())):
        return f"Choose Reload definitions, since the study has gained or lost {some_of(changed)}. {said}"
    return said


def _inbox_sensor(resource: StudyResource, inbox_name: str, name: str) -> dg.SensorDefinition:
    process = WarmProcess(resource.path, inbox_name)

    @dg.sensor(
        name=name,
        job_name=resource.prefixed(SCORING_JOB),
        description=f"Scores each scan that arrives in the inbox {inbox_name}, once its copy is complete.",
        minimum_interval_seconds=3,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def find_scans(context: dg.SensorEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        cursor, instance = _Cursor.of(context), resource.instance_of(context)
        with resource.plain_errors():
            study = open_for_scoring(resource.path)
            inbox = study.inbox(inbox_name)
            resource.fail_killed_runs(instance)
            if resource.is_own_ui and inbox.settings.keep_warm and inbox.can_score and process.keep_running(name):
                answer: dg.RunRequest | str = _beside_warm_scorer(study, inbox, cursor)
            else:
                answer = _request_run(resource, instance, study, inbox, cursor)
        context.update_cursor(cursor.model_dump_json())
        return dg.SkipReason(answer) if isinstance(answer, str) else answer

    return find_scans


def _request_run(
    resource: StudyResource, instance: dg.DagsterInstance, study: LiveStudy, inbox: Inbox, cursor: _Cursor
) -> dg.RunRequest | str:
    study.remember()
    found = take_inventory(inbox)
    if inbox.model is None:
        waiting = counted(len(found.pending), "scan waits", "scans wait")
        return f"{waiting} for a model of '{inbox.settings.experiment}'."
    if is_held(inbox.lock) or _has_run_on_its_way(instance, resource.prefixed(SCORING_JOB), inbox.name):
        return _BUSY

    if scan := next(filter(Arrived.is_due, found.pending), None):
        return dg.RunRequest(tags={INBOX_TAG: inbox.name, "dagster/priority": "10" if scan in found.new else "1"})
    is_behind = undelivered(inbox) or (inbox.log.of(inbox.id) and not scores_are_published(inbox))
    if is_behind and cursor.take_retry():
        return dg.RunRequest(tags={INBOX_TAG: inbox.name})
    return _state_of(inbox, found)


def _beside_warm_scorer(study: LiveStudy, inbox: Inbox, cursor: _Cursor) -> str:
    """Do all that takes longer as the inbox grows, so that no arrival waits for it."""
    if cursor.is_resting():
        return cursor.said
    started = time.thread_time()
    study.remember()
    found = take_inventory(inbox, admits=False)
    point_out(inbox, [*found.copying.values(), *(scan.file.path for scan in found.due().pending)])
    cursor.said = _BUSY
    if not is_held(inbox.lock):
        catch_up_with_inbox(inbox)
        if inbox.settings.webhook and cursor.take_retry():
            tell_webhook(inbox)
        cursor.said, state = _state_of(inbox, found), inbox_state(inbox)
        if state != cursor.reported:
            write_report(study.plan)
            cursor.reported = state
    cursor.rest(started)
    return cursor.said


def _state_of(inbox: Inbox, found: Inventory) -> str:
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
    notes += map(capitalised, filter(None, [shift_note(inbox)]))
    away = map(capitalised, folder_notes(inbox, replace(found, unreachable=[])))
    return " ".join([next(away, f"{counted(len(scores) - len(unusable), 'scan is', 'scans are')} scored."), *notes])


def _has_run_on_its_way(instance: dg.DagsterInstance, job: str, inbox: str) -> bool:
    records = instance.get_run_records(dg.RunsFilter(job_name=job, statuses=_UNFINISHED, tags={INBOX_TAG: inbox}))
    return any(
        record.dagster_run.status == dg.DagsterRunStatus.QUEUED
        or time.time() - record.update_timestamp.timestamp() < _STARTING_S
        for record in records
    )
