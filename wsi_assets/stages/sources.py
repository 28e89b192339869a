"""Read users' files so that a passing fault is never stored as a verdict on their content."""

from collections.abc import Iterator
from contextlib import contextmanager

from wsi_assets.digests import sample_hash
from wsi_assets.errors import UnusableSlideError, WsiAssetsError
from wsi_assets.slides.files import parts_of
from wsi_assets.slides.slide import Slide
from wsi_assets.stages.orders import SourceFile

_CHUNK_BYTES = 16 << 20


@contextmanager
def reading(source: SourceFile) -> Iterator[None]:
    """Fail, storing nothing, if the file is unreachable or is not the one that was planned."""
    require_reachable(source)
    try:
        yield
    except UnusableSlideError:
        _require_unchanged(source)
        # Decoders report a disk's fault as damage. Reading every byte raises the OSError behind it.
        for part in parts_of(source.path):
            with part.open("rb") as file:
                while file.read(_CHUNK_BYTES):
                    pass
        raise
    _require_unchanged(source)


def require_reachable(source: SourceFile) -> None:
    if not source.path.exists():
        raise WsiAssetsError(f"{source.path} is unreachable. Restore it, or remove its row from the sheet.")


def open_source(source: SourceFile) -> Slide:
    from wsi_assets.slides.opening import open_slide  # Cohorts of bags need no decoder.

    return open_slide(source.path, precut=source.precut)


def _require_unchanged(source: SourceFile) -> None:
    if sample_hash(parts_of(source.path)) != source.fingerprint:
        raise WsiAssetsError(f"{source.path} changed while it was being read. Run again.")
