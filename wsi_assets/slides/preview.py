"""A picture for judging a mask at a glance."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from wsi_assets.slides.mask import GLASS, HOLE, TissueMask
from wsi_assets.slides.slide import Pixels

_SIDE_PX = 1024
_TISSUE_OUTLINE, _HOLE_OUTLINE = (0, 158, 115), (0, 90, 255)


def save_preview(pixels: Pixels, mask: TissueMask, path: Path) -> None:
    """Outline tissue in green and holes in blue."""
    zoom = _SIDE_PX / max(mask.labels.shape)
    size = (max(1, round(mask.labels.shape[1] * zoom)), max(1, round(mask.labels.shape[0] * zoom)))
    picture = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if zoom < 1 else cv2.INTER_CUBIC)
    labels = cv2.resize(mask.labels, size, interpolation=cv2.INTER_NEAREST_EXACT)
    for region, colour in ((labels != GLASS, _TISSUE_OUTLINE), (labels == HOLE, _HOLE_OUTLINE)):
        outlines, _ = cv2.findContours(region.astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        cv2.drawContours(picture, outlines, -1, colour, 4, cv2.LINE_AA)
    Image.fromarray(picture).save(path, quality=85)
