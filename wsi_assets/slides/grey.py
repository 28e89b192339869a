"""Find tissue that has no colour, such as a silver stain. It is darker than glass and has grain, as shadows do not."""

from typing import NamedTuple

import cv2
import numpy as np

from wsi_assets.slides.morphology import morph, pieces_with
from wsi_assets.slides.slide import Pixels

_GRAIN_UM, _CELL_PX = 24, 3
"""Grain is measured on pixels of this size, and judged in cells of this many a side, which is cheap."""
_LIGHTEST = 240
_LEAST_GRAIN, _MOST_INK_GRAIN = 2, 1 / 50
"""In levels, and of the darkness."""
_SOME_GRAIN, _FAIR_GRAIN, _SURE_GRAIN = 0.25, 0.35, 0.6
"""Shares of the pixels. Dry ink and the dirt beside a coverslip reach about a half, but are not broad."""
_BROAD_UM = 1000
_SMALLEST_MM2 = 0.2
_AROUND = np.ones((3, 3), np.uint8)


class Grey(NamedTuple):
    """Masks of 0 and 1, or None where there is nothing."""

    sure: Pixels | None = None
    """Tissue, with a margin that holds its rim."""
    possible: Pixels | None = None
    """All that may be tissue, be it sure or not."""


def find_grey(pixels: Pixels, mpp: float, *, tissue: Pixels, stained: Pixels, marks: Pixels) -> Grey:
    """Look outside `tissue`. The glass must be white. What is `stained` is too small to keep, and counted as that."""
    step = max(1, round(_GRAIN_UM / mpp))
    side = step * _CELL_PX
    if min(tissue.shape) < len(_AROUND) * side:
        return Grey()
    grey = _means(np.asarray(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), np.uint8), step)
    least = np.maximum(_LEAST_GRAIN, (255 - np.arange(256)) * _MOST_INK_GRAIN).astype(np.uint8)
    rough = cv2.compare(cv2.absdiff(grey, cv2.medianBlur(grey, 3)), cv2.LUT(grey, least), cv2.CMP_GT)
    grain = cv2.blur(_means(np.asarray(rough, np.uint8), _CELL_PX), _AROUND.shape)
    rows, columns = grain.shape

    def cells(mask: Pixels) -> Pixels:
        return np.ascontiguousarray(mask[side // 2 :: side, side // 2 :: side][:rows, :columns])

    def spread(mask: Pixels) -> Pixels | None:
        if not mask.any():
            return None
        spare = [(0, length % side) for length in tissue.shape]
        return np.pad(mask.repeat(side, axis=1).repeat(side, axis=0), spare, mode="edge")

    dark = ((_means(grey, _CELL_PX) < _LIGHTEST) & (grain > 255 * _SOME_GRAIN)).view(np.uint8) & ~cells(tissue)
    grainy, marked = (grain > 255 * _SURE_GRAIN).view(np.uint8), cells(marks)
    free = pieces_with(_wide(dark & ~marked), 1 - cells(stained), share=0.5)
    # Dark grey can be wiped as black pen, and a thin grey core as a coverslip's edge.
    wiped = pieces_with(_wide(dark & marked), grainy, share=0.7)
    broad = morph(free, cv2.MORPH_OPEN, _BROAD_UM, side * mpp)
    textured = pieces_with(free, grainy | broad & (grain > 255 * _FAIR_GRAIN), share=0.5)
    sure = _clear_of_artefacts(textured, broad, marked, side * mpp)
    return Grey(spread(np.asarray(cv2.dilate(sure, _AROUND, iterations=2), np.uint8)), spread(free | wiped))


def _clear_of_artefacts(mask: Pixels, broad: Pixels, marks: Pixels, mpp: float) -> Pixels:
    """Drop specks, lines, smudges along a mark, and what lines the scan's border, as a frosted end does."""
    if not mask.any():
        return mask
    mask = pieces_with(mask, np.asarray(cv2.erode(mask, _AROUND, iterations=2), np.uint8), share=0.1)
    mask &= ~pieces_with(mask, np.asarray(cv2.dilate(marks, _AROUND, iterations=3), np.uint8), share=0.5)
    _, labels, stats, _ = cv2.connectedComponentsWithStats(mask)
    pieces = np.asarray(labels, np.int32)
    areas = stats[:, cv2.CC_STAT_AREA]
    on_border = np.bincount(np.concatenate([*pieces[[0, -1]], *pieces.T[[0, -1]]]), minlength=len(areas))
    broad_areas = np.bincount(pieces[broad > 0], minlength=len(areas))
    chosen = (areas * (mpp / 1000) ** 2 > _SMALLEST_MM2) & (on_border**2 <= broad_areas / 2)
    return mask & chosen.take(pieces).view(np.uint8)


def _wide(mask: Pixels) -> Pixels:
    return np.asarray(cv2.morphologyEx(mask, cv2.MORPH_OPEN, _AROUND, borderValue=0), np.uint8)


def _means(picture: Pixels, side: int) -> Pixels:
    """Return the mean of each whole square. A box filter is faster at this than a resize."""
    if side == 1:
        return picture
    rows, columns = (length - length % side for length in picture.shape)
    means = cv2.blur(picture, (side, side))[side // 2 : rows : side, side // 2 : columns : side]
    return np.ascontiguousarray(means, np.uint8)
