"""The one way to make things: of some tasks, make those that are stale, and yield what became of each.

Tasks are made stage by stage. A cohort in object storage may be larger than the scratch, and would so be downloaded for
its masks and again for each encoder. Its slides therefore go through all their stages a few at a time.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

from wsi_assets import machine
from wsi_assets.engine.cluster import Cluster
from wsi_assets.engine.freshness import Freshness
from wsi_assets.engine.sources import SourceFile
from wsi_assets.engine.task import Task
from wsi_assets.engine.workers import Ended, Workers, ended
from wsi_assets.errors import StudyError, WsiAssetsError, some_of
from wsi_assets.grouping import grouped
from wsi_assets.remote.client import ServerError
from wsi_assets.remote.staging import RemoteFile, on_disk

Progress = Callable[[str, float, int], None]
"""Takes an asset, how many of its tasks are done, and how many there are."""
_LEAST_BATCH = 8
_FAULTS_IN_A_ROW = 3
"""After so many, the server is taken to be down, and the other slides fail without waiting for it."""
_SlideTasks = tuple[RemoteFile, list[Task]]
"""A slide and its tasks, each after those that it needs."""
_Fetched = tuple[ExitStack, dict[str, Exception]]
"""The hold on a batch's copies, and the errors by URL."""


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
        slides = _tasks_by_remote_slide(tasks, self.is_done)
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


def _tasks_by_remote_slide(tasks: Iterable[Task], is_done: Callable[[Task], bool]) -> list[_SlideTasks]:
    """Return the work that waits for nothing but its remote slide. `tasks` are in order, as `with_needs` gives them."""
    by_slide: dict[str, _SlideTasks] = {}
    taken: set[str] = set()
    for task in tasks:
        if (slide := _slide_of(task)) is None or task.artifact.key in taken or is_done(task):
            continue
        if all(need.artifact.key in taken or is_done(need.task) for need in task.needs):
            taken.add(task.artifact.key)
            fingerprint, remote = slide
            by_slide.setdefault(fingerprint, (remote, []))[1].append(task)
    return [(remote, own) for remote, own in by_slide.values() if any(task.files for task in own)]


def stream(by_slide: Sequence[_SlideTasks], workers: Workers) -> Iterator[Ended]:
    """Yield each task as it ends. The next batch is downloaded while this one is encoded. An error ends its slide."""
    batches, faults = list(_batches(by_slide)), list[ServerError]()
    upcoming = _start_fetching(batches[0], faults)
    try:
        for batch, following in zip(batches, [*batches[1:], []], strict=True):
            held, errors = upcoming.result()
            with held:
                upcoming = _start_fetching(following, faults)
                yield from (ended(tasks[0], errors[slide.url]) for slide, tasks in batch if slide.url in errors)
                yield from workers.in_step([tasks for slide, tasks in batch if slide.url not in errors])
    finally:
        upcoming.add_done_callback(lambda fetched: fetched.result()[0].close())


def fetch_ahead(files: Sequence[SourceFile]) -> None:
    """Start to download the second file while the first is worked on, if the scratch holds both."""

    def fetch(remote: RemoteFile) -> None:
        with suppress(WsiAssetsError, OSError), on_disk([remote]):  # Its own task meets the fault again.
            pass

    match [file.remote for file in files[:2]]:
        case [RemoteFile() as now, RemoteFile() as then] if now.size + then.size <= then.scratch.limit_bytes:
            threading.Thread(target=fetch, args=[then], daemon=True).start()


def _slide_of(task: Task) -> tuple[str, RemoteFile] | None:
    """Return its fingerprint too: files of the same content share their tasks."""
    if not task.stage.per.is_one_slide:
        return None
    own = ((file.fingerprint, file.remote) for file in task.files if file.remote and file.is_reachable())
    return next(own, None) or next(filter(None, (_slide_of(read.task) for read in task.reads)), None)


def _batches(by_slide: Iterable[_SlideTasks]) -> Iterator[list[_SlideTasks]]:
    """A batch fills half of the scratch at most, which leaves room for the next."""
    batch: list[_SlideTasks] = []
    for slide, tasks in by_slide:
        is_full = slide.size + sum(earlier.size for earlier, _ in batch) > slide.scratch.limit_bytes / 2
        if batch and (is_full or len(batch) >= max(_LEAST_BATCH, machine.cores())):
            yield batch
            batch = []
        batch.append((slide, tasks))
    yield batch


def _start_fetching(batch: Sequence[_SlideTasks], faults: list[ServerError]) -> Future[_Fetched]:
    """`faults` are the server's since the last download that worked."""
    fetched: Future[_Fetched] = Future()
    slides = [slide for slide, _ in batch]

    def fetch_all() -> None:
        held = ExitStack()
        try:
            if slides:
                held.enter_context(slides[0].scratch.holding([slide.place for slide in slides], patient=True))
            errors = {slide.url: error for slide in slides if (error := _fetch(slide, faults))}
        except Exception as fault:  # The run waits for this thread's answer, whatever it is.
            errors = {slide.url: fault for slide in slides}
        fetched.set_result((held, errors))

    threading.Thread(target=fetch_all, daemon=True).start()  # A daemon, so that Ctrl-C does not wait for a download.
    return fetched


def _fetch(slide: RemoteFile, faults: list[ServerError]) -> Exception | None:
    if len(faults) >= _FAULTS_IN_A_ROW:
        return faults[-1]
    try:
        slide.fetch()
    except (WsiAssetsError, OSError) as error:
        faults += [error] if isinstance(error, ServerError) else []
        return error
    faults.clear()
    return None
