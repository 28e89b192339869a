"""The one interface through which scans and photographs are read."""

import struct
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from wsi_assets.errors import Status, UnusableSlideError

Pixels = NDArray[np.uint8]
MALFORMED = (ValueError, TypeError, AttributeError, LookupError, ArithmeticError, SyntaxError, EOFError, struct.error)
"""What follows from metadata that holds a null, a zero or text where something else belongs."""


class Box(NamedTuple):
    """A rectangle in level-0 pixels."""

    x: int
    y: int
    width: int
    height: int


class Scale(NamedTuple):
    """What a file says of its resolution, whether or not that is true."""

    x_mpp: float | None = None
    y_mpp: float | None = None
    objective_power: float | None = None
    is_nominal: bool = False
    """Whether its maker calls every scan of about 0.5 µm/px 20x. Others name the lens, whatever camera is behind it."""


class Slide(ABC):
    """An image pyramid that several threads may read at once."""

    bounds: Box
    """The area that was imaged."""
    fields: tuple[Box, ...]
    """Areas that were imaged apart from each other: one per scene or photograph."""
    downsamples: tuple[float, ...]
    stated_mpp: float | None
    """None also where `scale` gives oblong pixels or a printer's dpi."""
    scale: Scale = Scale()

    @cached_property
    def doubts(self) -> dict[str, str]:
        """What opening skipped, corrected or doubts: a message for each kind."""
        return {}

    @abstractmethod
    def read(self, x: int, y: int, *, level: int, width_px: int, height_px: int) -> Pixels:
        """Return RGB pixels of `level` from the level-0 point (x, y). What was not imaged is white."""

    @abstractmethod
    def close(self) -> None: ...

    def recolour(self, patch: Pixels) -> Pixels:
        """The last step in reading a patch. It comes after resampling, so that its cost is the same for any scanner."""
        return patch

    def level_for(self, downsample: float) -> int:
        """Return the coarsest level that is at least as fine as asked."""
        # Real ratios are a hair off, as in 4.0003.
        fine_enough = [level for level, own in enumerate(self.downsamples) if own <= downsample * 1.02]
        return max(fine_enough, default=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class StoredPyramid(Slide):
    """One image as its file stores it, before its levels have been checked."""

    level_sizes: tuple[tuple[int, int], ...]
    """Each level's width and height, padding included."""
    states_each_spacing = False
    """Whether each level states a resolution of its own. Those of OME-Zarr are often assumed to double."""

    def stated_downsamples(self) -> dict[int, float]:
        """Return the downsamples that the file states apart from its sizes, by level."""
        return {}

    @abstractmethod
    def icc_profile(self) -> bytes | None: ...


class SlideView(Slide):
    """Another slide, of which a subclass changes something."""

    def __init__(self, slide: Slide) -> None:
        self._slide = slide
        self.bounds, self.fields, self.downsamples = slide.bounds, slide.fields, slide.downsamples
        self.stated_mpp, self.scale = slide.stated_mpp, slide.scale
        self.doubts.update(slide.doubts)

    def read(self, x: int, y: int, *, level: int, width_px: int, height_px: int) -> Pixels:
        return self._slide.read(x, y, level=level, width_px=width_px, height_px=height_px)

    def close(self) -> None:
        self._slide.close()


# Turn what parsers and codecs raise for a damaged file into a status. A disk's or network's error is never one.


@contextmanager
def parsing() -> Iterator[None]:
    try:
        yield
    except MALFORMED as error:
        raise _damaged(error) from error


@contextmanager
def decoding() -> Iterator[None]:
    """As `parsing`, and for what tifffile, Zarr and their codecs raise besides."""
    try:
        yield
    except (*MALFORMED, RuntimeError, zlib.error) as error:
        raise _damaged(error) from error
    except OSError as error:
        if error.errno:  # That of gzip has no number.
            raise
        raise _damaged(error) from error


def _damaged(error: Exception) -> UnusableSlideError:
    return UnusableSlideError(Status.UNREADABLE, f"The image or its metadata is damaged: {error}")
