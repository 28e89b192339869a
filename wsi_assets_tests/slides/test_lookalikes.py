"""Tissue that looks like a mark is kept, and whatever is left out is counted. All pixels are synthetic, of 8 µm."""

from dataclasses import replace
from functools import lru_cache

import cv2
import numpy as np
import pytest
from PIL import Image

from wsi_assets.errors import UnusableSlideError
from wsi_assets.slides.mask import TISSUE, Overview
from wsi_assets.slides.presets import PRESETS
from wsi_assets.slides.segmentation import segment
from wsi_assets.slides.slide import Box
from wsi_assets.slides.synthetic import draw_slide
from wsi_assets_tests.slides.test_geometry import patches_of
from wsi_assets_tests.slides.test_segmentation import GLASS, PINK, glass, segmented

PIXEL_MM2 = 0.008**2
RED, BLUE, BLACK = (215, 30, 45), (30, 70, 190), (45, 42, 48)
DAB, MUCIN, COUNTERSTAIN = (150, 105, 75), (232, 232, 248), (190, 200, 232)
SECTION, POOL = np.s_[150:450, 100:250], np.s_[150:450, 250:500]


@lru_cache(2)
def _thickness(height, width, grain, grain_px):
    cells = np.random.default_rng(0).uniform(1 - grain, 1 + grain, (height // grain_px, width // grain_px))
    return cv2.resize(cells, (width, height), interpolation=cv2.INTER_CUBIC)[..., None]


def stained(pixels, where, colour, *, grain=0.3, grain_px=1):
    """Lay a stain over the pixels. Its thickness varies by up to `grain`, from one cell of `grain_px` to the next."""
    thickness = _thickness(*pixels.shape[:2], grain, grain_px)
    pixels[where] = (pixels[where] * np.divide(colour, 255) ** thickness[where]).clip(0, 255)
    return pixels


def ring(radius_px, width_px):
    return cv2.circle(np.zeros((600, 600), np.uint8), (300, 300), radius_px, 1, width_px) > 0


def tissue_in(found):
    return found.mask.labels == TISSUE


@pytest.mark.parametrize("grain_px", [1, 2, 3], ids=["sharp", "enlarged_twice", "enlarged_thrice"])
@pytest.mark.parametrize("radius_px", [150, 210, 260], ids=["across", "touching", "apart"])
@pytest.mark.parametrize("eosin", [(240, 130, 175), (235, 100, 140), (225, 80, 110)])
@pytest.mark.slow
def test_thick_red_pen_goes_and_the_strongly_pink_tissue_within_it_stays(eosin, radius_px, grain_px):
    section, pen = ring(190, cv2.FILLED), ring(radius_px, 50)
    found = segmented(stained(stained(glass(), section, eosin, grain_px=grain_px), pen, RED, grain=0), "auto")
    assert tissue_in(found)[section & ~ring(radius_px, 70)].mean() > 0.97
    assert tissue_in(found)[pen].mean() < 0.05


def test_a_pink_core_is_no_streak_of_the_red_pen_beside_it():
    core = np.s_[270:330, 130:470]
    pixels = stained(stained(glass(), core, (235, 110, 140), grain_px=3), ring(250, 40), RED, grain=0)
    assert tissue_in(segmented(pixels, "auto"))[core].mean() > 0.95


def test_a_smooth_red_clot_at_the_edge_of_a_section_is_kept_in_doubt():
    pixels = stained(glass(), SECTION, PINK)
    pixels[250:350, 200:300] = (205, 40, 55)
    found = segmented(pixels, "auto")
    assert tissue_in(found)[250:350, 200:300].mean() > 0.95
    assert list(found.doubts) == ["possible_ink_kept"]


@pytest.mark.parametrize("pen", [None, BLACK, BLUE, RED])
@pytest.mark.parametrize(
    ("colour", "grain"),
    [(MUCIN, 0.03), ((222, 226, 238), 0.03), ((225, 238, 250), 0), ((140, 200, 230), 0.02), (COUNTERSTAIN, 0.1)],
    ids=["mucin", "grey_mucin", "flat_mucin", "alcian_blue", "counterstain"],
)
@pytest.mark.slow
def test_smooth_pale_blue_is_tissue_even_under_a_pen(colour, grain, pen):
    pixels = stained(stained(glass(), SECTION, PINK), POOL, colour, grain=grain, grain_px=3)
    if pen:
        pixels[50:550, 490:530] = pen
    tissue = tissue_in(segmented(pixels, "auto"))
    assert tissue[POOL][:, :230].mean() > 0.95
    assert tissue[:, 505:].sum() == 0


def test_a_pool_that_fills_most_of_the_scan_is_not_taken_for_the_glass():
    found = segmented(stained(glass(), np.s_[30:570, 30:570], MUCIN, grain=0.03), "auto")
    assert found.mask.tissue_mm2 == pytest.approx(540**2 * PIXEL_MM2, rel=0.03)
    assert list(found.doubts) == ["possible_haze_kept"]


@pytest.mark.parametrize("angle", [0, 30, 90])
@pytest.mark.parametrize("width_px", [30, 60])
@pytest.mark.slow
def test_a_long_thin_core_is_no_coverslips_edge(width_px, angle):
    corners = cv2.boxPoints(((1650, 1650), (55 * width_px - 100, width_px), angle)).astype(np.int32)
    core = cv2.fillPoly(np.zeros((3300, 3300), np.uint8), [corners], 1) > 0
    left, top, width, height = cv2.boundingRect(corners)
    core = core[top : top + height, left : left + width]
    cores = [np.pad(core, ((at, 460 - at), (460 - at, at))) for at in (50, 170, 290, 410)]  # Side by side.
    pixels = np.full((*cores[0].shape, 3), GLASS[0], np.uint8)
    for own, colour in zip(cores, [DAB, (200, 175, 150), (95, 55, 35), (175, 175, 190)], strict=True):
        stained(pixels, own, colour, grain_px=2)
    found = segmented(pixels, "auto")
    assert min(tissue_in(found)[own].mean() for own in cores) > 0.93
    assert found.edge_mm2 == 0


def test_a_brown_core_is_kept_in_doubt():
    found = segmented(stained(np.full((130, 1800, 3), GLASS, np.uint8), np.s_[50:80, 50:1750], DAB), "auto")
    assert list(found.doubts) == ["possible_edge_kept"]


@pytest.mark.parametrize("black", [(0, 0, 0), (12, 4, 20), (32, 32, 32)])
@pytest.mark.parametrize("filled", ["all_round", "one_side", "a_missing_tile"])
def test_tissue_beside_black_fill_is_kept_to_its_edge(filled, black):
    pixels, section, fill = glass(), np.s_[250:350, 250:350], np.zeros((600, 600), bool)
    fill[{"all_round": np.s_[:], "one_side": np.s_[:, 350:], "a_missing_tile": np.s_[250:378, 350:478]}[filled]] = True
    fill[section] = False
    stained(pixels, section, PINK)[fill] = black
    found = segmented(pixels, "auto")
    assert tissue_in(found)[section].mean() > 0.98
    assert not tissue_in(found)[fill].any()
    assert (found.fill_mm2, found.pen_mm2, found.doubts) == (pytest.approx(fill.sum() * PIXEL_MM2), 0, {})


def test_a_black_background_gives_the_patches_of_a_white_one(tmp_path):
    tissue, counts = draw_slide("glands", seed=0, tissue_um=(1200, 1200), margin_um=0)[600:1624, 400:1936], []
    for shade in (243, 0):
        pixels = np.pad(tissue, ((512, 512), (512, 512), (0, 0)), constant_values=shade)
        Image.fromarray(pixels).save(path := tmp_path / f"{shade}.bmp")
        counts.append(len(patches_of(path, "auto", mpp=0.5)[0]))
    assert counts == [6 * 4, 6 * 4]


@pytest.mark.parametrize("glow", [(0, 230, 0), (40, 60, 255), (200, 200, 200), (230, 230, 20)])
def test_bright_fluorescence_is_not_tissue_amid_fill(glow):
    with pytest.raises(UnusableSlideError, match="brightfield"):
        segmented(cv2.circle(np.zeros((600, 600, 3), np.uint8), (300, 300), 60, glow, cv2.FILLED), "auto")


def test_a_smear_is_counted_and_warned_of_when_it_is_much_of_the_stained_area():
    found = segmented(
        stained(stained(glass(), SECTION, PINK), np.s_[150:450, 300:550], (250, 243, 230), grain=0), "auto"
    )
    assert found.mask.tissue_mm2 == pytest.approx(300 * 150 * PIXEL_MM2, rel=0.03)
    assert found.haze_mm2 == found.removed_mm2 == pytest.approx(300 * 250 * PIXEL_MM2, rel=0.03)
    assert list(found.doubts) == ["much_removed_as_marks"]
    assert "mask.remove_marks" in found.doubts["much_removed_as_marks"]


def test_what_is_kept_and_what_is_removed_add_up_to_the_mask_with_marks():
    pixels = stained(stained(glass(), ring(190, cv2.FILLED), PINK), np.s_[280:320, 20:580], BLUE, grain=0)
    bounds = Box(0, 0, 600, 600)
    whole = segment(Overview(pixels, bounds, (bounds,), 8), replace(PRESETS["auto"], remove_marks=False))
    found = segmented(pixels, "auto")
    assert found.mask.tissue_mm2 + found.removed_mm2 == pytest.approx(whole.mask.tissue_mm2, rel=0.02)
    assert whole.removed_mm2 is None


def test_much_tissue_in_small_pieces_is_warned_of():
    pixels = stained(stained(glass(), np.s_[50:200, 50:250], PINK), np.s_[300:400, 50:250], PINK)
    assert list(segmented(pixels, "bwh_resection").doubts) == ["much_in_small_pieces"]


@pytest.mark.parametrize("preset", ["auto", "bwh_biopsy", "photo"])
def test_a_clean_slide_has_nothing_removed_and_no_doubt(preset):
    pixels = cv2.resize(draw_slide("glands", seed=1, mpp=2), None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)
    _, *areas, doubts = segmented(pixels, preset)
    assert not any(areas)
    assert not doubts
