"""Operations on masks of 0 and 1, with sizes in µm."""

from collections.abc import Callable

import cv2
import numpy as np
from cv2.typing import MatLike

from wsi_assets.slides.slide import Pixels

_LARGEST_DISC_PX = 27


def odd_px(length_um: float, mpp: float) -> int:
    return 2 * int(length_um / mpp / 2 + 0.01) + 1


def morph(mask: MatLike, operation: int, width_um: float, mpp: float) -> Pixels:
    """Apply one of OpenCV's operations with a disc, or with a square where a disc would be slow."""
    pad = odd_px(width_um, mpp)
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE if pad <= _LARGEST_DISC_PX else cv2.MORPH_RECT, (pad, pad))
    # Without padding, closing would join every piece near the border to the border.
    padded = cv2.copyMakeBorder(mask, pad, pad, pad, pad, cv2.BORDER_REPLICATE)
    return np.ascontiguousarray(cv2.morphologyEx(padded, operation, disc)[pad:-pad, pad:-pad], np.uint8)


def pieces_with(mask: Pixels, evidence: Pixels, *, share: float) -> Pixels:
    """Return the connected pieces of `mask` that `evidence` covers by more than this share."""
    if not evidence.any():
        return np.zeros_like(mask)
    count, pieces, stats, _ = cv2.connectedComponentsWithStats(mask)
    covered = np.bincount(np.asarray(pieces, np.int32)[evidence > 0], minlength=count)
    chosen = covered > share * stats[:, cv2.CC_STAT_AREA]
    kept, inside = np.zeros_like(mask), mask > 0
    kept[inside] = chosen[np.asarray(pieces, np.int32)[inside]]
    return kept


def pieces_shaped(mask: Pixels, fits: Callable[[MatLike], bool]) -> Pixels:
    """Return the connected pieces of `mask` whose outline fits."""
    outlines, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    chosen = cv2.drawContours(np.zeros_like(mask), list(filter(fits, outlines)), -1, 1, cv2.FILLED)
    return np.asarray(chosen, np.uint8) & mask
