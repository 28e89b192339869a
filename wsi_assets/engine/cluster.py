"""Run tasks on the workers of a Dask cluster, which see the study and its slides under the same paths."""

import asyncio
import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from dataclasses import replace
from functools import cache, cached_property
from importlib.metadata import version
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from wsi_assets.engine.task import Task
from wsi_assets.engine.workers import Ended, Workers, ended, perform
from wsi_assets.errors import StudyError, WsiAssetsError, counted, missing_extra
from wsi_assets.machine import AUTO, CPU, WITHOUT_GPUS, DeviceChoice, survey
from wsi_assets.remote.staging import RemoteFile, on_disk

if TYPE_CHECKING:
    from distributed import Client

_CONNECT_S, _POLL_S = 10, 0.25
_TASKS_PER_WORKER = 4
_ONE_AT_A_TIME = threading.Lock()
"""PyTorch's random state and thread count belong to the whole process."""
_Assignment = tuple[RemoteFile | None, list[Task]]
"""Tasks for one worker to make in turn, and the remote slide that they read."""
_Result = tuple[int, BaseException | None]
"""How many of them were made, and the error of the next."""


class Cluster:
    """It connects on first use, so that a run with nothing to do needs no scheduler."""

    def __init__(self, address: str, local: Workers, device: DeviceChoice = AUTO) -> None:
        self.address = address
        self._local, self._device = local, device

    def run(self, tasks: Iterable[Task], *, on_progress: Callable[[float], None]) -> Generator[Ended, None, None]:
        """As `Workers.run`. Dask gives a dead worker's task to another."""
        return self._run([(None, [task]) for task in tasks], on_progress)

    def stream(self, slides: Iterable[_Assignment]) -> Iterator[Ended]:
        """As `streaming.stream`. All of a slide's tasks go to one worker, which fetches it for itself."""
        return self._run(slides, lambda _: None)

    def workers(self) -> int:
        try:
            return len(self._client.nthreads())
        except (OSError, RuntimeError):
            raise self._lost() from None

    def describe(self) -> str:
        """Say how it stands, or raise what keeps it from working."""
        return f"Dask: {counted(self.workers(), 'worker')}."

    def close(self) -> None:
        if client := vars(self).pop("_client", None):
            client.close()

    @cached_property
    def _client(self) -> "Client":
        return self._connect()

    def _connect(self) -> "Client":
        if not find_spec("distributed"):
            raise missing_extra("compute.scheduler", "dask")
        from distributed import Client

        try:
            return Client(self.address, timeout=_CONNECT_S, set_as_default=False)
        except OSError:
            raise self._lost() from None

    def _tend(self, tasks: int) -> None:
        """Adapt to how many tasks are left. The owner of a scheduler starts its workers."""

    def _run(
        self, assignments: Iterable[_Assignment], on_progress: Callable[[float], None]
    ) -> Generator[Ended, None, None]:
        if not (waiting := deque(assignments)):
            return
        release = version("wsi-assets")
        running: dict[Future[_Result], list[Task]] = {}
        count = 0
        if not self.workers():
            logging.getLogger(__name__).warning("The Dask cluster has no workers yet. Waiting for one.")
        while waiting or running:
            self._tend(len(waiting) + len(running))
            room = _TASKS_PER_WORKER * max(1, self.workers())
            while waiting and len(running) < room:
                slide, tasks = waiting.popleft()
                running[_assign(self._client, slide, tasks, release, self._device)] = tasks
            for future in wait(running, _POLL_S, FIRST_COMPLETED).done:
                count += 1
                yield from self._outcomes(running.pop(future), future)
            on_progress(count + sum(tasks[0].artifact.progress() for tasks in running.values()))

    def _outcomes(self, tasks: list[Task], future: Future[_Result]) -> Iterator[Ended]:
        from distributed import KilledWorker

        if isinstance(error := future.exception(), CancelledError):
            raise self._lost()
        if isinstance(error, KilledWorker):
            yield from self._after_deaths(tasks)
            return
        made, error = (0, error) if error else future.result()
        yield from ((task, None) for task in tasks[:made])
        if error:
            yield ended(tasks[made], error)

    def _after_deaths(self, tasks: list[Task]) -> Iterator[Ended]:
        """Dask does not say why its workers died. A local one tells a decoder's crash from a lack of memory."""
        return self._local.in_step([tasks])

    def _lost(self) -> WsiAssetsError:
        return WsiAssetsError(
            f"No Dask scheduler answers at {self.address}. Start it, or remove compute.scheduler, and run again: "
            "what is done is kept."
        )


def _assign(client: Any, *arguments: object) -> Future[_Result]:
    """Dask's own executor would fail a task whose worker dies just as its result arrives."""
    gathering = client.gather(client.submit(_perform_here, *arguments, pure=False), asynchronous=True)
    return asyncio.run_coroutine_threadsafe(gathering, client.loop.asyncio_loop)


def _perform_here(slide: RemoteFile | None, tasks: list[Task], release: str, choice: DeviceChoice) -> _Result:
    if (own := version("wsi-assets")) != release:
        raise StudyError(f"A Dask worker has wsi-assets {own}, and this run has {release}. Install the same on both.")
    if not (store := tasks[0].artifact.store).is_dir():
        raise StudyError(f"A Dask worker cannot see {store}. Mount it there under the same path.")
    gpu = _device_here(choice)
    # The download comes before the lock, so a worker's second thread fetches while its first encodes.
    with on_disk([slide] if slide else []), _ONE_AT_A_TIME:
        for made, task in enumerate(tasks):
            try:
                cores = task.stage.cores_here(task.cores)
                perform(replace(task, cores=cores, device=gpu if task.stage.uses_gpu() else CPU))
            except Exception as error:
                if not made:
                    raise
                return made, error
    return len(tasks), None


@cache
def _device_here(choice: DeviceChoice) -> str:
    """A Dask worker makes one task at a time, so it uses one GPU."""
    gpus, account = survey(choice)
    if choice != CPU:
        logging.getLogger(__name__).warning(account)
    if not gpus:
        os.environ.update(WITHOUT_GPUS)
    return gpus[0] if gpus else CPU
