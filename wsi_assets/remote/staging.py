"""A remote slide or bag, and its copy in a bounded scratch folder that all of one user's processes share."""

import fcntl
import os
import shutil
import threading
import time
import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

from filelock import FileLock

from wsi_assets.digests import digest, stat_signature
from wsi_assets.errors import WsiAssetsError
from wsi_assets.remote.client import RemoteObject, download, side_by_side
from wsi_assets.shipped import cache_folder

if TYPE_CHECKING:  # A worker needs no pydantic.
    from wsi_assets.study.schema import ComputeSettings

_POLL_S = 0.2


@dataclass(frozen=True)
class Scratch:
    """A copy's folder is named with its size and made before the download, so names alone say how full it is."""

    folder: Path
    limit_bytes: int

    @classmethod
    def of(cls, compute: "ComputeSettings") -> Self:
        """The scratch deletes files, so it keeps to a folder of its own within the one that the study names."""
        folder = compute.scratch / f"wsi-assets-{os.getuid()}" if compute.scratch else cache_folder("scratch")
        return cls(folder, int(compute.scratch_gb * 1e9))

    def place(self, key: str, size: int) -> Path:
        return self.folder / "copies" / f"{key}-{size}"

    @contextmanager
    def holding(self, places: Sequence[Path], *, patient: bool = False) -> Iterator[None]:
        """Make room for the places, and keep them from eviction. Wait while others hold the room.

        What this thread holds already counts as its own need, unless it is `patient`: another will let go of that.
        """
        wanted, thread = {place.name for place in places}, f"{os.getpid()}.{threading.get_ident()}"
        lease = self.folder / "leases" / f"{thread}.{uuid.uuid4().hex}.txt"
        self._prepare()
        with ExitStack() as held:
            held.callback(lease.unlink, missing_ok=True)
            while True:
                with FileLock(self.folder / "room.lock"):
                    leases = self._live_leases()
                    own = (names for path, names in leases.items() if path.name.startswith(f"{thread}."))
                    self._require_room(wanted if patient else wanted.union(*own))
                    if self._make_room(wanted, keeping=wanted.union(*leases.values())):
                        lease.write_text("\n".join(wanted), encoding="ascii")
                        fcntl.flock(held.enter_context(lease.open("r+b")), fcntl.LOCK_EX)
                        break
                time.sleep(_POLL_S)
            yield

    def _prepare(self) -> None:
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            for name in ("copies", "leases"):
                (self.folder / name).mkdir(exist_ok=True)
        except OSError as error:
            raise WsiAssetsError(f"{self.folder} cannot be made ({error.strerror}). Correct compute.scratch.") from None

    def _require_room(self, names: Collection[str]) -> None:
        if (needed := _bytes_of(names)) > self.limit_bytes:
            what = "Its file needs" if len(names) == 1 else f"It reads {len(names)} files together, which need"
            raise WsiAssetsError(
                f"{what} {needed / 1e9:.3g} GB of scratch, and compute.scratch_gb is {self.limit_bytes / 1e9:g}. "
                "Raise that."
            )

    def _make_room(self, wanted: set[str], *, keeping: set[str]) -> bool:
        copies = self.folder / "copies"
        present = set(os.listdir(copies))  # noqa: PTH208 - There may be 100,000.
        if not wanted <= present and _bytes_of(keeping) > self.limit_bytes:
            return False
        excess = _bytes_of(present | wanted) - self.limit_bytes
        if excess > 0:  # The copy that was used longest ago goes first.
            for name in sorted(present - keeping, key=lambda name: (copies / name).stat().st_mtime_ns):
                shutil.rmtree(copies / name)
                excess -= _bytes_of([name])
                if excess <= 0:
                    break
        for name in wanted:
            (copies / name).mkdir(exist_ok=True)
            os.utime(copies / name)
        return True

    def _live_leases(self) -> dict[Path, set[str]]:
        """Return the places that each lease holds, and remove the leases of dead processes, whose locks are free."""
        live = {}
        for lease in (self.folder / "leases").glob("*.txt"):
            with suppress(FileNotFoundError), lease.open("r+", encoding="ascii") as file:  # Its holder may let go now.
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    lease.unlink()
                except BlockingIOError:
                    live[lease] = set(file.read().split())
        return live


def _bytes_of(names: Collection[str]) -> int:
    return sum(int(size) for name in names if (size := name.rpartition("-")[2]).isdigit())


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
            side_by_side(lambda part: download(part, self._copy(part.url)), self.parts)
            note.write_bytes(stat_signature(copies).encode())

    def _name(self, url: str) -> str:
        return url.removeprefix(f"{self.url.rpartition('/')[0]}/")

    def _copy(self, url: str) -> Path:
        return self.place / "files" / self._name(url)


@contextmanager
def on_disk(files: Sequence[RemoteFile]) -> Iterator[None]:
    """Have each file at its `path`, all at once."""
    with files[0].scratch.holding([file.place for file in files]) if files else nullcontext():
        side_by_side(RemoteFile.fetch, files)
        yield
