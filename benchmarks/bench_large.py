"""The memory that heatmaps of a slide of 100,000 x 100,000 pixels take."""

import shutil
import sys

import cv2
import imagecodecs
import numpy as np
import tifffile
from common import COMMAND, WORK, call, watch
from glas_layouts import big_slide, layouts_study

SIDE_PX, TILE_PX, PIECE_PX = 100_000, 512, 2048


def write_huge_slide(path):
    """Put tissue near each corner, so that every grid spans the whole slide and yet encoding takes seconds."""
    piece = tifffile.imread(big_slide(4, 5))[200 : 200 + PIECE_PX, 200 : 200 + PIECE_PX]
    glass = np.full((TILE_PX, TILE_PX, 3), 243, np.uint8)
    glass_jpeg = imagecodecs.jpeg8_encode(glass)
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for shrink in (1, 4, 16):
            small, side = (
                cv2.resize(piece, None, fx=1 / shrink, fy=1 / shrink, interpolation=cv2.INTER_AREA),
                SIDE_PX // shrink,
            )
            starts = [0, 88 * 1024 // shrink]

            def tile(top, left, small=small, starts=starts):
                within = [at - start for at in (top, left) for start in starts if 0 <= at - start < len(small)]
                if len(within) < 2:
                    return glass_jpeg
                cut, pixels = small[within[0] :, within[1] :][:TILE_PX, :TILE_PX], glass.copy()
                pixels[: len(cut), : len(cut)] = cut
                return imagecodecs.jpeg8_encode(pixels)

            tiff.write(
                (tile(top, left) for top in range(0, side, TILE_PX) for left in range(0, side, TILE_PX)),
                shape=(side, side, 3),
                dtype="uint8",
                tile=(TILE_PX, TILE_PX),
                compression="jpeg",
                subfiletype=int(shrink > 1),
                resolution=(2e4 / shrink,) * 2,
                resolutionunit="CENTIMETER",
            )


def render_full_cover():
    """Draw what a slide with no glass would give at the finest overlap: 39 million windows."""
    from wsi_assets.heatmaps.files import write_heatmap
    from wsi_assets.heatmaps.painting import Grid
    from wsi_assets.heatmaps.scoring import Heat, ScoredSlide
    from wsi_assets.recipes import HeatmapSettings
    from wsi_assets.slides.mask import TISSUE, TissueMask
    from wsi_assets.slides.opening import open_slide
    from wsi_assets.slides.patches import cut_patches
    from wsi_assets.slides.presets import Segmentation

    with open_slide(WORK / "huge.tiff") as slide:
        mask = TissueMask(np.full((6250, 6250), TISSUE, np.uint8), slide.bounds, slide.fields, 0.5)
        bag, rng = cut_patches(mask, Segmentation(), side_px=256), np.random.default_rng(0)
        values = cv2.resize(rng.random((400, 400), np.float32), (6235, 6235))
        heat = Heat("attention", [Grid((0, 0), 16, 256, values)], rng.random(len(bag), np.float32))
        write_heatmap(
            WORK / "huge_heatmap", ScoredSlide(heat, None, slide, bag, mask, {}), HeatmapSettings(smooth=True)
        )


if sys.argv[1:] == ["render"]:
    render_full_cover()
    sys.exit()
call(study := layouts_study(), "run", quietly=True)
write_huge_slide(WORK / "huge.tiff")
shutil.rmtree(study / "store/heatmap", ignore_errors=True)
options = ["--experiment", "glas", "--overlap", "0.95", "--out", WORK / "huge_heatmap", "--study", study]
seconds, peak_gb = watch([*COMMAND, "heatmap", WORK / "huge.tiff", *options])
print(f"Finest heatmap, from file to folder: {seconds:.0f} s, {peak_gb:.2f} GB.")
seconds, peak_gb = watch([sys.executable, __file__, "render"])
print(f"Drawing alone, with tissue everywhere: {seconds:.0f} s, {peak_gb:.2f} GB.")
