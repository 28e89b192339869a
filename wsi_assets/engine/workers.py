"""Make artefacts side by side in worker processes, so that a crash costs one task and not the run."""

import logging
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import UTC, datetime
from itertools import islice
from typing import Any, TypeVar

from loky import ProcessPoolExecutor
from loky.process_executor import TerminatedWorkerError

from wsi_assets import machine
from wsi_assets.doubts import Doubt
from wsi_assets.engine.artifacts import Draft, Origin, noted_for_reuse
from wsi_assets.engine.pools import new_pool
from wsi_assets.engine.sources import staged
from wsi_assets.engine.stage import Stage, Usability
from wsi_assets.engine.task import Task, upstream_hash
from wsi_assets.errors import GpuError, Status, UnreachableError, UnusableSlideError, WsiAssetsError, describe
from wsi_assets.machine import AUTO, CPU, DeviceChoice, Survey

Ended = tuple[Task, BaseException | None]
_KEPT_FROM_EARLIER = "An earlier release made its {}. That is kept until the slide can be reached again."
_T = TypeVar("_T")
_CRASH_SIGNALS = ("SIGSEGV", "SIGABRT", "SIGFPE")
_CRASHES_DECODER = Usability(status=Status.UNREADABLE, reason="It crashes the decoder.")
_POLL_S = 0.25
_BEST_ALONE: set[str] = set()
"""The assets alongside which a task failed in this process, and without which it did not."""


def perform(task: Task, verdict: Usability | None = None) -> None:
    """Store the task's artefact unless it is there. With `verdict`, store that in place of doing the work."""
    alongside = tuple(other for other in task.alongside if other.asset not in _BEST_ALONE)
    if alongside:
        with suppress(Exception):  # The fault may be another task's, which will meet it again in its own turn.
            _perform(replace(task, alongside=alongside), verdict)
            return
    _perform(replace(task, alongside=()), verdict)
    _BEST_ALONE.update(other.asset for other in alongside)


def _perform(task: Task, verdict: Usability | None) -> None:
    assert isinstance(task.device, str), "Whoever starts a task gives it one device."
    with task.artifact.drafting() as draft:
        draft.cores, draft.device, draft.afresh = task.cores, CPU if task.device == AUTO else task.device, task.redo
        draft.alongside, draft.then = task.alongside, task.then
        read = {output.artifact: output.metadata() for output in task.reads}
        upstream, stored = upstream_hash(read.values()), task.artifact.metadata()
        if stored and stored.origin.upstream in {None, upstream} and not (task.redo or task.can_complete(stored)):
            return
        reuse_key, *earlier_keys = task.reuse_keys(read)
        origin = task.origin(read, reuse_key)
        if not task.redo and _reuse(task, reuse_key, origin, draft):
            return
        try:
            _make(task, origin, draft, verdict)
        except UnreachableError:
            # A slide that was archived must not lose its results to a new release.
            draft.clear()
            draft.lacking = {file.fingerprint for file in task.files if not file.is_reachable()}
            draft.warnings = {Doubt.EARLIER_VERSION: _KEPT_FROM_EARLIER.format(task.stage.name)}
            if task.redo or not any(_reuse(task, key, replace(origin, reuse_key=key), draft) for key in earlier_keys):
                raise


def decode(task: Task) -> None:
    """A verdict on the slide is no crash, and the stage would have given it too."""
    with suppress(UnusableSlideError), staged(task.files if task.stage.per.is_one_slide else ()):
        task.stage.decode()


def ended(task: Task, error: BaseException | None) -> Ended:
    """Note a failure, for `status` and for a sensor's retries."""
    if error:
        with suppress(OSError):  # A full disk must not hide the error itself.
            task.artifact.note_failure(describe(error))
    return task, error


def _make(task: Task, origin: Origin, draft: Draft, verdict: Usability | None) -> None:
    started, stage = time.monotonic(), task.stage
    try:
        # Training reads its bags again in each epoch. A slide is staged only when a stage comes to read it.
        with staged(file for file in task.files if file.kind == "bag file"):
            summary: Any = verdict or _on_its_device(stage, draft)
    except UnusableSlideError as error:
        if not (stage.per.is_one_slide or "slide_id" in task.columns):  # A verdict would empty a cohort's result.
            raise WsiAssetsError(f"{stage.name} cannot use one of its slides. {error}") from error
        draft.clear()
        summary = Usability(status=error.status, reason=error.reason)
    for source in task.changeable:
        source.require_unchanged()
    for file in draft.folder.glob("*.parquet"):
        if file.name != stage.main_file and file.stem not in stage.resolved().tables:
            raise TypeError(f"{stage.name} wrote {file.name}, which would never be published. Add it to `tables`.")
    seconds, now = time.monotonic() - started, datetime.now(UTC).isoformat()
    stated = summary if isinstance(summary, dict) else asdict(summary)
    draft.commit(stated, origin, illustrations=stage.illustrations, seconds=seconds, created_at=now)


