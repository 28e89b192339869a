"""Make Dagster's record agree with the study: its partitions, materialisations and checks. Nothing is said twice."""

import time
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import product
from typing import Any

import dagster as dg
from filelock import FileLock

from wsi_assets.defs.checks import check_results
from wsi_assets.defs.metadata import shown_score, shown_tasks
from wsi_assets.defs.resources import StudyResource
from wsi_assets.digests import digest
from wsi_assets.drafts import read_cache, write_cache
from wsi_assets.engine.freshness import TaskState
from wsi_assets.engine.layout import is_held
from wsi_assets.grouping import grouped
from wsi_assets.operations.status import present_scores, task_states
from wsi_assets.operations.updating import Outcome, input_faults
from wsi_assets.pipeline.experiment.experiment_inputs import ExperimentInputsStage
from wsi_assets.pipeline.scan.scan_score import ScanScoreStage
from wsi_assets.serving.live_study import LiveStudy

Event = dg.AssetMaterialization | dg.AssetObservation
_VERSION_TAG = "dagster/data_version"
_SCANS = ScanScoreStage.name
_PAGE = 500


class Recorder:
    def __init__(
        self, resource: StudyResource, instance: dg.DagsterInstance, study: LiveStudy, compared: str = ""
    ) -> None:
        self._resource, self._instance, self.study = resource, instance, study
        self.compared = compared
        """A hash of the study and of Dagster's record, as `record_all` last found them."""
        self._versions: dict[str, dict[str, str]] = {}

    def record_all(self, *, within_s: float, is_in_a_run: bool = False) -> list[TaskState]:
        """Record what Dagster lacks, and return how each task stands. What is left in that time waits for the next."""
        study, deadline = self.study, time.monotonic() + within_s
        study.freshness.refresh()
        states = task_states(study, study.plan.tasks, study.inboxes)
        by_asset = grouped((state.task.asset, state) for state in states)
        with self._lock("recording"):
            self.set_partitions()
            is_left_to_a_run = not is_in_a_run and self._resource.is_running()
            assets = study.plan.assets
            settled = {} if is_left_to_a_run else {asset: self._settled(asset, by_asset[asset]) for asset in assets}
            results = [one for asset in assets for one in check_results(self._resource, study, asset, by_asset[asset])]
            if self._is_as_last_time(settled, results):
                return states
            for asset, outcomes in settled.items():
                for event in self._unrecorded(asset, outcomes):
                    self._instance.report_runless_asset_event(event)
                    if time.monotonic() > deadline:
                        break
            report_new(self._instance, results)
        return states

    def set_partitions(self) -> None:
        """Add what the study has gained and drop what it has lost."""
        for dimension, wanted in self.study.plan.partitions.items():
            self._change_partitions(dimension, added=wanted, kept=set(wanted))

    def news(self, outcome: Outcome) -> Iterator[Event]:
        """Yield what Dagster lacks of one outcome. Each event must be stored before the next is asked for."""
        if outcome.asset == _SCANS:
            self._change_partitions("scans", added=[outcome.partition])
            yield from () if outcome.error else self._of_scan(outcome)
        elif not outcome.error and self._is_made(outcome) and not self._is_recorded(outcome):
            yield self.materialisation(outcome)

    def materialisation(self, outcome: Outcome) -> dg.AssetMaterialization:
        if outcome.score:
            shown = shown_score(outcome.score, self.study.store, with_viewer=self._resource.is_own_ui)
        else:
            tasks = self.study.plan.tasks_of_partition(outcome.asset, outcome.partition)
            shown = shown_tasks(tasks, with_viewer=self._resource.is_own_ui)
        key, tags = self._resource.asset_key(outcome.asset), {_VERSION_TAG: self._version(outcome)}
        return dg.AssetMaterialization(key, partition=outcome.partition, metadata=shown, tags=tags)

    def missed_scores(self, outcome: Outcome) -> list[dg.AssetMaterialization]:
        """Return a scan's earlier scores that a kill kept from Dagster."""
        if not (present := outcome.score):
            return []
        known = {*self._recorded_scores(outcome.partition), present.key}
        scores = self.study.scores.of_scan(present.inbox_id, present.scan_id)
        return [self.materialisation(outcome._replace(score=score)) for score in scores if score.key not in known]

    def _is_as_last_time(self, settled: dict[str, list[Outcome]], results: list[dg.AssetCheckResult]) -> bool:
        """A comparison takes a hundred queries, and our own instance mostly gains no event from tick to tick."""
        if not self._resource.is_own_ui:
            return False
        versions = [(one.asset, one.partition, self._version(one)) for own in settled.values() for one in own]
        newest = self._instance.event_log_storage.get_maximum_record_id()
        known = sorted(map(str, self._instance.get_asset_keys()))  # In SQLite, a wipe takes no new id.
        now = digest(versions, repr(results), newest, known)
        last, self.compared = self.compared, now
        return now == last

    def _settled(self, asset: str, states: Sequence[TaskState]) -> list[Outcome]:
        if asset == _SCANS:
            return self._settled_scans(states)
        plan = self.study.plan
        keys = product(*(plan.partitions[dimension] for dimension in plan.assets[asset].partitioned_by()))
        return list(filter(self._is_made, (Outcome(asset, "|".join(parts)) for parts in keys)))

    def _unrecorded(self, asset: str, settled: Sequence[Outcome]) -> Iterator[Event]:
        """A partition that a queued run will make is left to it. One that failed, and has been made since, is told."""
        statuses = None
        if self._instance.get_run_records(limit=1):  # Only a run gives either status, and asking for them is slow.
            statuses = self._instance.get_status_by_partition(
                self._resource.asset_key(asset),
                [outcome.partition for outcome in settled],
                self._resource.partitions_def(*self.study.plan.assets[asset].partitioned_by()),
            )
        for outcome in settled:
            status = (statuses or {}).get(outcome.partition)
            if status == dg.AssetPartitionStatus.FAILED:
                yield from (*self.missed_scores(outcome), self.materialisation(outcome))
            elif status != dg.AssetPartitionStatus.IN_PROGRESS and not self._is_recorded(outcome):
                yield from self.news(outcome)

    def _settled_scans(self, states: Sequence[TaskState]) -> list[Outcome]:
        """A waiting scan is not added, since it may be half copied. One that was tried stays while its file does."""
        if any(is_held(inbox.lock) for inbox in self.study.inboxes):  # Whoever is scoring records their own.
            return []
        scores = {key: score for inbox in self.study.inboxes for key, score in present_scores(inbox).items()}
        waiting = {state.task.partition for state in states if state.is_due}
        self._change_partitions("scans", added=sorted(scores), kept=scores.keys() | waiting)
        return [Outcome(_SCANS, key, score=score) for key, score in scores.items() if key not in waiting]

    def _of_scan(self, outcome: Outcome) -> Iterator[Event]:
        """Each score is one materialisation. One that is back after a rollback, or gains its heatmap, is observed."""
        assert outcome.score
        with self._lock("scores"):
            missed = self.missed_scores(outcome)
            yield from missed
            event = self.materialisation(outcome)
            if outcome.score.key not in self._recorded_scores(outcome.partition):
                yield event
                return
            self._versions.pop(_SCANS, None)
            if missed or not self._is_recorded(outcome):
                yield dg.AssetObservation(
                    event.asset_key, partition=event.partition, metadata=event.metadata, tags=event.tags
                )

    def _is_made(self, outcome: Outcome) -> bool:
        """A partition that the study does not ask for lacks nothing. Inputs that fail a check are never made."""
        tasks = self.study.plan.tasks_of_partition(outcome.asset, outcome.partition)
        if not all(map(self.study.freshness.is_done, tasks)):
            return False
        is_inputs = tasks and outcome.asset == ExperimentInputsStage.name
        return not (is_inputs and input_faults(self.study.plan, outcome.partition))

    def _version(self, outcome: Outcome) -> str:
        """It also changes when an artefact is made again and comes out otherwise."""
        if score := outcome.score:
            return f"{score.key}.{digest(score.heatmap_key, score.first_scan and score.first_scan.fingerprint)[:8]}"
        tasks = self.study.plan.tasks_of_partition(outcome.asset, outcome.partition)
        stored = ((task.artifact.key, self.study.freshness.stored(task.artifact)) for task in tasks)
        return digest(sorted((key, metadata.output if metadata else "") for key, metadata in stored))

    def _is_recorded(self, outcome: Outcome) -> bool:
        if outcome.asset not in self._versions:
            fetches = [self._instance.fetch_materializations, self._instance.fetch_observations]
            events = [event for fetch in fetches for event in self._latest_events(outcome.asset, fetch)]
            self._versions[outcome.asset] = {partition: version for _, partition, version in sorted(events)}
        return self._versions[outcome.asset].get(outcome.partition) == self._version(outcome)

    def _latest_events(self, asset: str, fetch: Any) -> list[tuple[int, str, str]]:
        """Return each partition's last event. Events hold pictures, so what was read is kept in the store."""
        key = self._resource.asset_key(asset)
        newest = fetch(key, 1).records
        if not newest:
            return []
        first, last = fetch(key, 1, ascending=True).records[0], newest[0]
        file = self.study.store / "dagster" / f"{digest(asset, first.timestamp)}.json"  # Another instance has its own.
        latest = read_cache(file)
        read_up_to = max((storage_id for storage_id, _ in latest.values()), default=0)
        if read_up_to > last.storage_id:  # The history was restored from a backup.
            latest, read_up_to = {}, 0
        while read_up_to < last.storage_id:
            page = fetch(dg.AssetRecordsFilter(key, after_storage_id=read_up_to), _PAGE, ascending=True).records
            latest |= {str(one.partition_key): (one.storage_id, _version_in(one)) for one in page}
            read_up_to = page[-1].storage_id if page else last.storage_id
            write_cache(file, latest, flush=False)
        return [(storage_id, partition, version) for partition, (storage_id, version) in latest.items()]

    def _recorded_scores(self, partition: str) -> set[str]:
        of_scan = dg.AssetRecordsFilter(self._resource.asset_key(_SCANS), asset_partitions=[partition])
        records = self._instance.fetch_materializations(of_scan, _PAGE).records
        return {_version_in(record).partition(".")[0] for record in records}

    def _change_partitions(self, dimension: str, *, added: Sequence[str], kept: set[str] | None = None) -> None:
        name = self._resource.unique_name(dimension)
        with self._lock("partitions"):  # Dagster looks and then inserts, so one of two that add a key would fail.
            existing = set() if kept is None else set(self._instance.get_dynamic_partitions(name))
            if new := [key for key in added if key not in existing]:
                self._instance.add_dynamic_partitions(name, new)
            for key in existing.difference(kept or ()):
                self._instance.delete_dynamic_partition(name, key)

    def _lock(self, name: str) -> FileLock:
        return FileLock(self.study.store / "locks" / f"dagster.{name}.lock")


