"""The cores and memory that this process really has, in a container too."""

from functools import cache
from pathlib import Path

import loky
import psutil

_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


@cache
def cores() -> int:
    return int(loky.cpu_count())


@cache
def memory_bytes() -> int:
    limits = [path.read_text().strip() for path in _CGROUP_LIMITS if path.exists()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdecimal())])
