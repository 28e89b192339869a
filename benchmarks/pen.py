"""What removing marks costs in sure tissue, and how much ink it removes, on pen-marked overviews.

    python benchmarks/pen.py tuning|held_out [VERSION ...]

Every second slide is held out, in all its versions. Change rules while looking at `tuning` alone.
The overviews and their sure tissue are by Schüffler et al., J Pathol Inform 2021.
"""

import sys
from dataclasses import replace
from itertools import product

import cv2
import numpy as np
from common import DATA
from PIL import Image

from wsi_assets.slides.mask import TISSUE, Overview
from wsi_assets.slides.presets import PRESETS
from wsi_assets.slides.segmentation import segment
from wsi_assets.slides.slide import Box

MPP = 24
MOST_LOST = 0.05
HALVES = {"tuning": slice(0, None, 2), "held_out": slice(1, None, 2)}
VERSIONS = ("as_scanned", "pink", "red_pen", "pink_red_pen")
RED_INKS = ((215, 30, 45), (228, 50, 85), (190, 25, 40), (238, 65, 70))


def density_of(pixels):
    return -np.log(np.maximum(pixels, 1, dtype=np.float32) / 255)


def strokes_of(density):
    """The black or blue pen, by a rule that shares nothing with the product's: long pieces that absorb red."""
    red, green, _ = np.moveaxis(density, 2, 0)
    ink = ((red > 0.9) & (red > 0.8 * green) | (red > 1.5) | (red > 0.2 + 1.2 * green)).astype(np.uint8)
    _, pieces, stats, _ = cv2.connectedComponentsWithStats(cv2.morphologyEx(ink, cv2.MORPH_OPEN, np.ones((3, 3))))
    return ((stats[:, cv2.CC_STAT_AREA] > 150)[pieces] & (pieces > 0)).astype(np.uint8)


def recoloured(pixels, version, seed):
    """Return that version of an overview, and the middle of its strokes. Each slide has its own pink and red."""
    rng = np.random.default_rng(seed)
    glass = np.percentile(pixels[::4, ::4], 95, axis=(0, 1)).astype(np.float32)
    density = density_of(pixels) - density_of(glass)
    strokes = strokes_of(density)
    middle = cv2.erode(strokes, np.ones((3, 3))) > 0
    if version == "as_scanned":
        return pixels, middle
    inked = cv2.dilate(strokes, np.ones((7, 7))).astype(np.float32)[..., None]
    around = cv2.GaussianBlur(density * (1 - inked), (0, 0), 8) / (
        cv2.GaussianBlur(1 - inked, (0, 0), 8)[..., None] + 1e-6
    )
    tissue = np.where(inked, np.minimum(around, density), density)
    ink = density - tissue
    eosin = rng.uniform(1.3, 1.8) * np.array([rng.uniform(0.15, 0.35), 1, rng.uniform(1, 1.2)])
    if "pink" in version:
        tissue = tissue * eosin
    if "red_pen" in version and middle.any():
        ink = ink[..., :1] / np.median(ink[middle, 0]) * density_of(np.array(rng.choice(RED_INKS)))
    return np.clip(glass * np.exp(-tissue - ink), 0, 255).round().astype(np.uint8), middle


def case(path, version, zoom):
    """Return an overview, its sure tissue and its ink."""
    pixels, ink = recoloured(np.asarray(Image.open(path).convert("RGB")), version, int(path.stem))
    sure = np.asarray(Image.open(DATA / f"pen/tissue_inside_pen/{path.stem}.png").convert("RGB"))[..., 1] < 128
    pixels = cv2.resize(pixels, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_CUBIC)
    bounds = Box(0, 0, pixels.shape[1], pixels.shape[0])
    return Overview(pixels, bounds, (bounds,), MPP / zoom), *(m.repeat(zoom, 0).repeat(zoom, 1) for m in (sure, ink))


def measure(overview, sure, ink):
    """Return the share of the sure tissue that is lost, the share of the ink left out, and whether there is a doubt."""
    found = segment(overview, PRESETS["auto"])
    kept = found.mask.labels == TISSUE
    unaided = segment(overview, replace(PRESETS["auto"], remove_marks=False)).mask.labels == TISSUE
    return 1 - kept[sure & unaided].mean(), 1 - kept[ink].mean() if ink.any() else np.nan, bool(found.doubts)


def main(half, *versions):
    cv2.setNumThreads(1)
    paths = sorted((DATA / "pen/thumbnails").iterdir())[HALVES[half]]
    print("| Version | Enlarged | Over 5% lost | Most lost | Median lost | Ink left out: mean, least | Warned |")
    for zoom, version in product((1, 3), versions or VERSIONS):
        lost, cleaned, warned = np.transpose([measure(*case(path, version, zoom)) for path in paths])
        over = [f"{path.stem} {share:.1%}" for path, share in zip(paths, lost, strict=True) if share > MOST_LOST]
        print(
            f"| {version} | {zoom} | {len(over)} of {len(paths)} | {lost.max():.1%} | {np.median(lost):.1%} "
            f"| {np.nanmean(cleaned):.0%}, {np.nanmin(cleaned):.0%} | {warned.sum():.0f} | {', '.join(over)}",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
