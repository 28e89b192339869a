"""What a run does: make the selected assets, do what `wsi-assets run` does, or score the inboxes."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any

import dagster as dg
from pydantic import Field

from wsi_assets.defs.checks import check_results, results_despite
from wsi_assets.defs.recording import Event, Recorder, data_version, report_new
from wsi_assets.defs.resources import INBOX_TAG, StudyResource
from wsi_assets.digests import digest
from wsi_assets.engine.layout import in_use
from wsi_assets.errors import StudyError, WsiAssetsError, describe, some_of
from wsi_assets.operations.opening import open_for_scoring, open_live_study
from wsi_assets.operations.publishing import catch_up_with_inbox, is_published, publish_planned, write_report
from wsi_assets.operations.status import present_scores
from wsi_assets.operations.updating import Outcome, Update
from wsi_assets.pipeline.scan.scan_score import ScanScoreStage
from wsi_assets.serving.inbox import Arrived
from wsi_assets.serving.score_log import unchained
from wsi_assets.serving.webhook import tell_webhook

SCORING_JOB = "score_inbox"
_RECORDING_S = 60


class UpdateConfig(dg.Config):
    names: list[str] = Field(
        [], description="Cohorts, sweeps, experiments or inboxes; with redo also slides, scans or folds. Empty is all."
    )
    redo: str = Field("", description="An asset to make again although it is stored, as `run --redo` does.")


def make_selected(context: dg.AssetExecutionContext, resource: StudyResource, graph: list[str]) -> Iterator[Any]:
    """Make the selected partitions, publish them, and give the selected checks' results."""
    assets = [asset for asset in graph if resource.asset_key(asset) in context.selected_asset_keys]
    checks = context.selected_asset_check_keys
    checked = [asset for asset in graph if resource.asset_key(asset) in {check.asset_key for check in checks}]

    def is_selected(result: dg.AssetCheckResult) -> bool:
        return (result.asset_key, result.check_name) in checks

    try:
        study = open_live_study(resource.path)
        partitions = sorted(context.partition_keys) if assets else []
        tasks = [task for asset in assets for one in partitions for task in study.plan.tasks_of_partition(asset, one)]
        update = Update(study, tasks)
        with in_use(study.store), closing(update.runner):
            recorder = Recorder(resource, context.instance, study)
            failures = yield from _materialise(context, recorder, _outcomes(update, assets, partitions), assets)
        _publish(update)
        results = [result for asset in checked for result in check_results(resource, study, asset)]
    except StudyError as fault:
        yield from filter(is_selected, results_despite(resource, checked, fault))
        raise
    yield from filter(is_selected, results)
    raise_failures(failures)


def _outcomes(update: Update, assets: list[str], partitions: list[str]) -> Iterator[Outcome]:
    """Yield one for every partition, since a backfill counts one as failed unless it hears of it."""
    if assets == [ScanScoreStage.name]:
        yield from _of_scans(update, partitions)
        return
    yield from update.make()
    plan, stages = update.study.plan, update.study.plan.assets
    wanted = {name: set(keys) for name, keys in plan.partitions.items()}
    for asset in assets:
        for partition in (one for one in partitions if not plan.tasks_of_partition(asset, one)):
            parts = zip(stages[asset].partitioned_by(), partition.split("|"), strict=True) if asset in stages else None
            is_known = parts and all(key in wanted[dimension] for dimension, key in parts)
            yield Outcome(asset, partition, None if is_known else WsiAssetsError("It has no file, or no row."))


def _of_scans(update: Update, partitions: list[str]) -> Iterator[Outcome]:
    update.study.remember()
    left = set(partitions)
    for inbox in update.study.inboxes:
        if inbox.model and any(unchained(partition.partition(".")[0]) == inbox.name for partition in left):
            for outcome in update.score(inbox, lambda scan: scan.partition in left):
                left.discard(outcome.partition)
                yield outcome
    scores = {partition: score for inbox in update.study.inboxes for partition, score in present_scores(inbox).items()}
    for partition in sorted(left):
        absent = WsiAssetsError("It has no score, and its file is gone or its inbox waits for a model.")
        yield Outcome(ScanScoreStage.name, partition, None if partition in scores else absent, scores.get(partition))


