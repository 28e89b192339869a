"""Tell whether files and folders have changed, without knowing what they mean. This imports no library."""

import hashlib
import os
import stat
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

RECEIPT = "last_run.json"
"""Where in the store the last run left its snapshot."""
_READ_BYTES = 1 << 20


@dataclass
class Snapshot:
    """Files and whole folders, each as it stood when it was first added. An absent one counts too."""

    passed_over: list[str]
    """Paths that are no part of the folders that hold them."""
    stamps: dict[str, str] = field(default_factory=dict)

    def add(self, paths: Iterable[Path]) -> None:
        for path in map(str, paths):
            if path not in self.stamps:
                self.stamps[path] = self._stamp(path)

    def is_current(self) -> bool:
        return all(self._stamp(path) == stamp for path, stamp in self.stamps.items())

    def _stamp(self, root: str) -> str:
        hasher = hashlib.sha256(_beginning_of(root))
        for path, found in walk(root, self.passed_over):
            hasher.update(os.fsencode(f"{path} {_state(found)}\n"))
        return hasher.hexdigest()


def walk(root: str, passed_over: Collection[str]) -> Iterator[tuple[str, os.stat_result | None]]:
    """Yield `root` and all below it but hidden folders, following links. None is for what cannot be reached."""
    waiting, visited = [root], set()
    while waiting:
        path = waiting.pop()
        try:
            found = os.stat(path)  # noqa: PTH116 - A large study has 100,000 of them, and pathlib would double the time.
            if stat.S_ISDIR(found.st_mode):
                if path != root and Path(path).name.startswith((".", "__pycache__")):
                    continue
                if (found.st_dev, found.st_ino) not in visited:
                    visited.add((found.st_dev, found.st_ino))
                    waiting += sorted(entry.path for entry in os.scandir(path) if entry.path not in passed_over)
        except OSError:
            yield path, None
        else:
            yield path, found


def _state(found: os.stat_result | None) -> object:
    """A folder's date is left out, since a passing lock or draft changes it."""
    if found is None or stat.S_ISDIR(found.st_mode):
        return found and found.st_mode
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _beginning_of(path: str) -> bytes:
    """A sheet may be saved twice within one tick of a clock, and a network share tells old dates until it is opened."""
    try:
        if not Path(path).is_file():
            return b""
        with Path(path).open("rb") as file:
            return file.read(_READ_BYTES)
    except OSError:
        return b""
