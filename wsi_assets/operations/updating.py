"""Bring a study up to date. The command line, the notebook and Dagster all call this, and only show what it yields."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple, Self

from filelock import FileLock

from wsi_assets.engine.cluster import cluster_of
from wsi_assets.engine.layout import in_use
from wsi_assets.engine.queries import require_own_database
from wsi_assets.engine.records import audit
from wsi_assets.engine.runner import Progress, Runner, fetch_ahead
from wsi_assets.engine.stage import Output
from wsi_assets.engine.task import Task
from wsi_assets.engine.workers import Workers, ended
from wsi_assets.errors import StudyError, WsiAssetsError, describe, some_of
from wsi_assets.operations.opening import open_valid_study
from wsi_assets.operations.publishing import front_page, publish_planned, publish_scans, write_report
from wsi_assets.operations.status import choose_tasks
from wsi_assets.pipeline.experiment.experiment_inputs import CHECKS, ExperimentInputsStage, read_inputs
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.pipeline.slide.slide_map import SlideMapStage
from wsi_assets.serving.inbox import Arrived, Inbox
from wsi_assets.serving.inbox_scoring import complete_score, score_in_shadow, score_scan
from wsi_assets.serving.inventory import Inventory, inventory_when_settled, take_inventory
from wsi_assets.serving.live_study import LiveStudy
from wsi_assets.serving.score_log import Score
from wsi_assets.serving.webhook import tell_webhook

_LOOK_AGAIN_S = 3
_WORK_PER_LOOK = 4
"""Where thousands wait, a look takes long. It then scores for so many times as long before the next."""


class Outcome(NamedTuple):
    """What became of one partition of an asset."""

    asset: str
    partition: str
    error: BaseException | None = None
    score: Score | None = None


class Update:
    """Some of a study's tasks and inboxes, and the workers that bring them up to date."""

    def __init__(
        self,
        study: LiveStudy,
        tasks: Sequence[Task] = (),
        inboxes: Sequence[Inbox] = (),
        *,
        redo: Collection[Task] = (),
        on_progress: Progress = lambda *_: None,
        workers: Workers | None = None,
    ) -> None:
        self.study, self.tasks, self.inboxes = study, tasks, inboxes
        self._workers, self._show = workers or Workers(), on_progress
        cluster = cluster_of(study.settings.compute, study.store, self._workers)
        self.runner = Runner(self._workers, study.freshness, on_progress, redo=redo, cluster=cluster)
        self.scores: list[Score] = []
        self.notes: list[str] = []
        self._faults_of_inboxes: list[str] = []
        self._failed_shadows: set[str] = set()

    @classmethod
    def of(cls, path: Path, names: Collection[str], redo: str | None, on_progress: Progress = lambda *_: None) -> Self:
        """Plan what `run` would do. Everything is published, so everything must be right before any work."""
        study = open_valid_study(path)
        chosen, tasks, inboxes = choose_tasks(study, names, redo)
        if redo:
            study.remember()
            audit(study.store, "redo", redo, f"It was asked for again, for {some_of(names) or 'the whole study'}.")
        return cls(study, tasks, inboxes, redo=chosen, on_progress=on_progress)

    @property
    def undone(self) -> list[Task]:
        return [task for task in self.tasks if not self.runner.is_done(task)]

    @property
    def failures(self) -> list[str]:
        of_tasks = [f"{task.asset} of {task.subject}. {describe(error)}" for task, error in self.runner.failed]
        return [*of_tasks, *self._faults_of_inboxes]

    def run(self) -> Iterator[Outcome]:
        """Make the tasks, score the inboxes and write the report. What is done is published even after an error."""
        front_page(self.study.plan)  # These may refuse, and should before the work.
        require_own_database(self.study.settings.folder)
        for choice in {task.device for task in self.undone}:
            self._workers.survey(choice)  # So may a GPU that was asked for.
        try:
            with in_use(self.study.store), closing(self.runner):
                yield from self.make()
                self.study.deploy_first_models()
                yield from self._score_inboxes()
        finally:
            publish_planned(self.study)
        write_report(self.study.plan)

    def make(self) -> Iterator[Outcome]:
        """Make the tasks, and yield each partition as soon as it is settled. Unsound inputs stop all that follows."""
        self.study.remember()
        inputs = (task.stage for task in self.tasks if isinstance(task.stage, ExperimentInputsStage))
        searches = dict.fromkeys(search.task for stage in inputs for search in stage.searches)
        self.tasks = [*(task for task in searches if task not in self.tasks), *self.tasks]  # Dagster picks only assets.
        first, _ = _through(SlideMapStage, self.tasks)
        yield from self._by_partition(first)
        if first and self.study.plan.look_alikes.take_found(self.study.plan.tasks, self.study.freshness):
            self._split_again()
        tried, refusals = {task.artifact.key for task in first}, []
        left = [task for task in self.tasks if task.artifact.key not in tried]
        checked, rest = _through(ExperimentInputsStage, left)
        for outcome in self._by_partition(checked):
            is_checked = outcome.asset == ExperimentInputsStage.name and not outcome.error
            if is_checked and (faults := input_faults(self.study.plan, outcome.partition)):
                refusals.append(StudyError(f"[experiments.{outcome.partition}] {next(iter(faults.values()))}"))
                yield outcome._replace(error=refusals[-1])
            else:
                yield outcome
        if refusals:
            raise refusals[0]
        yield from self._by_partition(rest)

    def _split_again(self) -> None:
        """Plan the same partitions anew, now that other look-alikes are known."""
        plan, places = self.study.plan, {(task.asset, task.partition) for task in self.tasks}
        unwanted = {task.artifact.key for task in plan.tasks} - {task.artifact.key for task in self.tasks}
        plan.split_again()
        wanted = (task for task in plan.tasks if task.artifact.key not in unwanted)
        self.tasks = [task for task in wanted if (task.asset, task.partition) in places]

    def score(
        self, inbox: Inbox, is_wanted: Callable[[Arrived], bool], look: Callable[[Inbox], Inventory] = take_inventory
    ) -> Iterator[Outcome]:
        """Try each wanted scan once, until nothing waits: new ones first, and each published as it is done."""
        tried: set[tuple[str, str]] = set()
        is_listening = True

        def show(total: int, share: float) -> None:
            self._show(f"scores in {inbox.name}", len(tried) + share, total)

        with FileLock(inbox.lock):
            while True:
                started, found = time.monotonic(), look(inbox)
                untried = (scan for scan in found.pending if (scan.partition, scan.file.fingerprint) not in tried)
                if not (waiting := list(filter(is_wanted, untried))):
                    self._score_in_shadow(filter(is_wanted, found.unshadowed))
                    return
                self.study.remember(mending=False)  # The first scans' files too.
                next_look = time.monotonic() + max(_LOOK_AGAIN_S, _WORK_PER_LOOK * (time.monotonic() - started))
                on_progress = partial(show, len(tried) + len(waiting))
                incomplete, scored = {scan.partition for scan in found.incomplete}, []
                for position, scan in enumerate(waiting):
                    fetch_ahead([one.file for one in waiting[position : position + 2]])
                    outcome = self._score_scan(scan, on_progress, is_scored=scan.partition in incomplete)
                    tried.add((scan.partition, scan.file.fingerprint))
                    scored += [] if outcome.error or scan.partition in incomplete else [scan]
                    yield outcome
                    if time.monotonic() > next_look:
                        break
                publish_scans(self.study, inbox)
                is_listening = is_listening and tell_webhook(inbox)  # A dead one must not slow every scan.
                self._score_in_shadow(scored)  # Last, so that no score waits for its shadow.

    def _by_partition(self, tasks: Sequence[Task]) -> Iterator[Outcome]:
        left = Counter((task.asset, task.partition) for task in tasks)
        for task, error in self.runner.make(tasks):
            place = task.asset, task.partition
            left[place] -= 1
            if left[place] == 0 or (error and left[place] > 0):
                left[place] = 0
                yield from [Outcome(*place, error)] if task.stage.is_asset else ()

    def _score_inboxes(self) -> Iterator[Outcome]:
        damaged = set()
        for versions in map(self.study.versions, self.study.settings.experiments):
            if (live := versions.history.live) and (fault := versions.mend().get(live)):
                self._faults_of_inboxes.append(fault)
                damaged.add(versions.name)
        for inbox in (inbox for inbox in self.inboxes if inbox.settings.experiment not in damaged):
            found = inventory_when_settled(inbox) if inbox.model else Inventory()
            if found.fault:
                self._faults_of_inboxes.append(f"{inbox.name}: {found.fault}")
            if not found.pending:
                tell_webhook(inbox)
            if found.pending or found.unshadowed:
                yield from self.score(inbox, lambda _: True)  # Someone who asks for a run wants any retry now.

    def _score_scan(self, scan: Arrived, on_progress: Callable[[float], None], *, is_scored: bool) -> Outcome:
        score, failure = scan.score, None
        try:
            if is_scored:
                complete_score(scan, self._workers)
                self.notes.append(f"{scan.inbox.name}: made the heatmap or comparison that {scan.scan_id} lacked.")
            else:
                score = score_scan(scan, self._workers, on_progress)
                self.scores.append(score)
        except WsiAssetsError as error:
            failure = error
            self.runner.failed.append((scan.task, error))
            ended(scan.task, error)
        recorded = scan.inbox.log.of(scan.inbox.id)[score.key] if score else None  # With what it has just gained.
        return Outcome(scan.task.asset, scan.partition, failure, recorded)

    def _score_in_shadow(self, scans: Iterable[Arrived]) -> None:
        for scan in (scan for scan in scans if scan.partition not in self._failed_shadows):
            try:
                score_in_shadow(scan, self._workers)
            except WsiAssetsError as error:
                self._failed_shadows.add(scan.partition)
                self.notes.append(f"{scan.inbox.name}: the training that waits could not score {scan.scan_id}. {error}")


def _through(stage: type, tasks: Sequence[Task]) -> tuple[Sequence[Task], Sequence[Task]]:
    """Cut the tasks after the last one of this stage."""
    end = max((at + 1 for at, task in enumerate(tasks) if isinstance(task.stage, stage)), default=0)
    return tasks[:end], tasks[end:]


def input_faults(plan: Plan, experiment: str) -> dict[str, str]:
    """Return, by check, why nothing may train on the experiment's inputs. They must be stored."""
    inputs = plan.experiment(experiment).output(ExperimentInputsStage.of)
    return _faults_of(Output(inputs.stage, inputs.artifact), inputs.metadata().output)


@lru_cache(maxsize=1024)  # A sensor asks at every tick.
def _faults_of(inputs: Output[ExperimentInputsStage], _content: str) -> dict[str, str]:
    rows = read_inputs(inputs)
    return {check.__name__: fault for check in CHECKS if (fault := check(rows))}
