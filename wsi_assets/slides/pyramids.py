"""Write a picture as a slide."""

from pathlib import Path

import cv2
import numpy as np
import tifffile

from wsi_assets.slides.slide import Pixels


def write_pyramid(path: Path, pixels: Pixels, *, mpp: float | None, compression: str = "jpeg") -> None:
    """Save a tiled TIFF that OpenSlide opens, each level four times smaller than the last."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(path, bigtiff=pixels.nbytes > 2**31) as tiff:
        for level in range(8):
            per_cm = 1e4 / mpp / 4**level if mpp else 1
            tiff.write(
                pixels,
                tile=(256, 256),
                photometric="rgb",
                compression=compression,
                subfiletype=int(level > 0),
                resolution=(per_cm, per_cm),
                resolutionunit="CENTIMETER" if mpp else "NONE",
                metadata=None,
            )
            if min(pixels.shape[:2]) < 512:
                break
            pixels = np.asarray(cv2.resize(pixels, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA))
