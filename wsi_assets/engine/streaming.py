"""Take remote slides through all their stages a few at a time, so that each is downloaded once.

Stage by stage, a cohort that is larger than the scratch would be downloaded for its masks and again for each encoder.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress

from wsi_assets import machine
from wsi_assets.engine.sources import SourceFile
from wsi_assets.engine.task import Task
from wsi_assets.engine.workers import Ended, Workers, ended
from wsi_assets.errors import WsiAssetsError
from wsi_assets.remote.client import ServerError
from wsi_assets.remote.staging import RemoteFile, on_disk

_LEAST_BATCH = 8
_FAULTS_IN_A_ROW = 3
"""After so many, the server is taken to be down, and the other slides fail without waiting for it."""
SlideTasks = tuple[RemoteFile, list[Task]]
"""A slide and its tasks, each after those that it needs."""
_Fetched = tuple[ExitStack, dict[str, Exception]]
"""The hold on a batch's copies, and the errors by URL."""


def tasks_by_remote_slide(tasks: Iterable[Task], is_done: Callable[[Task], bool]) -> list[SlideTasks]:
    """Return the work that waits for nothing but its remote slide. `tasks` are in order, as `with_needs` gives them."""
    by_slide: dict[str, SlideTasks] = {}
    taken: set[str] = set()
    for task in tasks:
        if (slide := _slide_of(task)) is None or task.artifact.key in taken or is_done(task):
            continue
        if all(need.artifact.key in taken or is_done(need.task) for need in task.needs):
            taken.add(task.artifact.key)
            fingerprint, remote = slide
            by_slide.setdefault(fingerprint, (remote, []))[1].append(task)
    return [(remote, own) for remote, own in by_slide.values() if any(task.files for task in own)]


def stream(by_slide: Sequence[SlideTasks], workers: Workers) -> Iterator[Ended]:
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


def _batches(by_slide: Iterable[SlideTasks]) -> Iterator[list[SlideTasks]]:
    """A batch fills half of the scratch at most, which leaves room for the next."""
    batch: list[SlideTasks] = []
    for slide, tasks in by_slide:
        is_full = slide.size + sum(earlier.size for earlier, _ in batch) > slide.scratch.limit_bytes / 2
        if batch and (is_full or len(batch) >= max(_LEAST_BATCH, machine.cores())):
            yield batch
            batch = []
        batch.append((slide, tasks))
    yield batch


def _start_fetching(batch: Sequence[SlideTasks], faults: list[ServerError]) -> Future[_Fetched]:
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
