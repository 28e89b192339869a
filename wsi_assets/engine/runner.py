"""The one way to make things: of some tasks, make those that are stale, and yield what became of each."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace

from wsi_assets.engine.cluster import Cluster
from wsi_assets.engine.freshness import Freshness
from wsi_assets.engine.streaming import stream, tasks_by_remote_slide
from wsi_assets.engine.task import Task
from wsi_assets.engine.workers import Ended, Workers
from wsi_assets.errors import StudyError, WsiAssetsError, some_of
from wsi_assets.grouping import grouped

Progress = Callable[[str, float, int], None]
"""Takes an asset, how many of its tasks are done, and how many there are."""


class Runner:
    def __init__(
        self,
        workers: Workers,
        freshness: Freshness,
        on_progress: Progress,
        *,
        redo: Collection[Task] = (),
        cluster: Cluster | None = None,
    ) -> None:
        self.made: list[Task] = []
        self.failed: list[tuple[Task, BaseException]] = []
        self._workers, self._cluster = workers, cluster
        self._freshness, self._show = freshness, on_progress
        self._readers: dict[Hashable, list[Task]] = {}
        """The tasks that read the same pixels, in order."""
        self._redo = {task.artifact.key for task in redo}

    def make(self, tasks: Sequence[Task]) -> Iterator[Ended]:
        """Yield every task, done before or not, with its error if it has one. Each must come after those it needs."""
        self._freshness.refresh()
        self._readers = grouped((read, task) for task in tasks if (read := task.stage.reading()))
        errors = self._stream_remote_slides(tasks)
        for asset, own in grouped((task.asset, task) for task in tasks).items():
            self._freshness.refresh()
            stale = defaultdict(list)  # By key, since identical slides share their work.
            for task in own:
                if self.is_done(task):
                    yield task, None
                elif error := errors.get(task.artifact.key) or self._lack_of_inputs(task):
                    yield task, error
                else:
                    stale[task.artifact.key].append(task)
            for task, error in self._run(asset, [twins[0] for twins in stale.values()]):
                yield from ((twin, error) for twin in stale[task.artifact.key])

    def is_done(self, task: Task) -> bool:
        return task.artifact.key not in self._redo and self._freshness.is_done(task)

    def close(self) -> None:
        self._workers.close()
        if self._cluster:
            self._cluster.close()

    def _lack_of_inputs(self, task: Task) -> WsiAssetsError | None:
        absent = [
            need.stage.name
            for need in task.needs
            if need.artifact.key in self._redo or not self._freshness.current(need.task)
        ]
        if not absent:
            return None
        return WsiAssetsError(f"It lacks {len(absent)} of {some_of(sorted(set(absent)))}. Materialise those first.")

    def _run(self, asset: str, tasks: list[Task]) -> Iterator[Ended]:
        if not tasks:
            return
        earlier = sum(task.asset == asset for task in self.made)  # Remote slides' tasks share the asset's bar.
        pool = self._cluster if self._cluster and tasks[0].stage.runs_on_cluster else self._workers
        asked = list(map(self._as_asked, tasks))
        running = pool.run(asked, on_progress=lambda done: self._show(asset, earlier + done, earlier + len(tasks)))
        with closing(running):
            for task, error in running:
                self._note(task, error)
                yield task, error

    def _stream_remote_slides(self, tasks: Sequence[Task]) -> dict[str, BaseException]:
        """Make what the tasks need of each remote slide while it is in the scratch. Return the errors by key."""
        slides = tasks_by_remote_slide(tasks, self.is_done)
        if len(slides) < (1 if self._cluster else 2):  # No other slide would push a single one out.
            return {}
        slides = [(slide, list(map(self._as_asked, own))) for slide, own in slides]
        totals, done = Counter(task.asset for _, own in slides for task in own), Counter[str]()
        errors = {}
        for task, error in self._cluster.stream(slides) if self._cluster else stream(slides, self._workers):
            self._note(task, error)
            if error:
                errors[task.artifact.key] = error
            done[task.asset] += 1
            self._show(task.asset, done[task.asset], totals[task.asset])
        return errors

    def _as_asked(self, task: Task) -> Task:
        sharing = self._readers.get(task.stage.reading(), [])
        later = {other.artifact.key: other for other in sharing[sharing.index(task) :]} if sharing else {}
        wanted = (other for key, other in later.items() if key != task.artifact.key and key not in self._redo)
        alongside = tuple(other for other in wanted if not self.is_done(other))
        return replace(task, redo=task.artifact.key in self._redo, alongside=alongside)

    def _note(self, task: Task, error: BaseException | None) -> None:
        if isinstance(error, StudyError):  # It would fail every other task in the same way.
            raise error
        self._freshness.forget(task)
        if error:
            self.failed.append((task, error))
        else:
            self._redo.discard(task.artifact.key)
            self.made.append(task)
