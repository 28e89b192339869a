"""The real biopsy from its file to its features, with the default encoder, beside LazySlide with the same network.

With `part`, only one square of it, which takes a minute and not ten.
"""

import sys

import cv2
import numpy as np
from bench_features import lazyslide, ours
from biopsy_at_40x import BIOPSY
from common import WORK

from wsi_assets.slides.mask import read_overview
from wsi_assets.slides.opening import open_slide
from wsi_assets.slides.synthetic import write_pyramid

SIDE_PX = 4096


def darkest_square():
    if not (path := WORK / "biopsy_part.tiff").exists():
        with open_slide(BIOPSY) as slide:
            grey = read_overview(slide, slide.stated_mpp).pixels.mean(axis=2)
            shrink = slide.bounds.width / grey.shape[1]
            _, _, centre, _ = cv2.minMaxLoc(cv2.blur(grey, (round(SIDE_PX / shrink),) * 2))
            x, y = np.round(np.multiply(centre, shrink) - SIDE_PX / 2).astype(int).tolist()
            write_pyramid(path, slide.read(x, y, level=0, width_px=SIDE_PX, height_px=SIDE_PX), mpp=slide.stated_mpp)
    return path


if __name__ == "__main__":
    path = darkest_square() if sys.argv[1:] == ["part"] else BIOPSY
    rate, _, _ = ours(path, "exact")
    version, patches, their_rate = lazyslide(path)
    print(f"LazySlide {version}: {patches} patches, {their_rate:.1f} a second. Ratio {rate / their_rate:.2f}.")