def _on_its_device(stage: Stage[object], draft: Draft, *, strictly: bool = True) -> object:
    try:
        with machine.repeatable(draft.device, strictly=strictly):
            return stage.make(draft)
    except Exception as error:
        if draft.device != CPU and (fault := machine.as_gpu_error(error, draft.device)):
            raise fault from None
        if not (strictly and machine.is_unrepeatable(error)):
            raise
    draft.clear()
    draft.warnings[Doubt.REPEATABILITY] = "A layer of its network cannot give the same numbers twice on a GPU."
    return _on_its_device(stage, draft, strictly=False)


def _reuse(task: Task, reuse_key: str, origin: Origin, draft: Draft) -> bool:
    """Take the files of an artefact that was given the same content, if there is one."""
    if not (found := noted_for_reuse(task.artifact.store, reuse_key)):
        return False
    artifact, twin = found
    if twin.origin.reuse_key != reuse_key or task.can_complete(twin):
        return False
    draft.link(artifact.folder, list(twin.files))
    draft.warnings |= twin.warnings
    draft.lacking |= set(twin.lacking)
    draft.commit(
        twin.summary,
        origin,
        illustrations=task.stage.illustrations,
        seconds=twin.seconds,
        created_at=twin.created_at,
        reused=True,
    )
    return True


