"""Turn scored windows into pictures of a bounded size."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.typing import NDArray

from wsi_assets.heatmaps.grid import Grid, Values
from wsi_assets.slides.mask import TISSUE, TissueMask
from wsi_assets.slides.slide import Box, Pixels

SCALE = cv2.applyColorMap(np.arange(256, dtype=np.uint8), cv2.COLORMAP_VIRIDIS).reshape(256, 3)[:, ::-1]
"""Viridis grows lighter all the way, so it reads without colour vision."""
WORD_COLOURS = ((230, 159, 0), (86, 180, 233), (0, 158, 115), (240, 228, 66), (0, 114, 178), (213, 94, 0), (0, 0, 0))
"""Okabe and Ito's, for a slide's commonest words. Their pink would vanish on eosin."""
OTHER_WORDS = (170, 170, 170)


@dataclass(frozen=True)
class Canvas:
    """A picture's pixels as points on the slide. It spans `box` exactly."""

    box: Box
    width: int
    height: int

    def centres(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return the level-0 x of each column and y of each row."""
        return (
            self.box.x + (np.arange(self.width) + 0.5) * self.box.width / self.width,
            self.box.y + (np.arange(self.height) + 0.5) * self.box.height / self.height,
        )

    def tissue(self, mask: TissueMask) -> NDArray[np.bool_]:
        return np.asarray(mask.on_grid(*self.centres()) == TISSUE)


def pixel_values(grids: Sequence[Grid], canvas: Canvas, mask: TissueMask, *, smooth: bool = False) -> Values:
    """Give each pixel of tissue the mean of the windows that cover it, and every other pixel NaN."""
    total, count = np.zeros((2, canvas.height, canvas.width), np.float32)
    for grid in grids:
        total += grid.covering(np.nan_to_num(grid.values), *canvas.centres())
        count += grid.covering(~np.isnan(grid.values), *canvas.centres())
    covered = (count > 0) & canvas.tissue(mask)
    values = np.divide(total, count, out=np.zeros_like(total), where=covered)
    if smooth:  # Dividing by the blurred cover keeps the glass from cooling the tissue's edge.
        side = 2 * int(grids[0].step_px * canvas.width / canvas.box.width) + 1
        blurred, cover = (cv2.GaussianBlur(layer, (side, side), 0) for layer in (values, covered.astype(np.float32)))
        np.divide(blurred, cover, out=values, where=covered)
    values[~covered] = np.nan
    return np.asarray(values, np.float32)


def passing(grids: Sequence[Grid], canvas: Canvas, mask: TissueMask, threshold: float) -> NDArray[np.bool_]:
    """Return the pixels where at least half of the covering windows reach the threshold."""
    votes = [replace(grid, values=np.heaviside(grid.values - np.float32(threshold), np.float32(1))) for grid in grids]
    return pixel_values(votes, canvas, mask) >= 0.5


def colour(values: Values, *, words: Sequence[int] | None = None) -> Pixels:
    """Return RGBA, clear where there is no value. With `words`, values name words, and these get colours."""
    palette = np.array(SCALE)
    if words is not None:
        palette = np.full((int(np.nanmax(values, initial=max(words))) + 1, 3), OTHER_WORDS, np.uint8)
        palette[list(words)] = WORD_COLOURS[: len(words)]
    indices = np.round(np.nan_to_num(values) * (255 if words is None else 1)).clip(0, len(palette) - 1)
    return np.dstack([palette[indices.astype(np.uint16)], np.where(np.isnan(values), np.uint8(0), np.uint8(255))])


def blend(tissue: Pixels, overlay: Pixels, opacity: float) -> Pixels:
    mixed = cv2.addWeighted(np.ascontiguousarray(overlay[..., :3]), opacity, tissue, 1 - opacity, 0)
    return np.asarray(np.where(overlay[..., 3:] > 0, mixed, tissue), np.uint8)
