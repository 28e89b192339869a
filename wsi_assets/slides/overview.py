"""A slide shrunk to a fixed physical scale, its black fill, and operations on its masks with sizes in µm."""

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np
from cv2.typing import MatLike

from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.slides.slide import Box, Pixels, Slide

OVERVIEW_MPP = 8.0
_MAX_SIDE_MM = 160
_BLOCK_PX = 2048
_LARGEST_DISC_PX = 27
_LIGHTEST_FILL = 40
_SHORTEST_SIDE_PX = 12
_DARKEST_LIT, _LEAST_LIT_SHARE = 120, 0.25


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


def odd_px(length_um: float, mpp: float) -> int:
    return 2 * int(length_um / mpp / 2 + 0.01) + 1


def morph(mask: MatLike, operation: int, width_um: float, mpp: float) -> Pixels:
    """Apply one of OpenCV's operations with a disc, or with a square where a disc would be slow."""
    if not mask.any():
        return np.zeros(mask.shape, np.uint8)
    pad = odd_px(width_um, mpp)
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE if pad <= _LARGEST_DISC_PX else cv2.MORPH_RECT, (pad, pad))
    # Without padding, closing would join every piece near the border to the border.
    padded = cv2.copyMakeBorder(mask, pad, pad, pad, pad, cv2.BORDER_REPLICATE)
    return np.ascontiguousarray(cv2.morphologyEx(padded, operation, disc)[pad:-pad, pad:-pad], np.uint8)


def pieces_with(mask: Pixels, evidence: Pixels, *, share: float) -> Pixels:
    """Return the connected pieces of `mask` that `evidence` covers by more than this share."""
    kept = np.zeros_like(mask)
    if not (mask & evidence).any():
        return kept
    count, pieces = cv2.connectedComponents(mask)
    piece = np.asarray(pieces, np.int32)[inside := mask > 0]
    covered = np.bincount(piece[evidence[inside] > 0], minlength=count)
    kept[inside] = (covered > share * np.bincount(piece, minlength=count))[piece]
    return kept


def pieces_shaped(mask: Pixels, fits: Callable[[MatLike], bool]) -> Pixels:
    """Return the connected pieces of `mask` whose outline fits."""
    outlines, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    chosen = cv2.drawContours(np.zeros_like(mask), list(filter(fits, outlines)), -1, 1, cv2.FILLED)
    return np.asarray(chosen, np.uint8) & mask


def area_mm2(mask: Pixels, mpp: float) -> float:
    return float(np.count_nonzero(mask) * (mpp / 1000) ** 2)


def whitened(pixels: Pixels, mask: Pixels) -> Pixels:
    """Return the picture with white in place of the mask."""
    return np.asarray(cv2.max(pixels, cv2.cvtColor(mask * np.uint8(255), cv2.COLOR_GRAY2RGB)), np.uint8)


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
