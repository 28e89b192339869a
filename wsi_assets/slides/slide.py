"""The one interface through which scans and photographs are read."""

import math
import struct
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import product
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.slides.files import BY_BIO_FORMATS

Pixels = NDArray[np.uint8]
Image = NDArray[Any]
"""What OpenCV takes and gives: RGB, one channel, or a mask of 0 and 1."""
MALFORMED = (ValueError, TypeError, AttributeError, LookupError, ArithmeticError, SyntaxError, EOFError, struct.error)
"""What follows from metadata that holds a null, a zero or text where something else belongs."""
MICRONS_PER_INCH = 25_400
_PRINTERS_DPI = (600, 720, 800, 1200, 1440, 2400, 4800)
"""Lower ones are coarser than any microscope anyway."""
_MAX_ASPECT = 1.05
unreadable = partial(UnusableSlideError, Status.UNREADABLE)
unsupported = partial(UnusableSlideError, Status.UNSUPPORTED)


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

    @property
    def mpp(self) -> float | None:
        """The side of a pixel, unless it has two or is a printer's."""
        if not self.x_mpp or self.is_oblong or is_printers_dpi(self.x_mpp):
            return None
        return (self.x_mpp + (self.y_mpp or self.x_mpp)) / 2

    @property
    def is_oblong(self) -> bool:
        return bool(self.x_mpp and self.y_mpp and max(self.x_mpp / self.y_mpp, self.y_mpp / self.x_mpp) > _MAX_ASPECT)


def is_printers_dpi(mpp: float) -> bool:
    return any(math.isclose(MICRONS_PER_INCH / mpp, dpi, rel_tol=0.002) for dpi in _PRINTERS_DPI)


class Slide(ABC):
    """An image pyramid that several threads may read at once."""

    def __init__(self, bounds: Box, downsamples: Sequence[float], scale: Scale, fields: Sequence[Box] = ()) -> None:
        self.bounds = bounds
        """The area that was imaged."""
        self.fields = tuple(fields) or (bounds,)
        """Areas that were imaged apart from each other: one per scene or photograph."""
        self.downsamples, self.scale, self.stated_mpp = tuple(downsamples), scale, scale.mpp
        self.doubts: dict[str, str] = {}
        """What opening skipped, corrected or doubts: a message for each kind."""
        self.read_otherwise: set[str] = set()
        """Why an earlier release gave other pixels for it, so that its features are not reused."""
        self.recolour: Callable[[Pixels], Pixels] | None = None
        """The last step in reading a patch. It comes after resampling, so that its cost is the same for any scanner."""
        self.open_files = ExitStack()

    @abstractmethod
    def read(self, x: int, y: int, *, level: int, width_px: int, height_px: int) -> Pixels:
        """Return RGB pixels of `level` from the level-0 point (x, y). What was not imaged is white."""

    def close(self) -> None:
        self.open_files.close()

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
    stated_downsamples: Mapping[int, float] = MappingProxyType({})
    """Those that the file states apart from its sizes, by level."""
    states_each_spacing = False
    """Whether each level states a resolution of its own. Those of OME-Zarr are often assumed to double."""
    icc_profile: bytes | None = None


def from_tiles(
    region: NDArray[Any], x: int, y: int, tile_shape: Sequence[int], tile_at: Callable[[int, int], NDArray[Any] | None]
) -> NDArray[Any]:
    """Fill a region whose corner is (x, y) with the tiles at each row and column. An absent one leaves it as it is."""
    (height, width, _), (down, across) = region.shape, tile_shape
    for top, left in product(range(y - y % down, y + height, down), range(x - x % across, x + width, across)):
        tile = tile_at(top // down, left // across)
        if tile is not None:
            seen = tile[max(y - top, 0) : y + height - top, max(x - left, 0) : x + width - left]
            region[max(top - y, 0) :, max(left - x, 0) :][: seen.shape[0], : seen.shape[1]] = seen
    return region


def unknown_kind(trait: str) -> UnusableSlideError:
    """Refuse a file that is sound."""
    return unsupported(
        f"{trait}, which cannot be read here. {BY_BIO_FORMATS}, and move the original out of the folder."
    )


@contextmanager
def decoding(subject: str = "The image or its metadata") -> Iterator[None]:
    """Turn what parsers and codecs raise for a damaged file into a status. A disk's or network's error is never one."""
    try:
        yield
    except NotImplementedError as error:
        raise unknown_kind(f"It is of a rare kind ({error})") from error
    except (*MALFORMED, RuntimeError, zlib.error, OSError) as error:
        if getattr(error, "errno", None):  # Those of gzip, Pillow and h5py have no number.
            raise
        raise unreadable(f"{subject} is damaged: {error}") from error


@contextmanager
def if_sound() -> Iterator[None]:
    """Pass over damage. It is reported by whatever comes to need that part of the file."""
    with suppress(UnusableSlideError), decoding():
        yield
