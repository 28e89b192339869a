"""Run tasks on Dask workers, which see the study and its slides under the same paths.

They are those of a scheduler that the study names, or Slurm jobs that are kept for as long as a run needs them.
"""

import asyncio
import logging
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache, cached_property
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from wsi_assets.engine.pools import WORKER_ENV
from wsi_assets.engine.task import Task
from wsi_assets.engine.workers import Ended, Workers, ended, perform
from wsi_assets.errors import StudyError, WsiAssetsError, counted, missing_extra, suggest
from wsi_assets.machine import AUTO, CPU, WITHOUT_GPUS, DeviceChoice, survey
from wsi_assets.remote.staging import RemoteFile, on_disk
from wsi_assets.study.schema import ComputeSettings, SlurmSettings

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
_LOOK_EVERY_S = 10
_SPARE_FOR_S = 120
"""A job is kept so long without work, since the next stage may have some."""
_MOST_FALSE_STARTS = 3
_KEY = "key.pem"
_UNPUBLISHED = "127.0.0.1:0"
_log = logging.getLogger(__name__)


def cluster_of(compute: ComputeSettings, store: Path, local: Workers) -> "Cluster | None":
    if compute.slurm:
        return SlurmCluster(compute.slurm, store, local, compute.device if compute.slurm.gpus else CPU)
    return Cluster(compute.scheduler, local, compute.device) if compute.scheduler else None


class Cluster:
    """It connects on first use, so that a run with nothing to do needs no scheduler."""

    def __init__(self, address: str, local: Workers, device: DeviceChoice = AUTO) -> None:
        self.address = address
        self._local, self._device = local, device

    def run(self, tasks: Iterable[Task], *, on_progress: Callable[[float], None]) -> Generator[Ended, None, None]:
        """As `Workers.run`. Dask gives a dead worker's task to another."""
        return self._run([(None, [task]) for task in tasks], on_progress)

    def stream(self, slides: Iterable[_Assignment]) -> Iterator[Ended]:
        """As `runner.stream`. All of a slide's tasks go to one worker, which fetches it for itself."""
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
            _log.warning("The Dask cluster has no workers yet. Waiting for one.")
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
        _log.warning(account)
    if not gpus:
        os.environ.update(WITHOUT_GPUS)
    return gpus[0] if gpus else CPU


