"""How much of a slide is out of focus, from a few spots spread over its tissue."""

import cv2
import numpy as np

from wsi_assets.slides.mask import TISSUE, TissueMask
from wsi_assets.slides.patch_bag import PatchBag
from wsi_assets.slides.slide import Pixels, Slide

_SPOTS, _SPOT_PX, _SPOT_MPP = 24, 128, 1.0
_LEAST_CONTRAST = 4
_BLURRED_BELOW = 0.25
"""Sharp tissue scores 0.4 to 0.7, and about 0.2 once blurred by 2 µm."""


def blurred_share(slide: Slide, mask: TissueMask) -> float | None:
    """Return None where the scan is too coarse to tell, or has nothing to focus on."""
    cells = np.flatnonzero(mask.labels == TISSUE)
    if mask.source_mpp > 1.25 * _SPOT_MPP or len(cells) == 0:
        return None
    count = min(_SPOTS, 1 + int(mask.tissue_mm2 / (_SPOT_PX * _SPOT_MPP / 1000) ** 2))
    rows, columns = np.unravel_index(np.random.default_rng(0).choice(cells, count), mask.labels.shape)
    side_px = _SPOT_PX * _SPOT_MPP / mask.source_mpp
    centres = (np.stack([columns, rows], axis=1) + 0.5) * mask.scale
    corners = np.clip(centres - side_px / 2, 0, np.maximum(np.subtract(mask.bounds[2:], side_px), 0)) + mask.bounds[:2]
    spots = PatchBag(corners.astype(np.int64), side_px, mask.source_mpp)
    scores = [sharpness(spots.read(slide, index, size_px=_SPOT_PX)) for index in range(count)]
    judged = [score < _BLURRED_BELOW for score in scores if score is not None]
    return float(np.mean(judged)) if judged else None


def sharpness(pixels: Pixels) -> float | None:
    """Return the share of edge strength that a slight blur takes away. What is blurred already loses little."""
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY).astype(np.float32)
    if grey.std() < _LEAST_CONTRAST:
        return None
    before, after = (np.abs(np.gradient(image)).mean() for image in (grey, cv2.GaussianBlur(grey, (0, 0), 1.5)))
    return float(1 - after / before)
