"""How much tissue the default mask loses from a real biopsy that is shrunk, faded or broken up by calculation.

    python benchmarks/biopsy.py

The slide is from the Histopathology Atlas (patolojiatlasi.com), CC BY 4.0.
"""

import cv2
import numpy as np
from common import DATA

from wsi_assets.slides.mask import TISSUE, Overview, read_overview
from wsi_assets.slides.opening import open_slide
from wsi_assets.slides.presets import Segmentation
from wsi_assets.slides.segmentation import segment
from wsi_assets.slides.slide import Box

MPP = 8
HAEMATOXYLIN = np.array([0.93, 1, 0.41])


def versions(pixels):
    """Yield a name, an overview and its tissue, which is whatever absorbed a tenth of the green as scanned."""
    glass = np.median(pixels[:60, :300], axis=(0, 1))
    density = -np.log(np.maximum(pixels, 1) / glass)
    tissue = cv2.medianBlur((density[..., 1] > 0.1).astype(np.uint8), 5)

    def lit(density):
        return np.clip(glass * np.exp(-density), 0, 255).round().astype(np.uint8)

    yield "As scanned", pixels, tissue
    for zoom in (0.25, 0.15):
        small = (cv2.resize(one, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA) for one in (pixels, tissue))
        yield f"Shrunk to {zoom:.0%} of its width", *small
    for side_px in (50, 25, 15):
        left = (np.indices(tissue.shape) % (side_px + 25) < side_px).all(axis=0)
        yield f"Cut into squares of {side_px * MPP} µm", lit(density * left[..., None]), tissue * left
    for strength in (0.25, 0.1):
        yield f"Faded to {strength:.0%}", lit(density * strength), tissue
    for strength in (0.2, 0.12):
        yield f"Haematoxylin alone, at {strength:.0%}", lit(density[..., 1:2] * HAEMATOXYLIN * strength), tissue


def main():
    with open_slide(DATA / "biopsy/colon_biopsy.tif") as slide:
        scanned = read_overview(slide, slide.stated_mpp).pixels
    print("| Version | Tissue, mm² | Lost | Glass kept, mm² | Doubts |")
    for name, pixels, tissue in versions(scanned):
        bounds = Box(0, 0, *tissue.shape[::-1])
        found = segment(Overview(pixels, bounds, (bounds,), MPP), Segmentation())
        kept, bare = found.mask.labels == TISSUE, cv2.dilate(tissue, np.ones((13, 13))) == 0
        tissue_mm2, glass_mm2 = (np.count_nonzero(area) * (MPP / 1000) ** 2 for area in (tissue, kept & bare))
        lost = 1 - kept[tissue > 0].mean()
        print(f"| {name} | {tissue_mm2:.1f} | {lost:.1%} | {glass_mm2:.2f} | {', '.join(found.doubts)} |")


if __name__ == "__main__":
    main()
