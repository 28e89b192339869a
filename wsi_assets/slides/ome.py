"""OME-TIFF, read through tifffile. OpenSlide refuses it, or misses its pyramid and resolution."""

import logging
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from defusedxml import ElementTree

from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.slides.openslide_file import square_mpp
from wsi_assets.slides.slide import Box, Pixels, Slide

_MICRONS = {"µm": 1, "μm": 1, "um": 1, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6}
_MAX_PIECE_PIXELS = 180e6

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # A file's faults become its status.


def is_ome(path: Path) -> bool:
    if path.suffix.lower() not in {".tif", ".tiff"}:
        return False
    try:
        with _decoding(), tifffile.TiffFile(path) as tiff:
            return bool(tiff.pages.first.is_ome)
    except UnusableSlideError:
        return False  # The next reader says what is wrong.


class OmeTiff(Slide):
    """The file's largest image: the others are its label and overview."""

    def __init__(self, path: Path) -> None:
        with _decoding():
            self._tiff = tifffile.TiffFile(path)
            try:
                self._open_largest()
            except BaseException:
                self.close()
                raise

    def _open_largest(self) -> None:
        import zarr  # Slow to import.

        images = ElementTree.fromstring(self._tiff.ome_metadata or "").findall("{*}Image/{*}Pixels")
        stated, series = max(zip(images, self._tiff.series, strict=False), key=lambda pair: pair[1].size)
        self._axes, sizes = series.axes, dict(zip(series.axes, series.shape, strict=True))
        self._colour_axis = next((axis for axis in "SC" if axis in sizes), None)
        channels = stated.findall("{*}Channel")
        glowing = any(channel.get("ContrastMethod") == "Fluorescence" or channel.get("Fluor") for channel in channels)
        if glowing or sizes.get("C", 1) not in {1, 3} or series.dtype not in (np.uint8, np.uint16):
            reason = "It is not an RGB or grey image, as in fluorescence. Only brightfield slides are supported."
            raise UnusableSlideError(Status.UNSUPPORTED, reason)
        if np.prod(series.keyframe.chunks[:2]) > _MAX_PIECE_PIXELS:
            raise UnusableSlideError(Status.UNSUPPORTED, "It is too large to be one piece. Save it with tiles.")
        self._planes = {axis: size // 2 for axis, size in sizes.items()}  # The middle of a focus stack.
        self._bits = max(8, int(stated.get("SignificantBits", 16))) if series.dtype == np.uint16 else 8
        self._levels: list[Any] = [
            zarr.open(series.aszarr(level=level, fillvalue=2**self._bits - 1), mode="r")  # Unscanned tiles are white.
            for level in range(len(series.levels))
        ]
        self.fields = (bounds := Box(0, 0, sizes["X"], sizes["Y"]),)
        self.bounds = bounds
        self.downsamples = tuple(sizes["X"] / level.shape[self._axes.index("X")] for level in self._levels)
        self.stated_mpp = square_mpp(*(_physical_size_um(stated, axis) for axis in "XY"))

    def read(self, x: int, y: int, *, level: int, width_px: int, height_px: int) -> Pixels:
        left, top = (round(at / self.downsamples[level]) for at in (x, y))
        spans = {"X": slice(max(left, 0), max(left + width_px, 0)), "Y": slice(max(top, 0), max(top + height_px, 0))}
        spans |= {self._colour_axis: slice(3)} if self._colour_axis else {}
        with _decoding():
            stored = self._levels[level][tuple(spans.get(axis, self._planes[axis]) for axis in self._axes)]
        kept = [axis for axis in self._axes if axis in spans]
        stored = np.atleast_3d(stored.transpose([kept.index(axis) for axis in sorted(kept, key="YXSC".index)]))
        region = np.full((height_px, width_px, 3), 255, np.uint8)
        within = region[max(-top, 0) :, max(-left, 0) :][: stored.shape[0], : stored.shape[1]]
        within[:] = np.minimum(stored[..., : 3 if stored.shape[2] == 3 else 1] >> (self._bits - 8), 255)
        return region

    def close(self) -> None:
        self._tiff.close()


def _physical_size_um(stated: Any, axis: str) -> float | None:
    size, unit = stated.get(f"PhysicalSize{axis}"), stated.get(f"PhysicalSize{axis}Unit", "µm")
    return float(size) * _MICRONS[unit] if size and unit in _MICRONS else None


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError, LookupError, SyntaxError, struct.error) as error:  # tifffile, codecs and XML.
        raise UnusableSlideError(Status.UNREADABLE, f"The OME-TIFF is damaged: {error}") from error
