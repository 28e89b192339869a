from dataclasses import replace

import cv2
import numpy as np
import pytest
from PIL import Image

from wsi_assets.errors import StudyError
from wsi_assets.slides.mask import TISSUE, read_overview
from wsi_assets.slides.opening import open_slide
from wsi_assets.slides.patches import blurred_share
from wsi_assets.slides.presets import PRESETS, adjusted
from wsi_assets.slides.segmentation import segment
from wsi_assets_tests.slides.test_segmentation import PINK, glass, segmented

SECTION = np.s_[200:400, 200:400]


def with_section(colour=PINK, on=None):
    pixels = glass() if on is None else on
    density = -np.log(np.divide(colour, 255)) * np.random.default_rng(0).uniform(0.7, 1.3, (200, 200, 1))
    pixels[SECTION] = pixels[SECTION] * np.exp(-density)
    return pixels


def tissue_of(pixels):
    return segmented(pixels, "auto").mask.labels == TISSUE


@pytest.mark.parametrize("ink", [(30, 140, 100), (40, 110, 200), (25, 35, 140), (215, 30, 45), (45, 42, 48)])
def test_a_ring_of_pen_is_left_out_with_the_glass_inside_it(ink):
    found = segmented(cv2.circle(with_section(), (300, 300), 200, ink, 40, cv2.LINE_AA), "auto")
    assert found.mask.tissue_mm2 == pytest.approx(1.6**2, rel=0.05)
    assert found.pen_mm2 == pytest.approx(2 * np.pi * 1.6 * 0.32, rel=0.4)


@pytest.mark.parametrize(
    "stain",
    [(244, 228, 240), (170, 195, 230), (130, 85, 55), (80, 130, 200), (95, 55, 135), (220, 70, 95)],
    ids=["pale", "counterstain", "dab", "trichrome", "lymphoid", "muscle"],
)
def test_a_stain_of_any_colour_is_tissue(stain):
    assert tissue_of(with_section(stain))[SECTION].mean() > 0.95


def test_a_grey_scan_has_its_tissue():
    assert tissue_of(with_section()[..., [1, 1, 1]]).mean() == pytest.approx(1 / 9, rel=0.05)


def test_blood_within_tissue_is_no_pen():
    assert tissue_of(cv2.circle(with_section(), (300, 300), 30, (205, 40, 55), -1))[300, 300]


def test_fat_is_kept():
    pixels = glass()
    pixels[200:401:12, 200:401] = pixels[200:401, 200:401:12] = (232, 205, 225)
    assert tissue_of(pixels)[SECTION].mean() > 0.85


def test_tinted_glass_and_a_coverslips_edge_are_left_out():
    pixels = with_section(on=np.full((600, 600, 3), (222, 222, 206), np.uint8))
    pixels[:, 60:70] = np.random.default_rng(0).uniform(0.8, 1.1, (600, 10, 1)) * (170, 150, 110)
    found = segmented(pixels, "auto")
    assert found.mask.tissue_mm2 == pytest.approx(1.6**2, rel=0.05)
    assert found.edge_mm2 > 4.8 * 0.08


@pytest.mark.parametrize(
    ("name", "value"), [("otsu", "maybe"), ("max_holes", "1.5"), ("median_um", -1), ("presett", "")]
)
def test_a_wrong_setting_is_named(name, value):
    with pytest.raises(StudyError, match=f"mask.{name} is"):
        adjusted(PRESETS["auto"], {name: value})


@pytest.mark.real_data
def test_blur_is_the_share_of_the_tissue_that_is_out_of_focus(tmp_path, data):
    fields = [Image.open(data / f"glas/images/train_{number}.jpg").crop((0, 0, 560, 430)) for number in range(1, 7)]
    pixels, shares = np.hstack(fields), []
    for right in (1, pixels.shape[1] // 2, None):
        pixels[:, :right] = cv2.GaussianBlur(pixels[:, :right], (0, 0), 5)
        Image.fromarray(pixels).save(tmp_path / "a.bmp")
        with open_slide(tmp_path / "a.bmp") as slide:
            shares.append(blurred_share(slide, segment(read_overview(slide, 0.62), PRESETS["auto"]).mask))
    assert shares == [0, pytest.approx(0.5, abs=0.25), 1]


# Model-labelled: a box that is all tissue, as left, top, right and bottom in shares of the picture.
OVERVIEWS = {
    "coverslip_edge_he": (0.22, 0.45, 0.55, 0.7),
    "coverslip_edge_ihc": (0.5, 0.66, 0.55, 0.8),
    "pen_green": (0.38, 0.2, 0.6, 0.42),
    "pen_red": (0.25, 0.4, 0.55, 0.78),
    "pen_black": None,
}
RED_PEN_SECTION = [(0.17, 0.11), (0.37, 0.13), (0.81, 0.19), (0.82, 0.73), (0.55, 0.92), (0.1, 0.8), (0.14, 0.5)]


@pytest.mark.real_data
@pytest.mark.parametrize("mpp", [12, 24])
@pytest.mark.parametrize("name", OVERVIEWS)
def test_real_marks_on_glass_are_left_out_and_the_tissue_is_kept(data, name, mpp):
    with open_slide(data / f"thumbnails/{name}.png") as slide:
        tissue = segment(overview := read_overview(slide, mpp), PRESETS["auto"]).mask.labels == TISSUE
    marked, size = np.array(Image.open(data / f"thumbnails/{name}_mask.png").convert("L")), tissue.shape[::-1]
    if name == "pen_red":  # Some of its ink lies on the section.
        cv2.fillPoly(marked, [np.multiply(RED_PEN_SECTION, size).astype(np.int32)], 0)
        unaided = segment(overview, replace(PRESETS["auto"], remove_marks=False)).mask.labels == TISSUE
        assert unaided[marked > 0].mean() > 0.9
    left_out = 1 - tissue[marked > 0].mean()
    print(f"{name} at {mpp} µm/px: {left_out:.1%} left out")
    assert left_out >= 0.9
    if OVERVIEWS[name]:
        left, top, right, bottom = np.multiply(OVERVIEWS[name], size * 2).astype(int)
        assert tissue[top:bottom, left:right].mean() > 0.95