def data_version(event: Event) -> str:
    """An output's tag is that of its whole range, so each of its partitions has its own among the metadata."""
    own = event.metadata.get("data_version")
    return str(own.value) if own else (event.tags or {}).get(_VERSION_TAG, "")


def _version_in(record: dg.EventLogRecord) -> str:
    event = record.asset_materialization or record.asset_observation
    return data_version(event) if event else ""


def report_new(instance: dg.DagsterInstance, results: Iterable[dg.AssetCheckResult]) -> None:
    """Record the results that the UI does not show, and that no run under way is about to give."""
    latest_materialisation = cache(instance.get_latest_materialization_event)
    for result in results:
        assert result.asset_key
        evaluation = dg.AssetCheckEvaluation(
            asset_key=result.asset_key,
            check_name=str(result.check_name),
            passed=result.passed,
            description=result.description,
            severity=result.severity,
            metadata=result.metadata,
        )
        last = instance.get_latest_asset_check_evaluation_record(evaluation.asset_check_key)
        run = instance.get_run_by_id(last.run_id) if last and last.run_id else None
        if run and not run.is_finished:
            continue
        shown = last and last.evaluation  # One that a run only planned is of another type.
        if last and isinstance(shown, dg.AssetCheckEvaluation) and _gist(shown) == _gist(evaluation):
            # The UI shows a result only while it is of the latest materialisation.
            made = latest_materialisation(result.asset_key)
            if made is None or made.run_id == last.run_id or made.timestamp < last.create_timestamp:
                continue
        instance.report_runless_asset_event(evaluation)


def _gist(evaluation: dg.AssetCheckEvaluation) -> object:
    return evaluation.passed, evaluation.description, evaluation.severity, evaluation.metadata
