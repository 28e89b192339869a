"""The real biopsy enlarged to 40x, once or several times on one slide. Like Aperio's 40x scans, it has no 20x level.

The slide is from the Histopathology Atlas (patolojiatlasi.com), CC BY 4.0.
"""

from functools import cache

import cv2
import numpy as np
import simplejpeg
import tifffile
from common import DATA, WORK

from wsi_assets.slides.opening import open_slide

BIOPSY = DATA / "biopsy/colon_biopsy.tif"
MPP, TILE_PX, DOWNSAMPLES = 0.263, 256, (1, 4, 16)
_BLOCK_PX, _MARGIN_PX = 2048, 8


def stored_tiles(page, content):
    tiles = [content[at : at + size] for at, size in zip(page.dataoffsets, page.databytecounts, strict=True)]
    return np.array(tiles, object).reshape(page.chunked[:2])


@cache
def _tiles():
    """Return each level's grid of JPEG tiles."""

    def encoded(pixels, downsample):
        way = cv2.INTER_CUBIC if downsample == 1 else cv2.INTER_AREA
        margin = 2 * _MARGIN_PX // downsample
        pixels = cv2.resize(pixels, None, None, 2 / downsample, 2 / downsample, way)[margin:-margin, margin:-margin]
        rows = [np.hsplit(row, len(pixels) // TILE_PX) for row in np.vsplit(pixels, len(pixels) // TILE_PX)]
        return np.array([[simplejpeg.encode_jpeg(one.copy(), 80, "RGB", "420") for one in row] for row in rows], object)

    def block(x, y):
        side_px = _BLOCK_PX + 2 * _MARGIN_PX
        pixels = slide.read(x - _MARGIN_PX, y - _MARGIN_PX, level=0, width_px=side_px, height_px=side_px)
        return [encoded(pixels, downsample) for downsample in DOWNSAMPLES]

    if made := sorted(WORK.glob("biopsy_1x1_*.tiff")):  # Enlarging takes half a minute.
        with tifffile.TiffFile(made[0]) as tiff:
            return [stored_tiles(page, made[0].read_bytes()) for page in tiff.pages]
    with open_slide(BIOPSY) as slide:
        xs, ys = (range(0, side, _BLOCK_PX) for side in slide.bounds[2:])
        blocks = [[block(x, y) for x in xs] for y in ys]
    return [np.block([[one[level] for one in row] for row in blocks]) for level in range(len(DOWNSAMPLES))]


def biopsy_at_40x(across=1, mpp=MPP):
    """Return the path of a slide with `across` times `across` biopsies, which states this resolution."""
    if not (path := WORK / f"biopsy_{across}x{across}_at_{mpp}.tiff").exists():
        WORK.mkdir(exist_ok=True)
        with tifffile.TiffWriter(draft := path.with_suffix(".draft"), bigtiff=True) as tiff:
            for downsample, tiles in zip(DOWNSAMPLES, _tiles(), strict=True):
                repeated = np.tile(tiles, (across, across))
                tiff.write(
                    iter(repeated.ravel().tolist()),
                    shape=(*np.multiply(repeated.shape, TILE_PX).tolist(), 3),
                    dtype="uint8",
                    tile=(TILE_PX, TILE_PX),
                    compression="jpeg",
                    subfiletype=int(downsample > 1),
                    resolution=(1e4 / mpp / downsample,) * 2,
                    resolutionunit="CENTIMETER",
                    metadata=None,
                )
        draft.rename(path)
    return path
