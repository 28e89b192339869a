"""Run tasks side by side in worker processes, so that a crash costs one task and not the run."""

import gc
import logging
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from importlib import import_module
from typing import TypeVar

from loky import ProcessPoolExecutor
from loky.process_executor import TerminatedWorkerError

from wsi_assets import machine
from wsi_assets.devices import (
    CPU,
    WITHOUT_GPUS,
    DeviceChoice,
    Survey,
    survey,
    survey_without_trial,
    without_working_gpu,
)
from wsi_assets.errors import GpuError, Status, WsiAssetsError
from wsi_assets.execution.performing import Ended, decode, ended, perform
from wsi_assets.stages.slide.features import FeaturesStage
from wsi_assets.stages.stage import Verdict
from wsi_assets.stages.task import Task

_T = TypeVar("_T")
_CRASH_SIGNALS = ("SIGSEGV", "SIGABRT", "SIGFPE")
_CRASHES_DECODER = Verdict(status=Status.UNREADABLE, reason="It crashes the decoder.")
_POLL_S = 0.25
_WORKER_ENV = {
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e15",  # loky would take a loaded encoder for a leak, and restart the worker.
    "GOMP_SPINCOUNT": "1000",  # PyTorch's idle threads would spin, which is ruinous once another run shares the cores.
    # glibc would hand a training step's tensors back to the system, and fault them in again at the next.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(512 << 20),
}


class Workers:
    """Each worker has a pool of its own, so that a crash names its task. Workers keep their encoder loaded.

    Each GPU has one worker, numbered from -1 down, so it holds one context and one task's memory at a time. The other
    workers see no GPU.
    """

    def __init__(self) -> None:
        self._pools: dict[int, ProcessPoolExecutor] = {}
        self._running: dict[Future[None], tuple[int, Task]] = {}
        self._left_out: set[int] = set()
        self._surveys: dict[DeviceChoice, Survey] = {}

    def start(self) -> None:
        """Have the first worker import what nearly every task needs, and do not wait for it."""
        self._submit(0, _import_stages)

    def run(self, tasks: Iterable[Task], *, on_progress: Callable[[float], None]) -> Iterator[Ended]:
        """Yield each task as it ends, with its error if it failed. Progress is counted in tasks."""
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
                        waiting.appendleft(task)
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

    def run_in_turn(self, tasks: Sequence[Task], on_progress: Callable[[float], None]) -> BaseException | None:
        """Make one slide's tasks, up to the first error. Progress runs from 0 to 1."""
        for task in tasks:
            show = on_progress if task.stage.shows_progress else lambda _: on_progress(0)
            ((_, error),) = self.run([task], on_progress=show)
            if error:
                return error
        on_progress(1)
        return None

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
            if not (found := survey_without_trial(choice)):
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
            placed = replace(waiting.popleft(), device=on_gpus.get(free[0], CPU))
            self._running[self._submit(free[0], perform, placed)] = free[0], task

    def _gpu_workers(self, task: Task) -> dict[int, str]:
        numbered = {-number: gpu for number, gpu in enumerate(self._gpus(task), start=1)}
        return {worker: gpu for worker, gpu in numbered.items() if worker not in self._left_out}

    def _gpus(self, task: Task) -> tuple[str, ...]:
        return self.survey(task.device).gpus

    def _with_cores_it_can_use(self, task: Task) -> Task:
        """A slide of a few patches cannot fill the machine. Only two share it, since each worker holds the encoder."""
        if gpus := self._gpus(task):
            return replace(task, cores=max(1, machine.cores() // len(gpus)))
        cut = task.stage.patch_bag.artifact.metadata() if isinstance(task.stage, FeaturesStage) else None
        if cut and 0 < cut.summary.get("patches", 0) < 2 * machine.cores():
            return replace(task, cores=max(1, machine.cores() // 2))
        return task

    def _submit(self, worker: int, function: Callable[..., _T], *arguments: object) -> Future[_T]:
        if worker not in self._pools:
            self._pools[worker] = ProcessPoolExecutor(
                1,
                initializer=_follow_parent,
                initargs=(os.getpid(),),
                env=_WORKER_ENV | (WITHOUT_GPUS if worker >= 0 else {}),
            )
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
            found: Survey = passing.submit(survey, choice).result()
        except TerminatedWorkerError:
            return without_working_gpu(choice, "Trying the GPUs crashed PyTorch.")
    return found


def _import_stages() -> None:
    import_module("wsi_assets.stages.registry").stages()


def _fatal_signal(crash: BaseException) -> str | None:
    return next((name for name in _CRASH_SIGNALS if name in str(crash)), None)


def _follow_parent(parent: int) -> None:
    """Leave Ctrl-C to the run, and exit when the run is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_S)
        os._exit(1)

    gc.set_threshold(50_000)  # A task of 10,000 bags is many small objects, none of them garbage.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
