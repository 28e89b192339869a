"""A pyramid of chunked arrays with named axes, as TIFF series and OME-Zarr images both are."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from wsi_assets.doubts import Doubt
from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.slides.bit_depth import used_bits
from wsi_assets.slides.channels import Channel, rgb_order
from wsi_assets.slides.damage import decoding
from wsi_assets.slides.resolution import square_mpp
from wsi_assets.slides.slide import Box, Pixels, Scale, StoredPyramid


class ArrayPyramid(StoredPyramid):
    """`axes` has a letter for each dimension: Y and X, S or C for colour, and any other for a stack of planes."""

    def __init__(
        self, levels: Sequence[Any], axes: str, *, bits: int, scale: Scale, channels: Sequence[Channel]
    ) -> None:
        self._levels, self._axes, self._bits = levels, axes, bits
        sizes = dict(zip(axes, levels[0].shape, strict=True))
        if sizes.get("C", 1) not in {1, 3} or levels[0].dtype.kind != "u" or levels[0].dtype.itemsize > 2:
            raise not_brightfield()
        self._colour_axis = next((axis for axis in "SC" if axis in sizes), None)
        self._order, doubts = rgb_order(channels if self._colour_axis == "C" and sizes["C"] == 3 else ())
        self.doubts.update(doubts)
        if bits == 16:
            with suppress(UnusableSlideError), decoding():  # Damage is reported by whatever needs those pixels.
                self._bits = used_bits(levels[-1], axes)
        if self._bits != bits:
            self.doubts[Doubt.BIT_DEPTH_INFERRED] = (
                f"It stores 16 bits, but its values fit {self._bits}, so {2**self._bits - 1} is taken for white."
            )
        self._planes = {axis: size // 2 for axis, size in sizes.items()}  # The middle of a focus stack.
        self.bounds = Box(0, 0, sizes["X"], sizes["Y"])
        self.fields = (self.bounds,)
        self.level_sizes = tuple((level.shape[axes.index("X")], level.shape[axes.index("Y")]) for level in levels)
        self.downsamples = tuple(sizes["X"] / width for width, _ in self.level_sizes)
        self.scale, self.stated_mpp = scale, square_mpp(scale)
        planes = np.prod([size for axis, size in sizes.items() if axis not in ("X", "Y", self._colour_axis)])
        if planes > 1:
            self.doubts[Doubt.ONE_PLANE_OF_SEVERAL] = f"It is a stack of {planes} planes. The middle one is read."

    def read(self, x: int, y: int, *, level: int, width_px: int, height_px: int) -> Pixels:
        left, top = (round(at / self.downsamples[level]) for at in (x, y))
        spans = {"X": slice(max(left, 0), max(left + width_px, 0)), "Y": slice(max(top, 0), max(top + height_px, 0))}
        spans |= {self._colour_axis: slice(3)} if self._colour_axis else {}
        with decoding():
            stored = self._levels[level][tuple(spans.get(axis, self._planes[axis]) for axis in self._axes)]
        kept = [axis for axis in self._axes if axis in spans]
        stored = np.atleast_3d(stored.transpose([kept.index(axis) for axis in sorted(kept, key="YXSC".index)]))
        if self._order != sorted(self._order):
            stored = stored[..., self._order]
        region = np.full((height_px, width_px, 3), 255, np.uint8)
        within = region[max(-top, 0) :, max(-left, 0) :][: stored.shape[0], : stored.shape[1]]
        within[:] = np.minimum(stored[..., : 3 if stored.shape[2] == 3 else 1] >> (self._bits - 8), 255)
        return region

    def close(self) -> None:
        """Whoever opened the file closes it."""


def not_brightfield() -> UnusableSlideError:
    reason = "It is not an RGB or grey image, as in fluorescence. Only brightfield slides are supported."
    return UnusableSlideError(Status.UNSUPPORTED, reason)
