"""Start a worker's process. This imports little, so that the first can start while the command still loads."""

import atexit
import gc
import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

from loky import ProcessPoolExecutor

from wsi_assets.machine import WITHOUT_GPUS

WORKER_ENV = {
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e15",  # loky would take a loaded encoder for a leak, and restart the worker.
    "GOMP_SPINCOUNT": "1000",  # PyTorch's idle threads would spin, which is ruinous once another run shares the cores.
    # glibc would hand a training step's tensors back to the system, and fault them in again at the next.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(512 << 20),
}
_POLL_S = 0.25
_AHEAD: list[ProcessPoolExecutor] = []


@contextmanager
def start_ahead(modules: Sequence[str]) -> Iterator[None]:
    """Start the next worker that needs no GPU now, and have it import these. If it gets no work, it is killed."""
    _AHEAD.append(new_pool(sees_gpus=False))
    _AHEAD[-1].submit(_import_all, modules)
    try:
        yield
    finally:
        while _AHEAD:
            _AHEAD.pop().shutdown(kill_workers=True)


def new_pool(*, sees_gpus: bool) -> ProcessPoolExecutor:
    if _AHEAD and not sees_gpus:
        return _AHEAD.pop()
    environment = WORKER_ENV | ({} if sees_gpus else WITHOUT_GPUS)
    return ProcessPoolExecutor(1, initializer=_follow_parent, initargs=(os.getpid(),), env=environment)


def _import_all(modules: Sequence[str]) -> None:
    for module in modules:
        import_module(module)


def _follow_parent(parent: int) -> None:
    """Leave Ctrl-C to the run, and exit when the run is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_S)
        os._exit(1)

    gc.set_threshold(50_000)  # A task of 10,000 bags is many small objects, none of them garbage.
    atexit.register(gc.freeze)  # Nor need they be freed one by one, while the run waits.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
