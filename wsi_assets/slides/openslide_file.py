"""Scanner formats, read through OpenSlide."""

from contextlib import ExitStack, closing, suppress
from pathlib import Path

import cv2
import numpy as np
import openslide
from PIL import Image

from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.slides.jpeg_tiles import JpegTiles
from wsi_assets.slides.slide import Box, Pixels, Slide

_MAX_PIXEL_ASPECT = 1.05
_PLAINLY_TILED = {"aperio", "generic-tiff"}
_COMPARED_PX = 64


def opens_in_openslide(path: Path) -> bool:
    return openslide.OpenSlide.detect_format(path) is not None


class OpenSlideFile(Slide):
    def __init__(self, path: Path) -> None:
        try:
            self._slide = openslide.OpenSlide(path)
        except openslide.OpenSlideError as error:
            raise UnusableSlideError(Status.UNREADABLE, f"OpenSlide cannot open it: {error}") from error
        stated = self._slide.properties
        width, height = self._slide.dimensions
        self.bounds = Box(
            int(stated.get("openslide.bounds-x", 0)),
            int(stated.get("openslide.bounds-y", 0)),
            int(stated.get("openslide.bounds-width", width)),
            int(stated.get("openslide.bounds-height", height)),
        )
        self.fields = (self.bounds,)
        self.downsamples = self._slide.level_downsamples
        self.stated_mpp = square_mpp(stated.get("openslide.mpp-x"), stated.get("openslide.mpp-y"))
        self._tiles = self._faithful_tiles(path) if stated["openslide.vendor"] in _PLAINLY_TILED else None

    def read(self, x: int, y: int, *, level: int, width_px: int, height_px: int) -> Pixels:
        if self._tiles and level == 0:
            with suppress(ValueError):
                return self._tiles.read(x, y, width_px, height_px)
        return self._painted(x, y, level, width_px, height_px)

    def close(self) -> None:
        self._slide.close()
        if self._tiles:
            self._tiles.close()

    def _faithful_tiles(self, path: Path) -> JpegTiles | None:
        """Take the quicker reader only where it is seen to give OpenSlide's pixels."""
        with suppress(ValueError), ExitStack() as unless_faithful:
            tiles = unless_faithful.enter_context(closing(JpegTiles(path)))
            corner, size = tiles.busiest_corner, (_COMPARED_PX, _COMPARED_PX)
            if np.array_equal(tiles.read(*corner, *size), self._painted(*corner, 0, *size)):
                unless_faithful.pop_all()
                return tiles
        return None

    def _painted(self, x: int, y: int, level: int, width_px: int, height_px: int) -> Pixels:
        try:
            region = self._slide.read_region((x, y), level, (width_px, height_px))
        except openslide.OpenSlideError as error:
            raise UnusableSlideError(Status.UNREADABLE, f"It is damaged near ({x}, {y}): {error}") from error
        rgba = np.asarray(region)
        if rgba[..., 3].min() < 255:  # Dropping alpha would turn unscanned glass black.
            rgba = np.asarray(Image.alpha_composite(Image.new("RGBA", region.size, "white"), region))
        return np.asarray(cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB), np.uint8)


def square_mpp(stated_x: str | float | None, stated_y: str | float | None) -> float | None:
    if stated_x is None:
        return None
    finer, coarser = sorted((float(stated_x), float(stated_y or stated_x)))
    if finer > 0 and coarser / finer > _MAX_PIXEL_ASPECT:
        raise UnusableSlideError(Status.UNSUPPORTED, f"Its pixels are not square: {finer:g} by {coarser:g} µm.")
    return (finer + coarser) / 2
