"""The owner's files, read so that a passing fault is never stored as a verdict on their content."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from wsi_assets.digests import cached_full_hash, full_hash, sample_hash, stat_signature
from wsi_assets.errors import UnreachableError, UnusableSlideError, WsiAssetsError
from wsi_assets.remote.staging import RemoteFile, on_disk
from wsi_assets.slides.files import parts_of, slide_hash

if TYPE_CHECKING:
    from wsi_assets.slides.slide import Slide

Kind = Literal["slide file", "patch folder", "bag file", "outline", "annotations", "weights", "model"]


@dataclass(frozen=True)
class SourceFile:
    """A file from outside the store. Its kind and fingerprint enter keys, and its path does not."""

    kind: Kind
    path: Path
    """A remote file is there only within `reading` or `staged`."""
    fingerprint: str
    hashes: frozenset[str] = field(default=frozenset(), compare=False)
    """Every hash by which a model may remember it."""
    stat: str | None = field(default=None, compare=False)
    """As it was when it was hashed."""
    remote: RemoteFile | None = field(default=None, compare=False)
    whole_hash: str | None = field(default=None, compare=False)
    """Of all its bytes. A remote file's is not known before it is downloaded."""

    @classmethod
    def read(cls, kind: Kind, path: Path) -> Self:
        stat = stat_signature(parts := parts_of(path))
        full, sample = (slide_hash(path, parts, hash_of) for hash_of in (cached_full_hash, sample_hash))
        return cls(kind, path, full, frozenset((full, sample)), stat, whole_hash=full)

    def as_input(self) -> tuple[str, str]:
        return self.kind, self.fingerprint

    @property
    def address(self) -> str:
        """Its path or URL, as its owner knows it."""
        return self.remote.url if self.remote else str(self.path)

    def hash_of_copy(self) -> str | None:
        """Within `reading`, hash a remote file as it would be on a disk. Its fingerprint is only the server's word."""
        return slide_hash(self.path, parts_of(self.path), full_hash) if self.remote else None

    def open(self, *, colour_profile: bool = False) -> "Slide":
        return self.opener(colour_profile=colour_profile)()

    def opener(self, *, colour_profile: bool = False) -> Callable[[], "Slide"]:
        """It can be sent to another process."""
        from wsi_assets.slides.opening import open_slide  # Cohorts of bags need no decoder.

        return partial(open_slide, self.path, precut=self.kind == "patch folder", colour_profile=colour_profile)

    def is_reachable(self) -> bool:
        return bool(self.remote.parts) if self.remote else self.path.exists()

    def require_reachable(self) -> None:
        if not self.is_reachable():
            raise UnreachableError(f"{self.address} is unreachable. Restore it, or remove its row from the sheet.")

    def require_unchanged(self) -> None:
        if self.stat is None or not self.path.exists():
            return
        parts = parts_of(self.path)
        if stat_signature(parts) != self.stat and slide_hash(self.path, parts, cached_full_hash) not in self.hashes:
            raise WsiAssetsError(f"{self.path} changed during the run. Run again.")


def staged(sources: Iterable[SourceFile]) -> AbstractContextManager[None]:
    """Keep a local copy of each remote source that is reachable, all at the same time, until the block ends."""
    return on_disk([source.remote for source in sources if source.remote and source.is_reachable()])


@contextmanager
def reading(source: SourceFile) -> Iterator[None]:
    """Read a source within this block. An unreachable file or a faulty disk raises an error that is never stored."""
    source.require_reachable()
    with staged([source]):
        try:
            yield
        except UnusableSlideError:
            # Decoders report a disk's fault as damage. This raises the OSError behind it.
            full_hash(source.remote.copies if source.remote else parts_of(source.path))
            raise


@contextmanager
def reading_bags() -> Iterator[None]:
    """Read bags that were found usable before. A fault now fails the task, and is not stored as a verdict."""
    try:
        yield
    except FileNotFoundError as error:
        raise WsiAssetsError(f"A bag is unreachable ({error}). Restore it, or remove its row from the sheet.") from None
    except UnusableSlideError as error:
        raise WsiAssetsError(f"A bag changed during the run. {error} Run again.") from None
