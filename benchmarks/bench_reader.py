"""Reading alone, on one core: our reader against one `read_region` per patch.

With `half`, what decoding JPEG 2000 at half size would save, and what it would do to the default encoder's features.
"""

import struct
import sys
from itertools import product

import cv2
import imagecodecs
import numpy as np
import openslide
import tifffile
from common import DATA, WORK, timed
from glas_layouts import big_slide

from wsi_assets.slides.opening import open_slide
from wsi_assets.slides.patches import PatchBag
from wsi_assets_tests.support.aperio import RGB, YCBCR, write_aperio, ycbcr_tile

JPEG_2000 = DATA / "slides/tcga-cr-7395-01a-01-ts1.svs"
TILE_PX, MOST_PATCHES = 256, 600
NARROW, WIDE = (17, 17), (21, 47)
"""Tiles down and across. A row of patches on the wide one, 3 mm at 40x, has more tiles than OpenSlide keeps."""


def real_tiles():
    with tifffile.TiffFile(JPEG_2000) as tiff:
        page, content = tiff.pages.first, JPEG_2000.read_bytes()
        stored = [content[at : at + size] for at, size in zip(page.dataoffsets, page.databytecounts, strict=True)]
        return np.array(stored, object).reshape(page.chunked[:2])


def relaid(compression, down, across):
    """The real slide's tiles of tissue in rows. Like most 40x scans, and unlike the original, it has no 20x level."""
    if (path := WORK / f"{compression}_{across * TILE_PX}_px_wide.svs").exists():
        return path
    tiles = [one for one in real_tiles().flat if imagecodecs.jpeg2k_decode(one).mean() < 200]
    if compression == YCBCR:
        tiles = [ycbcr_tile(imagecodecs.jpeg2k_decode(one), resolutions=5, level=40, reversible=False) for one in tiles]
    laid = [tiles[index % len(tiles)] for index in range(down * across)]
    return write_aperio(path, laid, compression, shape=(down * TILE_PX, across * TILE_PX), tile_px=TILE_PX)


def usual(path, bag):
    with openslide.OpenSlide(path) as slide:
        for corner in bag.coords.tolist():
            slide.read_region(corner, 0, (bag.side_px,) * 2).convert("RGB").resize((256, 256))


def ours(path, bag):
    with open_slide(path) as slide:
        for index in range(len(bag)):
            bag.read(slide, index, size_px=256)


def grid(path, side_px):
    width, height = openslide.OpenSlide(path).dimensions
    corners = [(x, y) for y in range(100, height - side_px, side_px) for x in range(100, width - side_px, side_px)]
    return PatchBag(np.array(corners[:MOST_PATCHES]), side_px, 0)


def speeds():
    as_stored = product([big_slide(13, 14), DATA / "slides/CMU-1-Small-Region.svs", JPEG_2000], (256, 512))
    from_40x = [(relaid(compression, *size), 512) for compression, size in product((RGB, YCBCR), (NARROW, WIDE))]
    for path, side_px in [*as_stored, *from_40x]:
        bag = grid(path, side_px)
        slow, quick = np.min([[timed(lambda: read(path, bag))[0] for read in (usual, ours)] for _ in range(2)], axis=0)  # noqa: B023
        print(f"{path.name}, {side_px} px to 256: {len(bag) / quick:.0f} patches a second. Ratio {slow / quick:.2f}.")


def halved(codestream):
    """Declare half the size and one wavelet level fewer, so that the finest level's packets go unread."""
    edited = bytearray(codestream)
    for at in (8, 24):
        struct.pack_into(">II", edited, at, TILE_PX // 2, TILE_PX // 2)
    edited[edited.index(b"\xff\x52") + 9] -= 1
    return imagecodecs.jpeg2k_decode(edited)


def half_size():
    from wsi_assets.encoders.catalog import DEFAULT_ENCODER, ENCODERS
    from wsi_assets.encoders.running import load_encoder

    def decoded(decode):
        return timed(lambda: np.vstack([np.hstack([decode(one) for one in row]) for row in real_tiles()]))

    (slow, full), (quick, half) = decoded(imagecodecs.jpeg2k_decode), decoded(halved)
    print(f"Decoding at half size is {slow / quick:.2f} times as quick as at full size.")
    # The 9/7 wavelet's synthesis filter, then the mean of each pair. It mends the half-pixel phase, and the sharpness.
    taps = np.array([-0.0744, 0.8532, 0.2669, -0.0457])
    pictures = {
        "Ours": cv2.resize(full, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA),
        "Half size": half,
        "Half size, in phase": cv2.sepFilter2D(half, -1, taps, taps, anchor=(1, 1)),
        "Full size, one pixel aside": cv2.resize(full[:, 1:-1], None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA),
    }
    corners = [(x, y) for x, y in grid(JPEG_2000, 512).coords // 2 if half[y : y + 256, x : x + 256].mean() < 220]
    patches = np.array([[one[y : y + 256, x : x + 256] for x, y in corners] for one in pictures.values()])
    encoder = load_encoder(ENCODERS[DEFAULT_ENCODER], None, cores=1)
    features = np.array([[encoder(patch[None])[0] for patch in own] for own in patches])
    features -= features[0].mean(axis=0)
    features /= np.linalg.norm(features, axis=2, keepdims=True)
    for name, pixels, own in list(zip(pictures, patches, features, strict=True))[1:]:
        error, cosines = abs(pixels.astype(int) - patches[0]).mean(), (own * features[0]).sum(axis=1)
        print(f"{name}, on {len(corners)} patches: pixels differ by {error:.1f} of 255.", end=" ")
        print(f"Centred cosine {cosines.mean():.3f}, and {cosines.min():.3f} at least.")


if __name__ == "__main__":
    cv2.setNumThreads(1)
    half_size() if sys.argv[1:] == ["half"] else speeds()