def _materialise(
    context: dg.AssetExecutionContext, recorder: Recorder, outcomes: Iterator[Outcome], assets: list[str]
) -> Generator[dg.AssetMaterialization | dg.MaterializeResult[None], None, list[str]]:
    """Record each partition as it comes, unless another team's step follows in this run. Return the failures.

    That step waits for an output, which marks the run's whole range at once. So it is given only if none failed.
    """
    is_followed = len(context.job_def.nodes) > 1
    held, failures = defaultdict(list), []
    for outcome in outcomes:
        if outcome.error:
            context.log.error("%s of %s: %s", outcome.asset, outcome.partition, describe(outcome.error))
            failures.append(f"{outcome.partition}: {describe(outcome.error)}")
            continue
        yield from recorder.missed_scores(outcome)
        if is_followed:
            held[outcome.asset].append(recorder.materialisation(outcome))
        else:
            yield recorder.materialisation(outcome)
    for events in (held[asset] for asset in assets if asset in held):
        if len(events) < len(context.partition_keys):
            yield from events
            continue
        key, versions = events[0].asset_key, list(map(data_version, events))
        for event, version in zip(events, versions, strict=True):
            context.add_asset_metadata({**event.metadata, "data_version": version}, key, event.partition)
        shared = versions[0] if len(events) == 1 else digest(versions)
        yield dg.MaterializeResult(asset_key=key, data_version=dg.DataVersion(shared))
    return failures


def _publish(update: Update) -> None:
    """Leave the database alone if this run has nothing to add. Scores are published as they come."""
    study = update.study
    if update.tasks and (update.runner.made or not is_published(study)):
        publish_planned(study)
    has_results = any(task.stage.tables and task.stage.partitioned_by() == ("experiments",) for task in update.tasks)
    if has_results or update.scores:
        write_report(study.plan)


def scoring_job(
    resource: StudyResource,
    score: Callable[[dg.OpExecutionContext, StudyResource], Iterator[Event]],
    pool: str | None = None,
) -> dg.JobDefinition:
    """A run of the asset itself would have to bear the name of one scan."""

    @dg.op(name=resource.prefixed("score_what_waits"), out={}, required_resource_keys={resource.key}, pool=pool)
    def score_what_waits(context: dg.OpExecutionContext) -> Iterator[Event]:
        with resource.running(context) as study:
            yield from score(context, study)

    @dg.job(name=resource.prefixed(SCORING_JOB), executor_def=dg.in_process_executor)
    def score_inbox() -> None:
        """Score the scans that wait. An inbox's sensor launches it for that inbox."""
        score_what_waits()

    return score_inbox


def raise_failures(failures: list[str]) -> None:
    if failures:
        raise WsiAssetsError(f"{len(failures)} failed. {some_of(failures, 3)}")


def score_what_is_due(context: dg.OpExecutionContext, resource: StudyResource) -> Iterator[Event]:
    study = open_for_scoring(resource.path)
    study.remember()
    update, recorder = Update(study), Recorder(resource, context.instance, study)
    with in_use(study.store), closing(update.runner):
        for inbox in study.inboxes:
            if inbox.model and context.run.tags.get(INBOX_TAG) in {inbox.name, None}:
                for outcome in update.score(inbox, Arrived.is_due):
                    yield from recorder.news(outcome)
                catch_up_with_inbox(inbox)
                tell_webhook(inbox)
                write_report(study.plan)
    raise_failures(update.failures)


def update_job(resource: StudyResource, assets: list[str], pool: str) -> dg.JobDefinition:
    @dg.op(name=resource.prefixed("make_what_is_stale"), out={}, required_resource_keys={resource.key}, pool=pool)
    def make_what_is_stale(context: dg.OpExecutionContext, config: UpdateConfig) -> Iterator[Event]:
        with resource.running(context) as study:
            try:
                update = Update.of(study.path, config.names, config.redo)
                recorder = Recorder(study, context.instance, update.study)
                recorder.set_partitions()
                for outcome in update.run():
                    yield from recorder.news(outcome)
            except StudyError as fault:
                if not (config.names or config.redo):  # Otherwise it may be those that are wrong.
                    report_new(context.instance, results_despite(study, assets, fault))
                raise
            Recorder(study, context.instance, update.study).record_all(within_s=_RECORDING_S, is_in_a_run=True)
            for note in update.notes:
                context.log.warning(note)
            raise_failures(update.failures)

    @dg.job(name=resource.prefixed("update_study"), executor_def=dg.in_process_executor)
    def update_study() -> None:
        """Make whatever is new or stale, as `wsi-assets run` does."""
        make_what_is_stale()

    return update_study
