"""One Dagster run: make its assets' partitions, give its checks' results, and publish."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

import dagster as dg

from wsi_assets.defs.checks import INPUTS, blocking_fault, input_results, overlap_results
from wsi_assets.defs.evaluations import CheckResult
from wsi_assets.defs.events import Event, materialisation, raise_if_any
from wsi_assets.defs.graph import Asset
from wsi_assets.defs.marks import SCAN_SCORE, UP_TO_DATE, mark_fault, mark_freshness
from wsi_assets.defs.notices import notices
from wsi_assets.defs.scan_asset import scan_outcomes
from wsi_assets.defs.score_events import score_events
from wsi_assets.engine.runner import Outcome, Runner
from wsi_assets.errors import StudyError, describe
from wsi_assets.operations.opening import open_live_study
from wsi_assets.operations.publishing import is_published, publish_planned, write_report
from wsi_assets.operations.status import task_states

_NOT_CHECKED = "It has no inputs to check until the study is mended."


class Making:
    def __init__(
        self,
        context: dg.OpExecutionContext,
        runner: Runner,
        graph: Sequence[Asset],
        selected: Collection[dg.AssetKey | dg.AssetCheckKey],
    ) -> None:
        self._context, self._runner, self._graph = context, runner, graph
        self._assets = [asset for asset in graph if asset.spec.key in selected]
        self._checks = {key for key in selected if isinstance(key, dg.AssetCheckKey)}
        has_partitions = context.has_partition_key or context.has_partition_key_range
        self._partitions = sorted(context.partition_keys) if has_partitions else []
        self._failures: list[str] = []
        self._failed: dict[dg.AssetKey, set[str]] = defaultdict(set)
        self._unsound: list[str] = []

    def events(self) -> Iterator[Event]:
        try:
            yield from self._make()
            yield from self._evaluations(self._results())
        except StudyError as fault:
            yield from self._evaluations(self._results_despite(fault))
            raise
        if self._runner.publishes:
            self._publish()
        if self._unsound:
            raise StudyError(self._unsound[0])
        raise_if_any(self._failures)

    def _make(self) -> Iterator[Event]:
        runner = self._runner
        if len(self._assets) > 1:
            wanted = ((asset.name, partition) for asset in self._assets for partition in self._partitions)
            runner.study.remember()
            runner.stream_remote_slides(task for one in wanted for task in runner.plan.tasks_by_partition.get(one, []))
        for asset in self._assets:
            failed = self._failed[key := asset.spec.key]
            failed.update(*(self._failed[dep.asset_key] for dep in asset.spec.deps))
            for outcome in self._outcomes(asset, [one for one in self._partitions if one not in failed]):
                if error := outcome.error:
                    self._context.log.error("%s of %s: %s", asset.name, outcome.partition, describe(error))
                    self._failures.append(f"{outcome.partition}: {describe(error)}")
                    failed.add(outcome.partition)
                elif outcome.score:
                    yield from score_events(self._context.instance, runner.study, outcome, again=bool(self._partitions))
                else:
                    yield materialisation(key, outcome, runner.plan.store)

    def _outcomes(self, asset: Asset, partitions: Sequence[str]) -> Iterator[Outcome]:
        if asset.spec.key == SCAN_SCORE:
            yield from scan_outcomes(self._context, self._runner, partitions)
            return
        for outcome in self._runner.bring_up_to_date(asset.name, partitions):
            # A backfill goes on from any partition that was materialised, whatever its checks said.
            is_checked = asset.spec.key == INPUTS and outcome.tasks and not outcome.error
            if is_checked and (fault := blocking_fault(self._runner.plan, outcome.partition)):
                self._unsound.append(message := f"[experiments.{outcome.partition}] {fault}")
                yield outcome._replace(error=StudyError(message))
            else:
                yield outcome

    def _results(self) -> Iterator[CheckResult]:
        study, instance = self._runner.study, self._context.instance
        study.freshness.refresh()
        if any(check.asset_key == INPUTS for check in self._checks):
            for experiment in self._partitions or study.settings.experiments:
                tasks = study.plan.tasks_by_partition.get((INPUTS.to_user_string(), experiment))
                yield from input_results(study.plan, experiment) if tasks and study.freshness.current(tasks[0]) else ()
        for asset in sorted({check.asset_key for check in self._checks}):
            if asset == SCAN_SCORE:  # A file that is being copied is not read in full.
                look = open_live_study(study.settings.folder, only_looking=True)
                states = task_states(look, [], look.inboxes)
            elif asset != INPUTS or dg.AssetCheckKey(asset, UP_TO_DATE) in self._checks:
                tasks = [task for task in study.plan.tasks if task.asset == asset.to_user_string()]
                look, states = study, task_states(study, tasks, [])
            else:
                continue
            yield mark_freshness(instance, asset, states)
            yield from notices(look, asset, states)

    def _results_despite(self, fault: StudyError) -> Iterator[CheckResult]:
        """A check that gets no result in a failed run reads as failed, with no reason."""
        known = {(result.key, result.partition): result for result in overlap_results(self._runner.plan)}
        for check in sorted(self._checks):
            if check.name == UP_TO_DATE:
                yield mark_fault(self._context.instance, check.asset_key, fault)
            elif check.asset_key == INPUTS:
                for experiment in self._partitions:
                    unchecked = CheckResult(key=check, partition=experiment, passed=True, description=_NOT_CHECKED)
                    yield known.get((check, experiment), unchecked)

    def _evaluations(self, results: Iterable[CheckResult]) -> Iterator[Event]:
        return (result.evaluation(self._context.instance) for result in results if result.key in self._checks)

    def _publish(self) -> None:
        """Leave the database alone if this run has nothing to add. Scores are published as they come."""
        runner = self._runner
        if made := [asset for asset in self._assets if asset.spec.key != SCAN_SCORE]:
            parents = {dep.asset_key for _, spec in self._graph for dep in spec.deps}
            ends_graph = any(stage.tables and spec.key not in parents for stage, spec in made)
            if runner.made or ends_graph or not is_published(runner.study):
                publish_planned(runner.study)
            if ends_graph:
                write_report(runner.plan)
        elif runner.scores:
            write_report(runner.plan)
