"""Materialise a study with no daemon: the UI's assets, on the UI's instance, in the graph's order."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

import dagster as dg

from wsi_assets.defs.assets import build_assets
from wsi_assets.defs.events import DATA_VERSION_TAG, data_version
from wsi_assets.defs.liveness import alive, fail_killed_runs
from wsi_assets.defs.partitions import (
    EXPERIMENT_FOLDS,
    RUN_SLIDES,
    SCANS,
    add_partitions,
    range_tags,
    stretches,
    sync_partitions,
)
from wsi_assets.defs.runner import Runner
from wsi_assets.defs.scan_asset import INBOX_TAG
from wsi_assets.operations.publishing import publish
from wsi_assets.operations.reporting import write_report
from wsi_assets.serving.inbox import Inbox
from wsi_assets.serving.inbox_scoring import tell_webhook
from wsi_assets.serving.inventory import Inventory, inventory_when_settled
from wsi_assets.stages.task import Task
from wsi_assets.store.locks import in_use

_QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


def make_and_publish(
    runner: Runner, tasks: Sequence[Task], inboxes: Sequence[Inbox], instance: dg.DagsterInstance
) -> Path:
    """Publish what is done, even after an error. Return the report's front page."""
    plan = runner.plan
    runner.study.remember()
    try:
        _materialise(runner, tasks, inboxes, instance)
    finally:
        publish(plan.study.folder)
    return write_report(plan)


def _materialise(runner: Runner, tasks: Sequence[Task], inboxes: Sequence[Inbox], instance: dg.DagsterInstance) -> None:
    """Make the tasks, drain the inboxes, and record it all in Dagster. Failures are left in `runner.failures`."""
    plan = runner.plan
    partitions_of = defaultdict(set)
    for task in tasks:
        partitions_of[task.asset].add(task.partition)
    assets = build_assets(plan)

    @dg.resource
    def shared_runner(context: dg.InitResourceContext) -> Iterator[Runner]:
        with alive(plan.store, context.run.run_id if context.run else ""):
            yield runner

    def launch(step: dg.AssetsDefinition, tags: dict[str, str]) -> None:
        # Failure says that some partitions failed. The runner knows which, and the rest go on.
        with suppress(dg.Failure):
            resources = {"runner": shared_runner}
            dg.materialize(
                assets, selection=[step], instance=instance, resources=resources, run_config=_QUIET, tags=tags
            )

    with in_use(plan.store), closing(runner):
        fail_killed_runs(plan.store, instance)
        sync_partitions(plan, instance)
        runner.stream_remote_slides(tasks)  # The steps then find that work done, and record it.
        for step in assets:
            due: set[str] = set()
            runner.study.freshness.refresh()
            for key in step.keys:
                due |= _due(runner, instance, key, partitions_of[key.to_user_string()], step)
            for first, last in _ranges(instance, step, due):
                launch(step, range_tags(first, last))
        runner.study.deploy_first_models()
        damaged = _mend_models(runner)
        for inbox in (inbox for inbox in inboxes if inbox.settings.experiment not in damaged):
            found = inventory_when_settled(inbox) if inbox.model else Inventory()
            runner.failures += [f"{inbox.name}: {found.fault}"] if found.fault else []
            if pending := found.pending:
                add_partitions(instance, str(SCANS.name), [first := inbox.partition_of(pending[0])])
                launch(
                    next(step for step in assets if step.partitions_def == SCANS),
                    range_tags(first, first) | {INBOX_TAG: inbox.name},
                )
            else:
                tell_webhook(inbox, runner.notes.append)


def _mend_models(runner: Runner) -> list[str]:
    """Return the experiments whose live model is damaged beyond mending."""
    damaged = []
    for versions in map(runner.study.versions, runner.study.settings.experiments):
        versions.mend()
        if (live := versions.history.live) and (fault := versions.damage().get(live)):
            runner.failures.append(fault)
            damaged.append(versions.name)
    return damaged


def _due(
    runner: Runner, instance: dg.DagsterInstance, key: dg.AssetKey, partitions: set[str], step: dg.AssetsDefinition
) -> set[str]:
    """Return the partitions that can be made now and are not both stored and on Dagster's record."""
    recorded = instance.event_log_storage.get_latest_tags_by_partition(
        key, dg.DagsterEventType.ASSET_MATERIALIZATION, [DATA_VERSION_TAG]
    )
    same_step = {other.path[0] for other in step.keys}
    due = set()
    for partition in partitions:
        tasks = runner.plan.tasks_by_partition[key.to_user_string(), partition]
        if lacking := [task for task in tasks if not runner.is_done(task)]:
            if all(
                need.stage.name in same_step or runner.is_ready(need.task) for task in lacking for need in task.needs
            ):
                due.add(partition)
        elif recorded.get(partition, {}).get(DATA_VERSION_TAG) != data_version(tasks, runner.study.freshness.stored):
            due.add(partition)
    return due


def _ranges(instance: dg.DagsterInstance, step: dg.AssetsDefinition, due: set[str]) -> Iterator[tuple[str, str]]:
    if step.partitions_def == EXPERIMENT_FOLDS:
        # A range over two dimensions is a rectangle, and its folds share the cores.
        folds_of = defaultdict(list)
        for experiment, fold in (partition.split("|") for partition in due):
            folds_of[experiment].append(int(fold))
        for names in stretches(set(folds_of), list(instance.get_dynamic_partitions("experiments"))):
            folds = [fold for name in names for fold in folds_of[name]]
            yield f"{names[0]}|{min(folds)}", f"{names[-1]}|{max(folds)}"
    elif step.partitions_def == RUN_SLIDES:
        for run in sorted({partition.partition("|")[0] for partition in due}):
            yield from (
                (keys[0], keys[-1])
                for keys in stretches(due, [f"{run}|{slide}" for slide in instance.get_dynamic_partitions("slides")])
            )
    elif step.check_specs:
        yield from ((partition, partition) for partition in sorted(due))
    elif isinstance(step.partitions_def, dg.DynamicPartitionsDefinition):
        for keys in stretches(due, list(instance.get_dynamic_partitions(str(step.partitions_def.name)))):
            yield keys[0], keys[-1]
