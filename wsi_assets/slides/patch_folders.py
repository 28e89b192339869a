"""A folder of patches that were cut elsewhere, as a slide: one file per cell of a square grid."""

import math
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import cv2
import numpy as np
import tifffile

from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.slides.damage import MALFORMED
from wsi_assets.slides.mask import TISSUE, TissueMask
from wsi_assets.slides.photos import load_rgb, profile_of
from wsi_assets.slides.profiles import profile_doubts, to_srgb
from wsi_assets.slides.slide import Box, Pixels, Slide

_SRH_OFFSET = 5000


class PatchFolder(Slide):
    def __init__(self, paths: Sequence[Path], *, colour_profile: bool = False) -> None:
        self._paths, self._colour_profile = paths, colour_profile
        self._across = math.ceil(math.sqrt(len(paths)))
        self.side_px = len(load_patch(paths[0]))
        self.bounds = Box(0, 0, self._across * self.side_px, math.ceil(len(paths) / self._across) * self.side_px)
        self.fields = (self.bounds,)
        self.downsamples = (1.0,)
        self.stated_mpp = None
        if colour_profile:  # One tool cut them all, so the first speaks for the rest.
            self.doubts.update(profile_doubts([profile_of(paths[0])]))

    def mask(self, source_mpp: float) -> TissueMask:
        """Return one mask pixel per cell, which is tissue wherever there is a file."""
        cells = np.arange(self._across * self.bounds.height // self.side_px).reshape(-1, self._across)
        return TissueMask(
            np.where(cells < len(self._paths), TISSUE, 0).astype(np.uint8), self.bounds, self.fields, source_mpp
        )

    def read(self, x: int, y: int, *, level: int, width_px: int, height_px: int) -> Pixels:
        side = self.side_px
        rows, columns = (range(at // side, (at + size - 1) // side + 1) for at, size in ((y, height_px), (x, width_px)))
        canvas = np.full((len(rows), side, len(columns), side, 3), 255, np.uint8)
        for row, column in product(rows, columns):
            if 0 <= column < self._across and 0 <= (index := row * self._across + column) < len(self._paths):
                patch = cv2.resize(self._patch(self._paths[index]), (side, side), interpolation=cv2.INTER_AREA)
                canvas[row - rows[0], :, column - columns[0]] = patch
        return canvas.reshape(len(rows) * side, -1, 3)[y % side :, x % side :][:height_px, :width_px]

    def close(self) -> None:
        """No file stays open."""

    def _patch(self, path: Path) -> Pixels:
        return to_srgb(load_patch(path), profile_of(path) if self._colour_profile else None)


def load_patch(path: Path) -> Pixels:
    """Read an ordinary image, or the two 16-bit channels of stimulated Raman histology as the HiDisc paper does."""
    if path.suffix.lower() not in {".tif", ".tiff"}:
        return load_rgb(path)
    try:
        stored = tifffile.imread(path)
    except (*MALFORMED, RuntimeError) as error:  # What tifffile and its codecs raise for damage.
        raise UnusableSlideError(Status.UNREADABLE, f"{path.name} is damaged: {error}") from error
    if stored.dtype != np.uint16 or stored.ndim != 3 or 2 not in (stored.shape[0], stored.shape[2]):
        return load_rgb(path)
    first, second = np.moveaxis(stored, stored.shape.index(2), 0).astype(float)
    channels = np.stack([second - first + _SRH_OFFSET, first, second], axis=-1) / 65536
    return np.asarray(np.round(255 * channels.clip(0, 1)), np.uint8)
