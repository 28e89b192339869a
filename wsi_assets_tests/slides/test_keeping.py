"""The default mask keeps small, faint and doubtful tissue, and not what resembles it. Pixels are of 8 µm."""

import cv2
import numpy as np
import pytest

from wsi_assets.slides.mask import read_overview
from wsi_assets.slides.opening import open_slide
from wsi_assets.slides.patches import cut_patches
from wsi_assets.slides.presets import PRESETS
from wsi_assets.slides.segmentation import segment
from wsi_assets_tests.slides.test_lookalikes import BLACK, BLUE, DAB, POOL, RED, SECTION, stained, tissue_in
from wsi_assets_tests.slides.test_segmentation import GLASS, PINK, glass, segmented

CRUMBS = [np.s_[500 : 500 + side, left : left + side] for left, side in ((50, 16), (153, 25), (257, 40), (361, 55))]


def with_crumbs(pixels, colour=PINK):
    for crumb in CRUMBS:
        stained(pixels, crumb, colour)
    return pixels


@pytest.mark.parametrize("section", [SECTION, np.s_[:0]], ids=["beside_a_section", "alone"])
def test_each_small_piece_of_a_biopsy_gives_patches(section):
    pixels = with_crumbs(stained(glass(), section, PINK))
    centres = cut_patches(segmented(pixels, "auto").mask, PRESETS["auto"], side_px=256).coords / 16 + 8
    for rows, columns in CRUMBS:
        middle = (columns.start + columns.stop) / 2, (rows.start + rows.stop) / 2
        assert np.abs(centres - middle).max(axis=1).min() <= 8
    assert not tissue_in(segmented(pixels, "tcga"))[490:].any()


def test_small_pieces_are_debris_only_beside_much_more_tissue():
    pixels = np.pad(with_crumbs(glass()), ((0, 700), (0, 700), (0, 0)), constant_values=GLASS[0])
    found = segmented(stained(pixels, np.s_[620:1290, 10:1290], PINK), "auto")
    assert not tissue_in(found)[:600].any()
    assert found.discarded_mm2 == pytest.approx((16**2 + 25**2 + 40**2 + 55**2) * 0.008**2, rel=0.1)


@pytest.mark.parametrize("colour", [BLACK, (120, 115, 110), (170, 140, 100), (30, 140, 100), BLUE, RED])
def test_dust_and_flecks_of_ink_are_no_small_pieces(colour):
    pixels = stained(stained(glass(), SECTION, PINK), CRUMBS[1], colour)
    assert not tissue_in(segmented(pixels, "auto"))[490:].any()


@pytest.mark.parametrize("beside", [PINK, DAB, (255, 255, 255)], ids=["eosin", "dab", "alone"])
def test_a_faint_counterstain_is_tissue(beside):
    pixels = stained(stained(glass(), SECTION, beside), POOL, (246, 245, 249), grain=0.6, grain_px=3)
    assert tissue_in(segmented(pixels, "auto"))[POOL].mean() > 0.95


@pytest.mark.parametrize(
    ("colour", "grain"), [((246, 245, 249), 0), ((246, 246, 246), 0.6), ((250, 248, 245), 0.6)], ids=str
)
def test_what_is_as_faint_but_lacks_grain_or_a_stains_cast_is_glass(colour, grain):
    pixels = stained(stained(glass(), SECTION, PINK), POOL, colour, grain=grain, grain_px=3)
    noisy = (pixels + np.random.default_rng(0).normal(0, 1.5, pixels.shape)).round().clip(0, 255).astype(np.uint8)
    assert not tissue_in(segmented(noisy, "auto"))[:, 270:].any()


def test_faintly_pink_glass_is_glass():
    pixels = stained(np.full((600, 600, 3), (243, 232, 240), np.uint8), SECTION, PINK)
    assert segmented(pixels, "auto").mask.tissue_mm2 == pytest.approx(2.4 * 1.2, rel=0.05)


@pytest.fixture(scope="module")
def overview(data):
    with open_slide(data / "biopsy/colon_biopsy.tif") as slide:
        return read_overview(slide, slide.stated_mpp)


@pytest.fixture(scope="module")
def biopsy(overview):
    """The optical density of a real biopsy's green."""
    green = overview.pixels[780:1230, 420:1150, 1:2]
    return -np.log(np.maximum(green, 1) / np.float32(250)).clip(max=0)


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("stain", "blur_px"), [((0.11, 0.12, 0.05), 0.1), ((3.9, 2.6, 0.8), 1)], ids=["faint_counterstain", "soft_blue"]
)
def test_a_real_biopsy_is_kept_in_another_stain(biopsy, stain, blur_px):
    pixels = (250 * np.exp(-cv2.GaussianBlur(biopsy, (0, 0), blur_px)[..., None] * stain)).round().astype(np.uint8)
    assert tissue_in(segmented(pixels, "auto"))[biopsy[..., 0] > 0.15].mean() > 0.9


def test_a_pen_is_not_followed_into_smooth_tissue_of_a_colour_that_the_section_has_elsewhere():
    pen, smooth, grainy = np.s_[20:580, 480:520], np.s_[150:220, 250:480], np.s_[300:500, 100:400]
    pixels = stained(glass(), np.s_[100:540, 60:480], PINK, grain_px=3)
    pixels[smooth] = pixels[grainy] = GLASS
    stained(stained(pixels, smooth, (225, 60, 100), grain=0.03), grainy, (225, 60, 100), grain=0.25, grain_px=3)
    found = segmented(stained(pixels, pen, RED, grain=0), "auto")
    assert tissue_in(found)[smooth][:, :-10].mean() > 0.95
    assert not tissue_in(found)[pen].any()
    assert "possible_ink_kept" in found.doubts


@pytest.mark.real_data
def test_a_whole_slide_that_is_read_as_a_photograph_is_marked(data, overview):
    assert list(segment(overview, PRESETS["photo"]).doubts) == ["glass_as_tissue"]
    with open_slide(data / "slides/CMU-1-Small-Region.svs") as slide:
        assert not segment(read_overview(slide, 0.5), PRESETS["photo"]).doubts
