"""The cores and memory that this process really has, in a container or a Slurm job too."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

import loky
import psutil

_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}
"""By controller: none in version 2 of control groups."""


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
            if file.exists() and (limit := file.read_text().strip()).isdecimal():
                yield int(limit)
