"""Glass of any tint is measured, and tissue is not taken for it. All pixels are synthetic, of 8 µm."""

import cv2
import numpy as np
import pytest

from wsi_assets_tests.slides.test_lookalikes import stained, tissue_in
from wsi_assets_tests.slides.test_segmentation import PINK, segmented

PINKISH, MAGENTA, YELLOW, BLUE, DIM = (
    (243, 232, 240),
    (240, 205, 232),
    (246, 236, 190),
    (200, 218, 248),
    (165, 150, 160),
)
ROSE, AMBER, DUSK = (235, 160, 200), (240, 215, 140), (125, 115, 100)
SMALL, LARGE = np.s_[90:170, 70:170], np.s_[:, :210]


def scan(tint, section=SMALL, *, noise=1.0):
    pixels = stained(np.broadcast_to(tint, (240, 240, 3)).astype(float), section, PINK, grain_px=2)
    return (pixels + np.random.default_rng(0).normal(0, noise, pixels.shape)).round().clip(0, 255).astype(np.uint8)


def misjudged(pixels, section):
    """Return the share of the pixels that the mask has wrong."""
    truth = np.zeros(pixels.shape[:2], bool)
    truth[section] = True
    return (tissue_in(segmented(pixels, "auto")) != truth).mean()


@pytest.mark.parametrize("section", [SMALL, LARGE, np.s_[:0]], ids=["much_glass", "little_glass", "blank"])
@pytest.mark.parametrize("tint", [PINKISH, MAGENTA, YELLOW, BLUE, DIM, ROSE, AMBER, DUSK], ids=str)
def test_tinted_glass_is_glass(tint, section):
    assert misjudged(scan(tint, section), section) < 0.02


def test_glass_all_around_the_tissue_is_glass_though_a_lumen_is_whiter():
    pixels = scan(MAGENTA, section := np.s_[20:220, 20:220])
    pixels[110:130, 40:200] = pixels[40:200, 110:130] = 248
    tissue = tissue_in(segmented(pixels, "auto"))
    assert tissue[section].mean() > 0.8
    assert not tissue[:15].any()


@pytest.mark.parametrize("fill", [255, 0])
@pytest.mark.parametrize("tint", [MAGENTA, ROSE], ids=str)
def test_what_was_never_scanned_is_not_taken_for_the_glass(fill, tint):
    assert misjudged(np.pad(scan(tint), ((0, 200), (0, 60), (0, 0)), constant_values=fill), SMALL) < 0.01


@pytest.mark.parametrize("ends", [((244, 244, 244), PINKISH), (PINKISH, (236, 212, 230)), ((244, 244, 244), BLUE)])
@pytest.mark.parametrize("section", [SMALL, np.s_[:, 90:170]], ids=["amid_the_glass", "cutting_it_in_two"])
def test_a_tint_that_drifts_across_the_scan_is_followed(ends, section):
    assert misjudged(scan(np.linspace(*ends, 240), section), section) < 0.02


def test_a_mild_tint_under_the_coverslip_is_glass_beside_cleaner_glass():
    pixels = scan(PINKISH)
    pixels[:, 200:] = 246
    assert misjudged(pixels, SMALL) < 0.02


@pytest.mark.parametrize("glass", [243, 255])
@pytest.mark.parametrize("colour", [(245, 215, 235), ROSE], ids=str)
def test_a_flat_pink_pool_on_clean_glass_is_tissue(glass, colour):
    pool = cv2.circle(np.zeros((240, 240), np.uint8), (120, 120), 115, 1, cv2.FILLED) > 0
    assert misjudged(stained(scan((glass,) * 3, noise=0), pool, colour, grain=0), pool) < 0.03


def test_pale_tissue_that_shows_no_glass_is_kept_whole():
    pixels = stained(np.full((240, 240, 3), 250, np.uint8), np.s_[:], (240, 205, 232), grain_px=3)
    assert misjudged(pixels, np.s_[:]) == 0


def test_a_photograph_of_tinted_glass_is_blank():
    assert segmented(scan(PINKISH, np.s_[:0]), "photo").mask.tissue_mm2 == 0
