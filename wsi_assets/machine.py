"""The cores, memory and GPUs that this process really has. Importing this costs no PyTorch."""

import ctypes
import sys
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple, TypeVar

import loky
import psutil

from wsi_assets.errors import GpuError, StudyError

_In = TypeVar("_In")
_Out = TypeVar("_Out")
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}
"""By controller: none in version 2 of control groups."""
CPU, AUTO, EVERY_GPU = "cpu", "auto", "cuda"
DeviceChoice = str | tuple[str, ...]
"""One of those three, or GPUs by number, as `[compute] device` gives it."""
WITHOUT_GPUS = {"CUDA_VISIBLE_DEVICES": ""}
"""The environment of a process that must open no context on any."""
_OUT_OF_MEMORY = ("out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED", "unable to find an engine")
_FAULTS = ("CUDA error", "cuDNN error")
_ADVICE = "docs/performance.md says which driver and PyTorch each card needs."


@cache
def cores() -> int:
    return int(loky.cpu_count())


@cache
def memory_bytes() -> int:
    return min([psutil.virtual_memory().total, *cgroup_memory_limits(Path("/"))])


def cgroup_memory_limits(root: Path) -> Iterator[int]:
    """Yield the limits of this process's control group and of those above it, where Slurm sets them."""
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controller, group = line.split(":", 2)
        for folder in (Path(group), *Path(group).parents) if controller in _LIMIT_FILES else ():
            file = root / "sys/fs/cgroup" / controller / folder.relative_to("/") / _LIMIT_FILES[controller]
            limit = file.read_text().strip() if file.exists() else ""
            if limit.isdecimal():
                yield int(limit)


class Survey(NamedTuple):
    gpus: tuple[str, ...]
    """Those to use, such as cuda:0. With none, work runs on the CPU."""
    account: str
    """What is used and why, in sentences."""


def survey_without_trial(choice: DeviceChoice) -> Survey | None:
    """Return None unless the CPU is the plain answer, as it is on most machines."""
    if choice == CPU:
        return Survey((), 'Work runs on the CPU, since compute.device is "cpu".')
    if choice == AUTO and not _may_have_driver():
        return Survey((), "Work runs on the CPU, since no GPU driver is installed.")
    return None


def survey(choice: DeviceChoice) -> Survey:
    """Try each GPU once. One that was asked for must work, and `auto` goes on without those that do not."""
    if plain := survey_without_trial(choice):
        return plain
    present, why_none = _present()
    wanted = present if isinstance(choice, str) else choice
    faults = {
        gpu: _fault_of(gpu) if gpu in present else why_none or f"PyTorch sees only {', '.join(present)}."
        for gpu in dict.fromkeys(wanted)
    }
    gpus = tuple(gpu for gpu in wanted if not faults[gpu])
    complaints = [f"{gpu} cannot be used: {fault}" for gpu, fault in faults.items() if fault]
    if not gpus or (complaints and not isinstance(choice, str)):
        return without_working_gpu(choice, " ".join(complaints) or why_none)
    import torch

    used = ", ".join(f"{gpu} ({torch.cuda.get_device_name(gpu)})" for gpu in dict.fromkeys(gpus))
    return Survey(gpus, " ".join([f"Work runs on {used}.", *complaints, *([_ADVICE] if complaints else [])]))


def without_working_gpu(choice: DeviceChoice, why: str) -> Survey:
    if choice != AUTO:
        raise StudyError(f'[compute] {why} {_ADVICE} To go on without, set device = "cpu".')
    return Survey((), f"Work runs on the CPU. {why} {_ADVICE}")


@contextmanager
def repeatable(device: str, *, strictly: bool = True) -> Iterator[None]:
    """Make a GPU add in a fixed order, and keep float32's digits. Strictly, a layer that cannot do so raises."""
    if device == CPU:
        yield
        return
    import torch

    make_current(device)
    torch.use_deterministic_algorithms(True, warn_only=not strictly)
    try:
        with torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True, allow_tf32=False):
            yield
    finally:
        torch.use_deterministic_algorithms(False)


def make_current(device: str) -> None:
    """Some calls, such as Adam's step, open a context on the thread's current GPU, wherever their tensors lie."""
    import torch

    if device.startswith("cuda"):
        torch.cuda.set_device(device)


def as_gpu_error(error: BaseException, gpu: str) -> GpuError | None:
    """Return None unless the GPU is to blame. A plug-in's fault arrives inside an error of ours."""
    causes = [one for one in (error, error.__cause__) if isinstance(one, RuntimeError)]
    if any(map(is_out_of_memory, causes)):
        return GpuError(
            f"The GPU {gpu} ran out of memory. End other work on it, name a larger one in compute.device, or lower "
            "hidisc.batch_images or training.batch_bags. Then run again: nothing is lost."
        )
    if fault := next((one for one in causes if str(one).startswith(_FAULTS)), None):
        return GpuError(f"The GPU {gpu} failed. {_first_line(fault)} Check it with `wsi-assets doctor`.")
    return None


def is_unrepeatable(error: BaseException) -> bool:
    return "does not have a deterministic implementation" in str(error)


def is_out_of_memory(error: BaseException) -> bool:
    """Only PyTorch's allocator has an error of its own for that. The driver, cuBLAS and cuDNN have words."""
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in _OUT_OF_MEMORY)


def _may_have_driver() -> bool:
    if sys.platform != "linux" or Path("/dev/kfd").exists():  # AMD's, which PyTorch also calls cuda.
        return True
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _present() -> tuple[tuple[str, ...], str]:
    """Return the GPUs that PyTorch sees, and why if there is none. It tells of an old driver only by a warning."""
    import torch

    if not torch.backends.cuda.is_built():
        return (), f"PyTorch {torch.__version__} was built without CUDA."
    with warnings.catch_warnings(record=True, action="always") as warned:
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    why_none = _first_line(warned[0].message) if warned else "PyTorch sees no GPU."
    return tuple(f"cuda:{index}" for index in range(count)), "" if count else why_none


def _fault_of(gpu: str) -> str | None:
    """A card can be listed and still have no kernels in this PyTorch, or no free memory."""
    import torch

    try:
        with warnings.catch_warnings(action="ignore"):
            ones = torch.ones(1, 8, 8, 8, device=gpu)
            total = (torch.conv2d(ones, ones[..., :3, :3]) @ ones[0, 0, :6]).sum().item()
    except Exception as error:  # A check that PyTorch deferred until first use raises no RuntimeError.
        return _first_line(error)
    return None if total == 8 * 3 * 3 * 6 * 6 * 8 else "A trial sum came out wrong."


def _first_line(message: object) -> str:
    return str(message).strip().partition("\n")[0].partition(" (Triggered")[0].rstrip(".") + "."


def has_bfloat16(device: str) -> bool:
    """Tell whether the device computes in it natively."""
    import torch

    if torch.device(device).type == "cuda":  # PyTorch's own test asks only of the current GPU.
        return bool(torch.version.hip) or torch.cuda.get_device_capability(device) >= (8, 0)
    return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))


def map_ahead(work: Callable[[_In], _Out], items: Iterable[_In], *, threads: int, ahead: int = 2) -> Generator[_Out]:
    """Keep each thread `ahead` items in front of the caller. `Executor.map` would hold every result at once."""
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[_Out]] = deque()
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > ahead * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
