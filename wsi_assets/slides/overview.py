"""A slide shrunk to a fixed physical scale."""

from dataclasses import dataclass

import cv2
import numpy as np

from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.slides.slide import Box, Pixels, Slide

OVERVIEW_MPP = 8.0
_MAX_SIDE_MM = 160
_BLOCK_PX = 2048


@dataclass(frozen=True)
class Overview:
    """The imaged area of a slide, whose `bounds` its pixels span exactly."""

    pixels: Pixels
    bounds: Box
    fields: tuple[Box, ...]
    source_mpp: float

    @property
    def mpp(self) -> float:
        return float(self.source_mpp * self.bounds.width / self.pixels.shape[1])


def read_overview(slide: Slide, source_mpp: float, *, mpp: float = OVERVIEW_MPP, box: Box | None = None) -> Overview:
    """Shrink block by block, so that a huge slide with no pyramid needs little memory."""
    bounds = box or slide.bounds
    if (side_mm := max(bounds.width, bounds.height) * source_mpp / 1000) > _MAX_SIDE_MM * len(slide.fields):
        reason = f"At {source_mpp:g} µm/px it would be {side_mm:.0f} mm long. Set the true source_mpp."
        raise UnusableSlideError(Status.NO_RESOLUTION, reason)
    shrink = max(1.0, mpp / source_mpp)
    level = slide.level_for(shrink)
    width, height = max(1, round(bounds.width / shrink)), max(1, round(bounds.height / shrink))
    scale_x, scale_y = bounds.width / width, bounds.height / height
    downsample = slide.downsamples[level]
    step = max(1, int(_BLOCK_PX * downsample / shrink))

    pixels = np.empty((height, width, 3), np.uint8)
    for top in range(0, height, step):
        for left in range(0, width, step):
            block = pixels[top : top + step, left : left + step]
            rows, columns, _ = block.shape
            region = slide.read(
                bounds.x + round(left * scale_x),
                bounds.y + round(top * scale_y),
                level=level,
                width_px=max(1, round(columns * scale_x / downsample)),
                height_px=max(1, round(rows * scale_y / downsample)),
            )
            block[:] = cv2.resize(region, (columns, rows), interpolation=cv2.INTER_AREA)
    return Overview(pixels, bounds, slide.fields, source_mpp)
