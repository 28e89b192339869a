"""The asset graph, from the stages' declarations, and the one step that makes whichever assets a run selects."""

import re
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import cache
from inspect import getdoc
from typing import Any

import dagster as dg

from wsi_assets.defs.checks import check_results, check_specs, results_despite
from wsi_assets.defs.jobs import raise_failures
from wsi_assets.defs.recording import Recorder, data_version
from wsi_assets.defs.resources import StudyResource
from wsi_assets.digests import digest
from wsi_assets.engine.database import table_columns
from wsi_assets.engine.keys import declared_upstream
from wsi_assets.engine.layout import in_use
from wsi_assets.engine.queries import schema_scripts
from wsi_assets.engine.stage import Stage
from wsi_assets.errors import StudyError, WsiAssetsError, describe
from wsi_assets.operations.opening import open_live_study
from wsi_assets.operations.publishing import is_published, publish_planned, write_report
from wsi_assets.operations.status import present_scores
from wsi_assets.operations.updating import Outcome, Update
from wsi_assets.pipeline.experiment.experiment_inputs import ExperimentInputsStage
from wsi_assets.pipeline.experiment.scope import FoldScope
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.pipeline.scan.scan_score import ScanScoreStage
from wsi_assets.serving.score_log import unchained

AnyStage = type[Stage[object]]


def build_assets(resource: StudyResource, plan: Plan, pool: str) -> dg.AssetsDefinition:
    """The assets share one step, so that a slide which fails holds up no other, and a remote one is fetched once."""
    stages = plan.assets

    @dg.multi_asset(
        name=resource.unique_name("make"),
        specs=[_spec(resource, asset, stages) for asset in stages],
        check_specs=[spec for asset in stages for spec in check_specs(resource, asset)],
        can_subset=True,
        # One run already fills the machine or the cluster, and each further one would plan the study again.
        backfill_policy=dg.BackfillPolicy.single_run(),
        required_resource_keys={resource.key},
        pool=pool,
    )
    def make(context: dg.AssetExecutionContext) -> Iterator[Any]:
        study: StudyResource = getattr(context.resources, resource.key)
        with study.running(context.run.run_id):
            yield from _step(context, study, list(stages))

    return make


def _step(context: dg.AssetExecutionContext, resource: StudyResource, graph: list[str]) -> Iterator[Any]:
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


def _spec(resource: StudyResource, asset: str, stages: dict[str, AnyStage]) -> dg.AssetSpec:
    stage = stages[asset]
    parents = _parents(stage, set(stages.values()))
    spec = dg.AssetSpec(
        resource.asset_key(asset),
        deps=[_dep(stage, parent, resource.asset_key(name)) for name, parent in stages.items() if parent in parents],
        partitions_def=resource.partitions_def(*stage.partitioned_by()),
        group_name=resource.prefixed(stage.group),
        description=getdoc(stage),
        metadata=_columns(stage),
        code_version=str(stage.version),
        skippable=True,
    )
    return spec.with_io_manager_key(resource.unique_name("results"))


def _dep(stage: AnyStage, parent: AnyStage, key: dg.AssetKey) -> dg.AssetDep:
    """Dagster matches partitions that share a dimension. It joins two assets in one run if told that all match."""
    own, theirs = stage.partitioned_by(), parent.partitioned_by()
    mapping: dg.PartitionMapping | None = None
    if own == theirs:
        mapping = dg.IdentityPartitionMapping()
    elif set(own).isdisjoint(theirs):
        mapping = dg.AllPartitionMapping()
    return dg.AssetDep(key, partition_mapping=mapping)


def _parents(stage: AnyStage, used: set[AnyStage]) -> set[AnyStage]:
    """Leave out an edge that a longer path implies, unless it shows the checks that stand before a fold's training."""
    direct = used.intersection(declared_upstream(stage))
    implied = {ancestor for parent in direct for ancestor in _ancestors(parent)}
    checked = direct & {ExperimentInputsStage} if stage.per is FoldScope else set()
    return (direct - implied) | checked


@cache
def _ancestors(stage: AnyStage) -> frozenset[AnyStage]:
    return frozenset(one for parent in declared_upstream(stage) for one in (parent, *_ancestors(parent)))


def _columns(stage: AnyStage) -> dict[str, object]:
    """List the columns of its SQL table, or the datasets of its HDF5 file."""
    if not stage.tables:
        columns = [dg.TableColumn(name, *own) for name, own in stage.datasets.items()]
        return {"dagster/column_schema": dg.TableSchema(columns)}
    table = stage.tables[0]
    commented = "score_log" if table == "scores" else table  # A view has no comments of its own.
    declared = "\n".join(schema_scripts()).partition(f"CREATE TABLE {commented} (")[2]
    comments = dict(re.findall(r"^ +(\w+) .*?-- (.*)", declared.partition("\n);")[0], re.MULTILINE))
    columns = [dg.TableColumn(name, kind, comments.get(name)) for name, kind in table_columns()[table].items()]
    return {"dagster/table_name": table, "dagster/column_schema": dg.TableSchema(columns)}