class SlurmCluster(Cluster):
    """The scheduler lives in this process, and admits only those who can read a key that is made for this run.

    dask-jobqueue writes the jobs' script. Its own cluster would wait for ever for a job that ended before its worker
    started, and would only log a refusal by `sbatch`, so the jobs are tended here.
    """

    def __init__(self, settings: SlurmSettings, store: Path, local: Workers, device: DeviceChoice) -> None:
        super().__init__("tls://127.0.0.1:0", local, device)
        self._settings, self._name = settings, f"wsi-assets-{uuid.uuid4().hex[:8]}"
        self._folder = store / "drafts" / uuid.uuid4().hex
        """The jobs' own, with the key and their logs."""
        self._started = ExitStack()
        self._jobs: set[str] = set()
        self._joined: set[str] = set()
        self._false_starts: list[str] = []
        """The last words of the jobs that have ended without a worker, since a worker last joined."""
        self._next_look = self._all_needed_at = 0.0
        self._reasons: set[str] = set()

    def describe(self) -> str:
        _require_interface(self._settings.interface)
        self._sbatch("--test-only", f"--chdir={self._folder.parents[2]}")
        return "Slurm: it would accept a worker's job."

    def close(self) -> None:
        with self._started:
            super().close()

    @cached_property
    def _client(self) -> "Client":
        _require_interface(self._settings.interface)
        _require_tools()
        import dask.config
        from distributed import Client, Scheduler, Security, SpecCluster

        security = Security.temporary()
        self._folder.mkdir(parents=True)
        self._started.callback(shutil.rmtree, self._folder, ignore_errors=True)
        (self._folder / _KEY).touch(mode=0o600)
        (self._folder / _KEY).write_text(f"{security.tls_worker_key}{security.tls_worker_cert}", encoding="ascii")
        options = {"protocol": "tls://", "security": security, "interface": self._settings.interface, "port": 0}
        scheduler = {"cls": Scheduler, "options": options | {"dashboard": False, "dashboard_address": _UNPUBLISHED}}
        try:
            with dask.config.set({"distributed.scheduler.http.routes": []}):
                cluster = SpecCluster(scheduler=scheduler, security=security, silence_logs=logging.CRITICAL)
        except RuntimeError as error:
            raise StudyError(f"[compute] {error} Check slurm.interface.") from None
        self._started.enter_context(cluster)
        self._started.callback(self._cancel, f"--name={self._name}")
        self.address = cluster.scheduler_address
        client = Client(cluster, set_as_default=False)
        client.forward_logging("wsi_assets")  # Such as that a job's GPU does not work.
        return client

    def _tend(self, tasks: int) -> None:
        """Keep a job for each task that is left, up to `jobs`."""
        if time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + _LOOK_EVERY_S
        jobs_at = {address: str(one["name"]) for address, one in self._client.scheduler_info(-1)["workers"].items()}
        if not self._joined.issuperset(jobs_at.values()):
            self._joined.update(jobs_at.values())
            self._false_starts.clear()
        with suppress(StudyError):  # A busy controller answers next time.
            self._look_at_queue(is_waiting=not jobs_at)
        wanted = min(tasks, self._settings.jobs)
        if len(self._jobs) <= wanted:
            self._all_needed_at = time.monotonic()
            self._submit(wanted)
        elif time.monotonic() - self._all_needed_at > _SPARE_FOR_S:
            busy = {jobs_at.get(address) for address, own in self._client.processing().items() if own}
            if spare := sorted(self._jobs - busy, key=int)[wanted - len(self._jobs) :]:
                self._cancel(*spare)
                self._jobs.difference_update(spare)

    def _look_at_queue(self, *, is_waiting: bool) -> None:
        lines = _call("squeue", "--all", "--noheader", f"--name={self._name}", "--format=%i|%r").splitlines()
        queued = {job: reason for job, _, reason in (line.partition("|") for line in lines)}
        for job in sorted(self._jobs - queued.keys()):
            if job in self._joined:
                _log.warning("Slurm's job %s has ended, and others take over its work. %s", job, self._last_words(job))
            else:
                self._false_starts.append(self._last_words(job))
        self._jobs.intersection_update(queued)
        if is_waiting and (news := set(queued.values()) - self._reasons - {"None"}):
            _log.warning("The jobs wait in Slurm's queue: %s.", ", ".join(sorted(news)))
            self._reasons |= news

    def _submit(self, wanted: int) -> None:
        logs = str(self._folder).replace("%", "%%")
        while len(self._jobs) < wanted and len(self._false_starts) < _MOST_FALSE_STARTS:
            try:
                answer = self._sbatch("--parsable", f"--chdir={self._folder}", f"--output={logs}/%j.log")
            except StudyError:
                if self._jobs:  # A user may have only so many, and those will do.
                    return
                raise
            self._jobs.add(answer.strip().partition(";")[0])
        if not self._jobs:
            raise WsiAssetsError(
                f"Slurm's jobs end before their workers start. {self._false_starts[-1]} The nodes must see the study "
                f"and {sys.executable}, and must reach {self.address}, which slurm.interface can change."
            )

    def _sbatch(self, *options: str) -> str:
        _require_tools()
        on_interrupt = signal.getsignal(signal.SIGINT)
        from dask_jobqueue.slurm import SLURMJob
        from distributed import Security

        if signal.getsignal(signal.SIGINT) is not on_interrupt:  # Its import makes Ctrl-C exit with 0, as if done.
            signal.signal(signal.SIGINT, on_interrupt)
        settings = self._settings
        job = SLURMJob(
            self.address,
            name="$SLURM_JOB_ID",
            job_name=self._name,
            queue=settings.partition,
            account=settings.account,
            walltime=settings.walltime,
            job_cpu=settings.cores,
            job_mem=f"{settings.memory_gb}G",
            job_extra_directives=["--no-requeue", *(["--gres=gpu:1"] * settings.gpus), *settings.options],
            python=f"exec {shlex.quote(sys.executable)}",  # Without cgroups, Slurm would lose it when its shell ends.
            cores=1,  # One task at a time, which uses all of the job's cores.
            memory="0",  # Slurm keeps the limit. Dask would pause a worker for holding an encoder.
            nanny=False,
            interface=settings.interface,
            protocol="tls://",
            security=Security(tls_ca_file=_KEY, tls_worker_cert=_KEY, tls_worker_key=_KEY),
            worker_extra_args=["--no-dashboard", "--dashboard-address", _UNPUBLISHED],
        )
        variables = WORKER_ENV | {"LOKY_MAX_CPU_COUNT": str(settings.cores)}
        return _call("sbatch", "--export=ALL", *options, script=job.job_script(), variables=variables)

    def _cancel(self, *jobs: str) -> None:
        try:
            _call("scancel", *jobs)
        except StudyError as error:
            _log.warning("%s The jobs end by themselves once this run has.", error)

    def _last_words(self, job: str) -> str:
        """Prefer Slurm's own, which tell of a limit on time or memory."""
        with suppress(OSError, IndexError):
            lines = (self._folder / f"{job}.log").read_text(encoding="utf-8", errors="replace").strip().splitlines()
            of_slurm = [line for line in lines if "slurmstepd" in line]
            return f'Its log says "{(of_slurm or lines)[-1]}".'
        return "It left no log."

    def _after_deaths(self, tasks: list[Task]) -> Iterator[Ended]:
        """A login node may try one slide, but is no place to train."""
        if tasks[0].stage.per.is_one_slide:
            return super()._after_deaths(tasks)
        remedy = "Raise slurm.walltime or slurm.memory_gb, and run again."
        return iter([ended(tasks[0], WsiAssetsError(f"Its jobs ended again and again before it was done. {remedy}"))])


def _require_interface(name: str | None) -> None:
    """Dask listens on its IPv4 address."""
    usable = [one for one, own in psutil.net_if_addrs().items() if any(at.family == socket.AF_INET for at in own)]
    if name and name not in usable:
        raise StudyError(
            f"[compute] slurm.interface is '{name}', and this machine has no such network with an IPv4 address. "
            f"{suggest(name, usable)}"
        )


def _require_tools() -> None:
    if not find_spec("dask_jobqueue"):
        raise missing_extra("compute.slurm", "dask")
    if not shutil.which("sbatch"):
        raise StudyError("[compute] slurm needs sbatch, which is not on the PATH. Run on a login node.")


def _call(*command: str, script: str = "", variables: dict[str, str] | None = None) -> str:
    finished = subprocess.run(command, input=script, env=os.environ | (variables or {}), capture_output=True, text=True)
    if finished.returncode:
        raise StudyError(f"[compute] Slurm refuses: {' '.join(finished.stderr.split())}. Check the keys of slurm.")
    return finished.stdout
