from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from PIL import Image

from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.pipeline.plan.cohort_files import load_preset
from wsi_assets.slides.mask import Overview
from wsi_assets.slides.opening import open_slide
from wsi_assets.slides.presets import PRESETS
from wsi_assets.slides.resolution import GivenMpp
from wsi_assets.slides.segmentation import segment
from wsi_assets.slides.slide import Box, Scale
from wsi_assets.slides.synthetic import draw_slide
from wsi_assets_tests.slides.test_geometry import patches_of

PINK, GLASS = (225, 150, 195), (243, 243, 243)


def segmented(pixels, preset):
    """Each pixel is 8 µm."""
    bounds = Box(0, 0, pixels.shape[1] * 16, pixels.shape[0] * 16)
    return segment(Overview(pixels, bounds, (bounds,), 0.5), PRESETS[preset])


def glass():
    return np.full((600, 600, 3), GLASS, np.uint8)


def test_area_is_tissue_less_its_holes():
    pixels = cv2.circle(cv2.circle(glass(), (300, 300), 250, PINK, -1), (300, 300), 50, GLASS, -1)
    assert segmented(pixels, "tcga").mask.tissue_mm2 == pytest.approx(np.pi * (2**2 - 0.4**2), rel=0.02)


def test_a_core_of_half_a_square_millimetre_needs_no_more_than_the_biopsy_preset():
    pixels = glass()
    pixels[100:131, 100:352] = PINK
    assert segmented(pixels, "bwh_biopsy").mask.tissue_mm2 == pytest.approx(0.5, rel=0.1)
    mask, discarded_mm2, *_ = segmented(pixels, "bwh_resection")
    assert (mask.tissue_mm2, discarded_mm2) == (0, pytest.approx(0.5, rel=0.1))


def test_a_black_border_is_not_tissue():
    pixels = glass()
    pixels[:, :60] = (12, 4, 20)
    assert segmented(pixels, "tcga").mask.tissue_mm2 == 0


@pytest.mark.parametrize(("radius_px", "dye"), [(60, (140, 0, 0)), (300, (5, 150, 200))], ids=["on_black", "all_over"])
def test_fluorescence_is_refused(radius_px, dye):
    pixels = cv2.circle(np.zeros((300, 300, 3), np.uint8), (150, 150), radius_px, dye, -1)
    with pytest.raises(UnusableSlideError, match="brightfield"):
        segmented(pixels, "tcga")


def test_a_folder_of_photographs_is_one_bag_without_the_eyepiece_ring(tmp_path):
    for number in range(2):
        pixels = draw_slide("glands", seed=number, tissue_um=(900, 900), margin_um=0)
        pixels[cv2.circle(np.zeros((1800, 1800), np.uint8), (900, 900), 850, 1, -1) == 0] = 8
        Image.fromarray(pixels).save(tmp_path / f"IMG_{number}.JPG")
    bag, patches = patches_of(tmp_path, "photo", mpp=0.5)
    assert 36 <= len(bag) <= 70  # Each circle has the area of 35 patches.
    assert (patches.max(axis=3) < 30).mean(axis=(1, 2)).max() < 0.02


def stating(mpp):
    return SimpleNamespace(scale=Scale(mpp, mpp), doubts={})


@pytest.mark.parametrize("stated", [None, 0.0, 0.001, 1000.0])
def test_a_resolution_is_never_guessed(stated):
    with pytest.raises(UnusableSlideError, match="source_mpp") as refusal:
        GivenMpp().for_slide(stating(stated))
    assert refusal.value.status == Status.NO_RESOLUTION
    assert GivenMpp(fallback=0.62).for_slide(stating(stated)) == 0.62


def test_the_file_beats_the_cohort_and_the_row_beats_the_file():
    assert GivenMpp(fallback=0.62).for_slide(stating(0.25)) == 0.25
    assert GivenMpp(override=0.62).for_slide(stating(0.25)) == 0.62


@pytest.mark.real_data
@pytest.mark.parametrize("name", ["tcga", "bwh_resection", "bwh_biopsy"])
def test_presets_equal_the_authors_files(data, name):
    assert load_preset(f"{name}.csv", data / "clam/presets") == PRESETS[name]


@pytest.mark.real_data
def test_a_real_fluorescence_scan_is_refused(data):
    with pytest.raises(UnusableSlideError, match="fluorescence") as refusal:
        open_slide(data / "slides/test3-TRITC 2 (560).ndpi")
    assert refusal.value.status == Status.UNSUPPORTED
