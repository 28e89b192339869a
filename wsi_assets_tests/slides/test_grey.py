"""Tissue with no colour is kept beside colour, or else warned of. All pixels are synthetic, of 8 µm."""

from dataclasses import replace

import numpy as np
import pytest

from wsi_assets.slides.mask import Overview
from wsi_assets.slides.presets import PRESETS
from wsi_assets.slides.segmentation import segment
from wsi_assets.slides.slide import Box
from wsi_assets_tests.slides.test_lookalikes import BLACK, BLUE, PIXEL_MM2, POOL, SECTION, stained, tissue_in
from wsi_assets_tests.slides.test_segmentation import PINK, glass, segmented

SILVER = (150, 150, 150)


def with_silver(pixels, where, colour=SILVER):
    return stained(pixels, where, colour, grain=0.5, grain_px=2)


@pytest.mark.parametrize("remove_marks", [True, False])
@pytest.mark.parametrize("shade", [70, 150, 205])
def test_grey_tissue_is_kept_beside_pink(shade, remove_marks):
    pixels, bounds = with_silver(stained(glass(), SECTION, PINK), POOL, (shade,) * 3), Box(0, 0, 600, 600)
    found = segment(Overview(pixels, bounds, (bounds,), 8), replace(PRESETS["auto"], remove_marks=remove_marks))
    assert found.mask.tissue_mm2 == pytest.approx(300 * 400 * PIXEL_MM2, rel=0.02)
    assert not found.doubts


@pytest.mark.parametrize("ink", [BLUE, BLACK])
def test_grey_tissue_is_kept_and_the_pen_beside_it_is_not(ink):
    pen = np.s_[500:530, 100:500]
    tissue = tissue_in(segmented(stained(with_silver(glass(), POOL), pen, ink, grain=0), "auto"))
    assert tissue[POOL].mean() > 0.98
    assert not tissue[pen].any()


@pytest.mark.parametrize(
    "where", [np.s_[:, 450:], np.s_[30:570, 400:436]], ids=["like_a_frosted_end", "like_a_coverslip_edge"]
)
def test_grey_that_may_be_no_tissue_is_left_out_and_counted(where):
    found = segmented(pixels := with_silver(stained(glass(), SECTION, PINK), where), "auto")
    assert not tissue_in(found)[where].any()
    counted_mm2 = float(found.doubts["grey_left_out"].split()[0])
    assert counted_mm2 == pytest.approx(pixels[where][..., 0].size * PIXEL_MM2, rel=0.3)  # Cells are coarse.


def test_a_grey_section_that_only_touches_the_border_is_kept():
    section = np.hypot(*(np.indices((600, 600)) - np.reshape((300, 430), (2, 1, 1)))) < 175
    found = segmented(with_silver(stained(glass(), SECTION, PINK), section), "auto")
    assert tissue_in(found)[section].mean() > 0.98


def test_a_shadow_is_neither_kept_nor_warned_of():
    pixels = stained(stained(glass(), SECTION, PINK), np.s_[150:450, 300:550], (200, 200, 200), grain=0.05)
    found = segmented(pixels, "auto")
    assert found.mask.tissue_mm2 == pytest.approx(300 * 150 * PIXEL_MM2, rel=0.02)
    assert not found.doubts


@pytest.mark.parametrize("shape", [(1, 1), (26, 600), (27, 28), (599, 595)])
def test_an_overview_of_any_size_is_searched(shape):
    pixels = with_silver(stained(glass(), SECTION, PINK), np.s_[:, 300:])[-shape[0] :, -shape[1] :].copy()
    assert tissue_in(segmented(pixels, "auto")).shape == shape
