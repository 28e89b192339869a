"""Make Dagster's record agree with the study. It makes nothing, and says nothing twice."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import dagster as dg
from filelock import FileLock

from wsi_assets.defs.checks import INPUTS, blocking_fault, input_results, overlap_results
from wsi_assets.defs.evaluations import CheckResult, report_new
from wsi_assets.defs.events import materialisation, recorded_versions, version_of
from wsi_assets.defs.graph import Asset, assets_of
from wsi_assets.defs.liveness import UNFINISHED
from wsi_assets.defs.marks import SCAN_SCORE, mark_fault, mark_freshness
from wsi_assets.defs.notices import notices
from wsi_assets.defs.partitions import partition_keys, sync_partitions, sync_scans
from wsi_assets.defs.score_events import score_events, shown_versions
from wsi_assets.digests import digest
from wsi_assets.drafts import read_cache, write_cache
from wsi_assets.engine.freshness import TaskState
from wsi_assets.engine.layout import is_held, store_of
from wsi_assets.engine.runner import Outcome
from wsi_assets.errors import PatientOverlapError, WsiAssetsError
from wsi_assets.operations.opening import open_valid_study
from wsi_assets.operations.status import present_scores, task_states
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.serving.live_study import LiveStudy

_RECORDING_S = 15
"""A sensor's tick must end. The partitions that are left wait for the next one."""


class Mirrored(NamedTuple):
    study: LiveStudy
    states: list[TaskState]
    look_s: float
    """The CPU time that it takes even when nothing has changed."""


class _Truth(NamedTuple):
    """What Dagster should show of one asset."""

    key: dg.AssetKey
    settled: list[tuple[Outcome, str]]
    """The partitions that lack nothing, with their data versions."""
    results: list[CheckResult]


def mirror(study_folder: Path, instance: dg.DagsterInstance, shown: Sequence[Asset]) -> Mirrored:
    """Whatever is wrong with the study is marked on the assets that the UI has loaded, and then raised."""
    started = time.thread_time()
    with FileLock(Path(instance.root_directory, "mirror.lock")):
        try:
            study = open_valid_study(study_folder, only_looking=True)
            states = task_states(study, study.plan.tasks, study.inboxes)
        except WsiAssetsError as fault:
            _report_fault(study_folder, instance, shown, fault)
            raise
        sync_partitions(study.plan, instance)
        by_asset = defaultdict(list)
        for task_state in states:
            by_asset[task_state.task.asset].append(task_state)
        truths = [_truth(study, instance, asset, by_asset[asset.name]) for asset in assets_of(study.plan)]
        # Asking Dagster what it has costs more than the plan does, so that waits until either side has changed.
        state, noted = {"state": _state(instance, truths)}, Path(instance.root_directory, "mirrored.json")
        look_s = time.thread_time() - started
        if read_cache(noted) != state:
            _record(instance, truths, study)
            write_cache(noted, state)
    return Mirrored(study, states, look_s)


def _truth(study: LiveStudy, instance: dg.DagsterInstance, asset: Asset, states: Sequence[TaskState]) -> _Truth:
    key = asset.spec.key
    settled = _scored(study, instance, states) if key == SCAN_SCORE else _made(study, instance, asset)
    versions = [(outcome, version_of(outcome, study.freshness.stored)) for outcome in settled]
    return _Truth(key, versions, list(_results(study, instance, key, states)))


def _state(instance: dg.DagsterInstance, truths: Sequence[_Truth]) -> str:
    ours = [([(outcome.partition, own) for outcome, own in one.settled], repr(one.results)) for one in truths]
    unfinished = instance.get_runs_count(dg.RunsFilter(statuses=UNFINISHED))
    return digest(ours, instance.event_log_storage.get_maximum_record_id(), unfinished)


def _record(instance: dg.DagsterInstance, truths: Sequence[_Truth], study: LiveStudy) -> None:
    deadline = time.monotonic() + _RECORDING_S
    for truth in truths:
        for outcome, has_failed in _unrecorded(instance, truth):
            if outcome.score:
                for event in score_events(instance, study, outcome, again=has_failed):
                    instance.report_runless_asset_event(event)
            else:
                instance.report_runless_asset_event(materialisation(truth.key, outcome, study.store))
            if time.monotonic() > deadline:
                break
        report_new(instance, truth.results, study.store)


def _made(study: LiveStudy, instance: dg.DagsterInstance, asset: Asset) -> Iterator[Outcome]:
    """Yield the partitions that lack nothing, those that the study does not ask for included."""
    for partition in partition_keys(asset.stage.partitioned_by(), instance):
        tasks = study.plan.tasks_by_partition.get((asset.name, partition), [])
        if all(map(study.freshness.is_done, tasks)) and not (
            tasks and asset.spec.key == INPUTS and blocking_fault(study.plan, partition)
        ):
            yield Outcome(partition, tasks)


def _scored(study: LiveStudy, instance: dg.DagsterInstance, states: Sequence[TaskState]) -> Iterator[Outcome]:
    if any(is_held(inbox.lock) for inbox in study.inboxes):  # That run records its own.
        return
    existing = set(partition_keys(("scans",), instance))  # First: a run adds a scan's only once its score is recorded.
    scores = {partition: score for inbox in study.inboxes for partition, score in present_scores(inbox).items()}
    waiting = {task_state.task.partition for task_state in states if task_state.is_due}
    sync_scans(instance, existing, scored=scores.keys(), waiting=waiting)
    yield from (Outcome(partition, [], score=score) for partition, score in scores.items() if partition not in waiting)


def _unrecorded(instance: dg.DagsterInstance, truth: _Truth) -> list[tuple[Outcome, bool]]:
    """Return those that Dagster lacks or has otherwise, and whether as failed. A run under way records its own."""
    log = instance.event_log_storage
    attempts = log.get_latest_asset_partition_materialization_attempts_without_materializations(truth.key)
    runs = {run_id: instance.get_run_by_id(run_id) for run_id in {run_id for run_id, _ in attempts.values()}}
    if any(run and not run.is_finished for run in runs.values()):
        return []
    recorded = shown_versions(instance) if truth.key == SCAN_SCORE else recorded_versions(instance, truth.key)
    failed_runs = {run_id for run_id, run in runs.items() if run and run.status == dg.DagsterRunStatus.FAILURE}
    failed = {partition for partition, (run_id, _) in attempts.items() if run_id in failed_runs}
    return [
        (outcome, outcome.partition in failed)
        for outcome, version in truth.settled
        if outcome.partition in failed or recorded.get(outcome.partition) != version
    ]


def _results(
    study: LiveStudy, instance: dg.DagsterInstance, key: dg.AssetKey, states: Sequence[TaskState]
) -> Iterator[CheckResult]:
    yield mark_freshness(instance, key, states)
    yield from notices(study, key, states)
    if key == INPUTS:
        made = {task_state.task.partition for task_state in states if not task_state.is_due}
        for experiment in sorted(made):
            yield from input_results(study.plan, experiment)
        yield from (result for result in overlap_results(study.plan) if result.partition not in made)


def _report_fault(folder: Path, instance: dg.DagsterInstance, shown: Sequence[Asset], fault: WsiAssetsError) -> None:
    results: list[CheckResult] = []
    if isinstance(fault, PatientOverlapError):
        results += overlap_results(Plan.of(folder))
    results += [mark_fault(instance, asset.spec.key, fault) for asset in shown]
    report_new(instance, results, store_of(folder))
