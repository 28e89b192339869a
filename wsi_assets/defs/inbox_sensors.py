"""One sensor per inbox. It only looks: what is pending follows from the stored scores, never from a cursor."""

import time
from functools import partial
from pathlib import Path

import dagster as dg

from wsi_assets.defs.draining import tell_webhook
from wsi_assets.defs.liveness import fail_killed_runs
from wsi_assets.defs.partitions import SCANS, add_partitions
from wsi_assets.defs.scan_asset import INBOX_TAG
from wsi_assets.errors import StudyError, some_of
from wsi_assets.plan.inboxes import InboxPlan
from wsi_assets.plan.publishing import publish_scores, scores_are_published
from wsi_assets.plan.study import Plan
from wsi_assets.store.locks import is_held

_STARTING_S = 45
_WEBHOOK_RETRY_S = 60
_UNFINISHED = [dg.DagsterRunStatus[name] for name in ("QUEUED", "NOT_STARTED", "STARTING", "STARTED")]


def inbox_sensor(study_folder: Path, name: str) -> dg.SensorDefinition:
    def evaluate(context: dg.SensorEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        try:
            plan = Plan.of(study_folder)
            return _tick(context, plan, plan.inbox(name))
        except StudyError as error:
            return dg.SkipReason(f"The study needs fixing. {error}")

    sensor = partial(
        dg.SensorDefinition,
        evaluation_fn=evaluate,
        target="scan_score",
        description=f"Scores each scan that arrives in the inbox {name}, once its copy is complete.",
        minimum_interval_seconds=3,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    try:
        return sensor(name=name)
    except dg.DagsterInvalidDefinitionError:  # Dagster refuses hyphens, and words such as "input".
        return sensor(name=name.replace("-", "_") if "-" in name else f"{name}_inbox")


def _tick(context: dg.SensorEvaluationContext, plan: Plan, inbox: InboxPlan) -> dg.RunRequest | dg.SkipReason:
    fail_killed_runs(plan.store, context.instance)
    look = inbox.look()
    if inbox.model is None:
        return dg.SkipReason(f"{len(look.pending)} scans wait for a model of '{inbox.settings.experiment}'.")
    if is_held(inbox.lock) or _has_run_on_its_way(context.instance, inbox.name):
        return dg.SkipReason("A run is scoring this inbox, and takes new scans as they come.")
    if scan := next(filter(inbox.is_due, look.pending), None):
        add_partitions(context.instance, str(SCANS.name), [inbox.partition_of(scan)])
        tags = {INBOX_TAG: inbox.name, "dagster/priority": "10" if scan in look.new else "1"}
        return dg.RunRequest(partition_key=inbox.partition_of(scan), tags=tags)

    if not scores_are_published(inbox):  # New labels, a file that came back, or a run that was killed.
        publish_scores(plan.study.folder)
    if inbox.settings.webhook and time.time() - float(context.cursor or 0) > _WEBHOOK_RETRY_S:
        context.update_cursor(str(time.time()))
        tell_webhook(inbox, context.log.warning)
    plan.inbox_labels(inbox.name).check()
    waiting = {
        "Being copied": look.copying,
        "To be retried": [*(scan.scan_id for scan in look.pending), *look.unreachable],
    }
    notes = [f"{state}: {some_of(names)}." for state, names in waiting.items() if names]
    return dg.SkipReason(" ".join([f"{len(look.scored)} scans are scored.", *notes]))


def _has_run_on_its_way(instance: dg.DagsterInstance, inbox: str) -> bool:
    records = instance.get_run_records(dg.RunsFilter(statuses=_UNFINISHED, tags={INBOX_TAG: inbox}))
    return any(
        record.dagster_run.status == dg.DagsterRunStatus.QUEUED
        or time.time() - record.update_timestamp.timestamp() < _STARTING_S
        for record in records
    )
