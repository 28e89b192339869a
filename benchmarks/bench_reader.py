"""Reading alone, on one core: our reader against one `read_region` per patch."""

from itertools import product

import cv2
import numpy as np
import openslide
from common import DATA, timed
from glas_layouts import big_slide

from wsi_assets.slides.opening import open_slide
from wsi_assets.slides.patch_bag import PatchBag


def usual(path, bag):
    with openslide.OpenSlide(path) as slide:
        for corner in bag.coords.tolist():
            patch = slide.read_region(corner, 0, (bag.side_px,) * 2).convert("RGB").resize((256, 256))
    return np.asarray(patch)


def ours(path, bag):
    with open_slide(path) as slide:
        for index in range(len(bag)):
            patch = bag.read(slide, index, size_px=256)
    return patch


cv2.setNumThreads(1)
aperio = [DATA / "slides/CMU-1-Small-Region.svs", DATA / "slides/tcga-cr-7395-01a-01-ts1.svs"]
for path, side_px in product([big_slide(13, 14), *aperio], (256, 512)):
    width, height = openslide.OpenSlide(path).dimensions
    corners = [(x, y) for y in range(100, height - side_px, side_px) for x in range(100, width - side_px, side_px)]
    bag = PatchBag(np.array(corners[:600]), side_px, 0)
    slow, quick = (min(timed(lambda: read(path, bag))[0] for _ in range(3)) for read in (usual, ours))  # noqa: B023
    print(f"{path.name}, {side_px} px to 256: {len(bag) / quick:.0f} patches a second. Ratio {slow / quick:.1f}.")