class Workers:
    """Each worker has a pool of its own, so that a crash names its task. Workers keep their encoder loaded.

    Each GPU has one worker, numbered from -1 down, so it holds one context and one task's memory at a time. The other
    workers see no GPU.
    """

    def __init__(self) -> None:
        self._pools: dict[int, ProcessPoolExecutor] = {}
        self._running: dict[Future[None], tuple[int, Task]] = {}
        self._left_out: set[int] = set()
        self._promised: dict[int, Task] = {}
        self._surveys: dict[DeviceChoice, Survey] = {}

    def run(self, tasks: Iterable[Task], *, on_progress: Callable[[float], None]) -> Generator[Ended, None, None]:
        """Yield each task as it ends, with its error if it failed. Progress is counted in tasks."""
        try:
            yield from self._run(tasks, on_progress)
        finally:
            if self._running:  # The caller has given up.
                self.close()

    def _run(self, tasks: Iterable[Task], on_progress: Callable[[float], None]) -> Iterator[Ended]:
        waiting = deque(map(self._with_cores_it_can_use, tasks))
        running = self._running
        retried: set[str] = set()
        self._left_out.clear()
        count = 0
        while waiting or running:
            self._start_what_fits(waiting)
            for future in wait(running, _POLL_S, FIRST_COMPLETED).done:
                (worker, task), error = running.pop(future), future.exception()
                if isinstance(error, TerminatedWorkerError):
                    self._pools.pop(worker).shutdown()
                    if task.artifact.key not in retried:
                        retried.add(task.artifact.key)
                        waiting.appendleft(replace(task, alongside=()))
                        continue
                    error = self._after_second_crash(worker, task, error)
                if isinstance(error, GpuError):
                    self._pools.pop(worker).shutdown()  # Its context may be useless now.
                    if task.artifact.key not in retried and len(self._gpu_workers(task)) > 1:
                        logging.getLogger(__name__).warning("%s The other GPUs take over its work.", error)
                        retried.add(task.artifact.key)
                        self._left_out.add(worker)
                        waiting.appendleft(task)
                        continue
                count += 1
                self._start_what_fits(waiting)  # Workers go on while the caller records this one.
                yield ended(task, error)
            on_progress(count + sum(task.artifact.progress() for _, task in running.values()))

    def in_step(self, by_slide: list[list[Task]]) -> Iterator[Ended]:
        """Make each slide's first task, then each one's second, and so on. An error ends its slide."""
        while by_slide:
            failed = set()
            for task, error in self.run([tasks[0] for tasks in by_slide], on_progress=lambda _: None):
                failed |= {task.artifact.key} if error else set()
                yield task, error
            by_slide = [rest for first, *rest in by_slide if rest and first.artifact.key not in failed]

    def call(self, function: Callable[..., _T], *arguments: object, on_gpu: bool = False) -> _T:
        """Run something short that is no task."""
        worker = -1 if on_gpu else 0
        try:
            return self._submit(worker, function, *arguments).result()
        except TerminatedWorkerError:
            self._pools.pop(worker).shutdown()
            raise WsiAssetsError("It crashes the process that reads it.") from None

    def survey(self, choice: DeviceChoice, *, quietly: bool = False) -> Survey:
        """Try the GPUs, once."""
        if choice not in self._surveys:
            if not (found := machine.survey_without_trial(choice)):
                found = _survey_apart(choice)
                if not quietly:
                    logging.getLogger(__name__).warning(found.account)
            self._surveys[choice] = found
        return self._surveys[choice]

    def close(self) -> None:
        while self._pools:
            self._pools.popitem()[1].shutdown(kill_workers=bool(self._running))
        self._running.clear()

    def _after_second_crash(self, worker: int, task: Task, crash: BaseException) -> BaseException | None:
        """Blame the slide only if decoding alone crashes too. An encoder's crash, or a kill, says nothing of it."""
        if not (fatal := _fatal_signal(crash)):
            return WsiAssetsError("Its worker process died twice, most likely for lack of memory.")
        if isinstance(again := self._submit(worker, decode, task).exception(), TerminatedWorkerError):
            self._pools.pop(worker).shutdown()
            if _fatal_signal(again):
                return self._submit(worker, perform, replace(task, device=CPU), _CRASHES_DECODER).exception()
        return WsiAssetsError(
            f"Its worker process crashed twice with {fatal}, and not in reading a slide. "
            "Check the libraries and the GPU's driver with `wsi-assets doctor`, and run again."
        )

    def _start_what_fits(self, waiting: deque[Task]) -> None:
        while waiting:
            busy = {worker: task.cores for worker, task in self._running.values()}
            on_gpus = self._gpu_workers(task := waiting[0])
            free = [worker for worker in on_gpus or range(len(busy) + 1) if worker not in busy]
            if not free or (busy and not on_gpus and task.cores + sum(busy.values()) > machine.cores()):
                return
            task, then = self._take(waiting, free[0], is_sole=bool(on_gpus) or task.cores == machine.cores())
            placed = replace(task, device=on_gpus.get(free[0], CPU), then=then)
            self._running[self._submit(free[0], perform, placed)] = free[0], task

    def _take(self, waiting: deque[Task], worker: int, *, is_sole: bool) -> tuple[Task, Task | None]:
        """Take the worker's next task. One that has a device to itself is promised the one after, to read ahead."""
        promised, first = self._promised.pop(worker, None), list(islice(waiting, len(self._pools) + 2))
        task = promised if promised and promised in first and promised.cores == first[0].cores else first[0]
        waiting.remove(task)
        unpromised = (one for one in first if one is not task and one not in self._promised.values())
        then = next(unpromised, None) if is_sole and task.stage.reading() else None
        if then:
            self._promised[worker] = then
        return task, then

    def _gpu_workers(self, task: Task) -> dict[int, str]:
        numbered = {-number: gpu for number, gpu in enumerate(self.survey(task.device).gpus, start=1)}
        return {worker: gpu for worker, gpu in numbered.items() if worker not in self._left_out}

    def _with_cores_it_can_use(self, task: Task) -> Task:
        if gpus := self.survey(task.device).gpus:
            return replace(task, cores=max(1, machine.cores() // len(gpus)))
        return replace(task, cores=task.stage.cores_here(task.cores))

    def _submit(self, worker: int, function: Callable[..., _T], *arguments: object) -> Future[_T]:
        if worker not in self._pools:
            self._pools[worker] = new_pool(sees_gpus=worker < 0)
        try:
            future: Future[_T] = self._pools[worker].submit(function, *arguments)
        except TerminatedWorkerError:  # It died while idle.
            self._pools.pop(worker).shutdown()
            return self._submit(worker, function, *arguments)
        return future


def _survey_apart(choice: DeviceChoice) -> Survey:
    """Use a process that then ends, and so keeps no memory on them."""
    with ProcessPoolExecutor(1) as passing:
        try:
            found: Survey = passing.submit(machine.survey, choice).result()
        except TerminatedWorkerError:
            return machine.without_working_gpu(choice, "Trying the GPUs crashed PyTorch.")
    return found


def _fatal_signal(crash: BaseException) -> str | None:
    return next((name for name in _CRASH_SIGNALS if name in str(crash)), None)
