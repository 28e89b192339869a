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
