"""Materialise a study with no daemon: the UI's assets, on the UI's instance, in the graph's order."""

import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

import dagster as dg

from wsi_assets.defs.assets import build_step
from wsi_assets.defs.events import QUIET, PartlyFailedError, recorded_versions, version_of
from wsi_assets.defs.graph import Asset, assets_of
from wsi_assets.defs.liveness import alive, cancel_if_unfinished, fail_killed_runs
from wsi_assets.defs.marks import SCAN_SCORE
from wsi_assets.defs.partitions import EXPERIMENT_FOLDS, RUN_SLIDES, range_tags, stretches, sync_partitions
from wsi_assets.defs.scan_asset import INBOX_TAG
from wsi_assets.defs.sqlite_storage import keeping_open
from wsi_assets.engine.layout import in_use
from wsi_assets.engine.runner import Outcome, Runner
from wsi_assets.engine.task import Task
from wsi_assets.operations.publishing import publish_planned, write_report
from wsi_assets.serving.inbox import Inbox
from wsi_assets.serving.inbox_scoring import tell_webhook
from wsi_assets.serving.inventory import Inventory, inventory_when_settled

Terminated = dg.DagsterExecutionInterruptedError
"""What Dagster makes of SIGTERM."""


def make_and_publish(
    runner: Runner, tasks: Sequence[Task], inboxes: Sequence[Inbox], instance: dg.DagsterInstance
) -> Path:
    """Publish what is done, even after an error. Return the report's front page."""
    plan = runner.plan
    runner.study.remember()
    try:
        _materialise(runner, tasks, inboxes, instance)
    finally:
        publish_planned(runner.study)
    return write_report(plan)


def _materialise(runner: Runner, tasks: Sequence[Task], inboxes: Sequence[Inbox], instance: dg.DagsterInstance) -> None:
    """Make the tasks, drain the inboxes, and record it all in Dagster. Failures are left in `runner.failures`."""
    plan = runner.plan
    partitions_of = defaultdict(set)
    for task in tasks:
        partitions_of[task.asset].add(task.partition)
    assets = {asset.spec.key: asset for asset in assets_of(plan)}
    with in_use(plan.store), closing(runner), keeping_open():
        fail_killed_runs(plan.store, instance)
        sync_partitions(plan, instance)
        runner.stream_remote_slides(tasks)  # The runs then find that work done, and record it.
        for asset in assets.values():
            runner.study.freshness.refresh()
            for first, last in _ranges(instance, asset, _due(runner, instance, asset, partitions_of[asset.name])):
                _launch(runner, instance, asset, range_tags(first, last))
        runner.study.deploy_first_models()
        damaged = _mend_models(runner)
        for inbox in (inbox for inbox in inboxes if inbox.settings.experiment not in damaged):
            found = inventory_when_settled(inbox) if inbox.model else Inventory()
            runner.failures += [f"{inbox.name}: {found.fault}"] if found.fault else []
            if found.pending:
                _launch(runner, instance, assets[SCAN_SCORE], {INBOX_TAG: inbox.name})
            else:
                tell_webhook(inbox)


def _launch(runner: Runner, instance: dg.DagsterInstance, asset: Asset, tags: dict[str, str]) -> None:
    """The UI lists a run of Dagster's implicit job by the assets that it selects."""
    run_id = str(uuid.uuid4())
    resources = {"runner": dg.ResourceDefinition.hardcoded_resource(runner)}
    definitions = dg.Definitions(assets=[build_step([asset], for_the_ui=False)], resources=resources)
    try:
        # The runner knows which partitions failed, and the rest go on.
        with suppress(PartlyFailedError), alive(runner.plan.store, run_id):
            definitions.resolve_implicit_global_asset_job_def().execute_in_process(
                QUIET, instance, asset_selection=[asset.spec.key], tags=tags, run_id=run_id
            )
    except (KeyboardInterrupt, dg.DagsterExecutionInterruptedError):
        cancel_if_unfinished(instance, run_id)
        raise


def _mend_models(runner: Runner) -> list[str]:
    """Return the experiments whose live model is damaged beyond mending."""
    damaged = []
    for versions in map(runner.study.versions, runner.study.settings.experiments):
        if (live := versions.history.live) and (fault := versions.mend().get(live)):
            runner.failures.append(fault)
            damaged.append(versions.name)
    return damaged


def _due(runner: Runner, instance: dg.DagsterInstance, asset: Asset, partitions: set[str]) -> set[str]:
    """Return the partitions that can be made now and are not both stored and on Dagster's record."""
    recorded, due = recorded_versions(instance, asset.spec.key), set()
    for partition in partitions:
        tasks = runner.plan.tasks_by_partition[asset.name, partition]
        if lacking := [task for task in tasks if not runner.is_done(task)]:
            if all(runner.is_ready(need.task) for task in lacking for need in task.needs):
                due.add(partition)
        elif recorded.get(partition) != version_of(Outcome(partition, tasks), runner.study.freshness.stored):
            due.add(partition)
    return due


def _ranges(instance: dg.DagsterInstance, asset: Asset, due: set[str]) -> Iterator[tuple[str, str]]:
    partitions = asset.spec.partitions_def
    if partitions == EXPERIMENT_FOLDS:
        # A range over two dimensions is a rectangle, and its folds share the cores.
        folds_of = defaultdict(list)
        for experiment, fold in (partition.split("|") for partition in due):
            folds_of[experiment].append(int(fold))
        for names in stretches(set(folds_of), list(instance.get_dynamic_partitions("experiments"))):
            folds = [fold for name in names for fold in folds_of[name]]
            yield f"{names[0]}|{min(folds)}", f"{names[-1]}|{max(folds)}"
    elif partitions == RUN_SLIDES:
        for run in sorted({partition.partition("|")[0] for partition in due}):
            yield from (
                (keys[0], keys[-1])
                for keys in stretches(due, [f"{run}|{slide}" for slide in instance.get_dynamic_partitions("slides")])
            )
    elif isinstance(partitions, dg.DynamicPartitionsDefinition):
        for keys in stretches(due, list(instance.get_dynamic_partitions(str(partitions.name)))):
            yield keys[0], keys[-1]
