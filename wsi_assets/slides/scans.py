"""Scanner formats, read through OpenSlide."""

from pathlib import Path

import cv2
import numpy as np
import openslide
from PIL import Image

from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.slides.slide import Box, Pixels, Slide

_MAX_PIXEL_ASPECT = 1.05


def is_scan(path: Path) -> bool:
    return openslide.OpenSlide.detect_format(path) is not None


class Scan(Slide):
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

    def read(self, x: int, y: int, *, level: int, width_px: int, height_px: int) -> Pixels:
        try:
            region = self._slide.read_region((x, y), level, (width_px, height_px))
        except openslide.OpenSlideError as error:
            raise UnusableSlideError(Status.UNREADABLE, f"It is damaged near ({x}, {y}): {error}") from error
        rgba = np.asarray(region)
        if rgba[..., 3].min() < 255:  # Dropping alpha would turn unscanned glass black.
            rgba = np.asarray(Image.alpha_composite(Image.new("RGBA", region.size, "white"), region))
        return np.asarray(cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB), np.uint8)

    def close(self) -> None:
        self._slide.close()


def square_mpp(stated_x: str | float | None, stated_y: str | float | None) -> float | None:
    if stated_x is None:
        return None
    finer, coarser = sorted((float(stated_x), float(stated_y or stated_x)))
    if finer > 0 and coarser / finer > _MAX_PIXEL_ASPECT:
        raise UnusableSlideError(Status.UNSUPPORTED, f"Its pixels are not square: {finer:g} by {coarser:g} µm.")
    return (finer + coarser) / 2
