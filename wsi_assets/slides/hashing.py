"""Hash a slide, whatever files it is made of."""

from collections.abc import Callable, Sequence
from pathlib import Path

from wsi_assets.digests import digest
from wsi_assets.slides.files import is_zarr


def slide_hash(path: Path, parts: Sequence[Path], hash_of: Callable[[Sequence[Path]], str]) -> str:
    """Names count only within a Zarr, where they say where each chunk lies."""
    if parts != [path] and is_zarr(path):
        return digest(hash_of(parts), [part.relative_to(path).as_posix() for part in parts])
    return hash_of(parts)
