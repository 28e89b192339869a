"""The resource through which asset bodies reach the study and the workers."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from wsi_assets.engine.cluster import Cluster
from wsi_assets.engine.streaming import SlideTasks, stream, tasks_by_remote_slide
from wsi_assets.engine.task import Task
from wsi_assets.engine.workers import Workers
from wsi_assets.errors import StudyError, WsiAssetsError, describe, some_of
from wsi_assets.serving.inbox import Inbox
from wsi_assets.serving.inventory import Inventory, take_inventory
from wsi_assets.serving.live_study import LiveStudy
from wsi_assets.serving.score_log import Score

Progress = Callable[[str, float, int], None]
"""Takes an asset, how many of its tasks are done, and how many there are."""


class Outcome(NamedTuple):
    partition: str
    tasks: list[Task]
    error: BaseException | None = None
    score: Score | None = None


class Runner:
    """One study and one set of workers, for a run from the UI or for the whole of `wsi-assets run`."""

    def __init__(
        self,
        study: LiveStudy,
        *,
        publishes: bool,
        on_progress: Progress = lambda *_: None,
        redo: Collection[Task] = (),
        workers: Workers | None = None,
        look: Callable[[Inbox], Inventory] = take_inventory,
    ) -> None:
        self.study, self.plan = study, study.plan
        self.publishes = publishes
        """Whether each run ends by publishing. `run` publishes once, at its end."""
        self.workers = workers or Workers()
        self.look = look
        compute = study.settings.compute
        self.cluster = Cluster(compute.scheduler, self.workers, compute.device) if compute.scheduler else None
        self.made: list[Task] = []
        self.scores: list[Score] = []
        self.failures: list[str] = []
        self.notes: list[str] = []
        self.show = on_progress
        self._redo = {task.artifact.key for task in redo}
        self._failed_streaming: dict[str, BaseException] = {}

    def close(self) -> None:
        self.workers.close()
        if self.cluster:
            self.cluster.close()

    def is_done(self, task: Task) -> bool:
        return task.artifact.key not in self._redo and self.study.freshness.is_done(task)

    def is_ready(self, task: Task) -> bool:
        """Tell whether later tasks may read it."""
        return task.artifact.key not in self._redo and self.study.freshness.current(task) is not None

    def note_failure(self, task: Task, error: BaseException) -> None:
        self.failures.append(f"{task.asset} of {task.subject}. {describe(error)}")

    def stream_remote_slides(self, tasks: Iterable[Task]) -> None:
        """Make what the tasks need of each remote slide while it is in the scratch."""
        untried = (task for task in tasks if task.artifact.key not in self._failed_streaming)
        chains = [
            SlideTasks(slide, list(map(self._as_asked, own)))
            for slide, own in tasks_by_remote_slide(untried, self.is_done)
        ]
        if not chains:
            return
        totals, done = Counter(task.asset for chain in chains for task in chain.tasks), Counter[str]()
        for task, error in self.cluster.stream(chains) if self.cluster else stream(chains, self.workers):
            self._record(task, error)
            if error:
                self._failed_streaming[task.artifact.key] = error
            done[task.asset] += 1
            self.show(task.asset, done[task.asset], totals[task.asset])

    def bring_up_to_date(self, asset: str, partitions: Sequence[str]) -> Iterator[Outcome]:
        """Make what the partitions lack, and yield each partition as soon as it is settled."""
        wanted = {key: self.plan.tasks_by_partition.get((asset, key), []) for key in partitions}
        self.study.remember()
        self.study.freshness.refresh()
        self.stream_remote_slides(task for tasks in wanted.values() for task in tasks)
        pending: dict[str, Task] = {}
        waiting = defaultdict(list)
        left: dict[str, set[str]] = {}
        for partition, tasks in wanted.items():
            lacking = [task for task in tasks if not self.is_done(task)]
            if absent := [need.stage.name for task in lacking for need in task.needs if not self.is_ready(need.task)]:
                message = f"It lacks {len(absent)} of {some_of(sorted(set(absent)))}. Materialise those first."
                yield Outcome(partition, tasks, WsiAssetsError(message))
            elif errors := [error for task in lacking if (error := self._failed_streaming.get(task.artifact.key))]:
                yield Outcome(partition, tasks, errors[0])
            elif not lacking:
                yield Outcome(partition, tasks)
            else:
                left[partition] = {task.artifact.key for task in lacking}
                for task in lacking:
                    pending.setdefault(task.artifact.key, self._as_asked(task))
                    waiting[task.artifact.key].append(partition)

        for task, error in self._run(asset, list(pending.values())):
            for partition in waiting[task.artifact.key]:
                if partition in left:
                    left[partition].discard(task.artifact.key)
                    if error or not left[partition]:
                        del left[partition]
                        yield Outcome(partition, wanted[partition], error)

    def _run(self, asset: str, tasks: list[Task]) -> Iterator[tuple[Task, BaseException | None]]:
        earlier = sum(task.asset == asset for task in self.made)  # An asset's bar spans all of its runs.
        pool = self.cluster if self.cluster and all(task.stage.runs_on_cluster for task in tasks) else self.workers
        for task, error in pool.run(
            tasks, on_progress=lambda done: self.show(asset, earlier + done, earlier + len(tasks))
        ):
            self._record(task, error)
            yield task, error

    def _as_asked(self, task: Task) -> Task:
        return replace(task, redo=task.artifact.key in self._redo)

    def _record(self, task: Task, error: BaseException | None) -> None:
        if isinstance(error, StudyError):  # It would fail every other task in the same way.
            self.close()
            raise error
        self.study.freshness.forget(task)
        if error:
            self.note_failure(task, error)
        else:
            self._redo.discard(task.artifact.key)
            self.made.append(task)
