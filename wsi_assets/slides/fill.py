"""Black fill: what some scanners and converters write where nothing was scanned."""

import cv2
import numpy as np
from cv2.typing import MatLike

from wsi_assets.slides.morphology import pieces_with
from wsi_assets.slides.slide import Pixels

_LIGHTEST_FILL = 40
_SHORTEST_SIDE_PX = 12
_DARKEST_LIT, _LEAST_LIT_SHARE = 120, 0.25


def find_fill(pixels: Pixels) -> Pixels:
    """Return black that is bounded mostly by the scan's border or by tiles. A pen does not follow rows and columns."""
    outlines, _ = cv2.findContours(black := _black(pixels), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    ruled = cv2.drawContours(np.zeros_like(black), list(filter(_is_ruled, outlines)), -1, 1)
    return pieces_with(black, np.asarray(ruled, np.uint8), share=0)


def is_lit_amid_fill(pixels: Pixels) -> bool:
    """Whether what is not black looks lit from behind: tinted, yet bright in every channel, as fluorescence is not."""
    scanned = pixels[_black(pixels) == 0]
    lowest, highest = scanned.min(axis=1), scanned.max(axis=1)
    lit = lowest > _DARKEST_LIT
    return bool((highest > lowest)[lit].any() and lit.mean() > _LEAST_LIT_SHARE)


def _black(pixels: Pixels) -> Pixels:
    return (cv2.inRange(pixels, np.full(3, 0), np.full(3, _LIGHTEST_FILL)) > 0).view(np.uint8)


def _is_ruled(outline: MatLike) -> bool:
    if len(outline) < 3 or (perimeter := cv2.arcLength(outline, closed=True)) < 3 * _SHORTEST_SIDE_PX:
        return False
    steps = np.abs(np.diff(outline[:, 0], axis=0, append=outline[0]))
    sides = steps.max(axis=1)[steps.min(axis=1) == 0]
    return bool(sides[sides >= _SHORTEST_SIDE_PX].sum() > perimeter / 2)
