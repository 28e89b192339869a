"""A remote slide or bag, and its copy in the scratch."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from wsi_assets.digests import digest, stat_signature
from wsi_assets.remote.client import RemoteObject, download
from wsi_assets.remote.scratch import Scratch

_T = TypeVar("_T")
_STREAMS = 8


@dataclass(frozen=True)
class RemoteFile:
    url: str
    parts: tuple[RemoteObject, ...]
    """As they were listed when the run began. Empty if it was not found then."""
    scratch: Scratch

    @cached_property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    @cached_property
    def place(self) -> Path:
        return self.scratch.place(digest([(self._name(part.url), part.version) for part in self.parts]), self.size)

    @property
    def path(self) -> Path:
        """Where its copy is while it is staged. It keeps its name, by which the readers tell formats."""
        return self._copy(self.url)

    @property
    def copies(self) -> list[Path]:
        return [self._copy(part.url) for part in self.parts]

    def fetch(self) -> None:
        """Download it, unless its copy is whole and untouched. The caller holds its place."""
        copies, note = self.copies, self.place / "whole"
        with FileLock(self.place / "fetching.lock"):
            with suppress(FileNotFoundError):
                if note.read_bytes() == stat_signature(copies).encode():
                    return
            _side_by_side(lambda part: download(part, self._copy(part.url)), self.parts)
            note.write_bytes(stat_signature(copies).encode())

    def _name(self, url: str) -> str:
        return url.removeprefix(f"{self.url.rpartition('/')[0]}/")

    def _copy(self, url: str) -> Path:
        return self.place / "files" / self._name(url)


@contextmanager
def on_disk(files: Sequence[RemoteFile]) -> Iterator[None]:
    """Have each file at its `path`, all at once."""
    if not files:
        yield
        return
    with files[0].scratch.holding([file.place for file in files]):
        _side_by_side(RemoteFile.fetch, files)
        yield


def _side_by_side(work: Callable[[_T], None], items: Sequence[_T]) -> None:
    """Work on the items in threads. After the first error, those that have not begun are dropped."""
    if len(items) == 1:  # Python waits for a pool's threads at exit, so Ctrl-C would wait for a whole slide.
        return work(items[0])
    with ThreadPoolExecutor(_STREAMS) as pool:
        list(pool.map(work, items))
    return None
