"""Jobs: one that does what `wsi-assets run` does, one that scores inboxes, and one for each usual backfill."""

import re
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import dagster as dg
from pydantic import Field

from wsi_assets.defs.checks import results_despite
from wsi_assets.defs.recording import Event, Recorder, report_new
from wsi_assets.defs.resources import INBOX_TAG, StudyResource
from wsi_assets.engine.layout import in_use
from wsi_assets.errors import StudyError, WsiAssetsError, some_of
from wsi_assets.operations.opening import open_for_scoring
from wsi_assets.operations.publishing import catch_up_with_inbox, write_report
from wsi_assets.operations.updating import Update
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.pipeline.scan.scan_score import ScanScoreStage
from wsi_assets.serving.inbox import Arrived
from wsi_assets.serving.webhook import tell_webhook

SCORING_JOB = "score_inbox"
_RECORDING_S = 60
_BACKFILLS = {
    "segment_slides": (["tissue_mask", "patch_bag"], "Find the chosen slides' tissue, and lay their patches."),
    "train_folds": (["fold_checkpoint"], "Train the chosen folds of experiments whose inputs are made."),
    "evaluate_experiments": (["metrics"], "Compute the chosen experiments' metrics, once their folds are trained."),
}


class UpdateConfig(dg.Config):
    names: list[str] = Field(
        [], description="Cohorts, sweeps, experiments or inboxes; with redo also slides, scans or folds. Empty is all."
    )
    redo: str = Field("", description="An asset to make again although it is stored, as `run --redo` does.")


def build_jobs(resource: StudyResource, plan: Plan, pool: str) -> Iterator[Any]:
    assets = plan.assets
    yield _update_job(resource, list(assets), pool)
    if ScanScoreStage.name in assets:
        yield scoring_job(resource, _score_what_is_due, pool)
    backfills = dict(_BACKFILLS)
    for asset in (asset for asset, stage in assets.items() if stage.asset_per_encoder):
        name = unused_name(f"encode_{asset.partition('/')[2]}", backfills)
        backfills[name] = [asset], "Encode the chosen segmented slides."
    for name, (selected, description) in backfills.items():
        if assets.keys() >= set(selected):
            yield dg.define_asset_job(
                resource.prefixed(name),
                list(map(resource.asset_key, selected)),
                description=description,
                executor_def=dg.in_process_executor,
            )


def unused_name(name: str, taken: Any) -> str:
    """Dagster takes no hyphens, so `a-b` and `a_b` would share a name."""
    name = re.sub(r"\W", "_", name)
    while name in taken:
        name += "_"
    return name


def scoring_job(
    resource: StudyResource,
    score: Callable[[dg.OpExecutionContext, StudyResource], Iterator[Event]],
    pool: str | None = None,
) -> dg.JobDefinition:
    """A run of the asset itself would have to bear the name of one scan."""

    @dg.op(name=resource.prefixed("score_what_waits"), out={}, required_resource_keys={resource.key}, pool=pool)
    def score_what_waits(context: dg.OpExecutionContext) -> Iterator[Event]:
        study: StudyResource = getattr(context.resources, resource.key)
        with study.running(context.run.run_id):
            yield from score(context, study)

    @dg.job(name=resource.prefixed(SCORING_JOB), executor_def=dg.in_process_executor)
    def score_inbox() -> None:
        """Score the scans that wait. An inbox's sensor launches it for that inbox."""
        score_what_waits()

    return score_inbox


def raise_failures(failures: list[str]) -> None:
    if failures:
        raise WsiAssetsError(f"{len(failures)} failed. {some_of(failures, 3)}")


def _score_what_is_due(context: dg.OpExecutionContext, resource: StudyResource) -> Iterator[Event]:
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


def _update_job(resource: StudyResource, assets: list[str], pool: str) -> dg.JobDefinition:
    @dg.op(name=resource.prefixed("make_what_is_stale"), out={}, required_resource_keys={resource.key}, pool=pool)
    def make_what_is_stale(context: dg.OpExecutionContext, config: UpdateConfig) -> Iterator[Event]:
        study: StudyResource = getattr(context.resources, resource.key)
        with study.running(context.run.run_id):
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
