import numpy as np
import pytest

from wsi_assets.errors import UnusableSlideError
from wsi_assets.slides.opening import open_slide
from wsi_assets.slides.synthetic import write_pyramid
from wsi_assets_tests.support.containers import padded, read_fields, shrunk, specimen, write_dicom, write_tiff
from wsi_assets_tests.support.damage import ruin_tile

SCAN = np.full((1792, 2304, 3), 243, np.uint8)
SCAN[900:1740, 1200:2240] = specimen()


def assert_levels_show_the_scan(path, downsamples, doubts, scan=SCAN):
    with open_slide(path) as slide:
        assert slide.downsamples == pytest.approx(downsamples, rel=1e-3)
        assert set(slide.doubts) == doubts
        for level, times in enumerate(downsamples):
            seen = slide.read(1200, 1200, level=level, width_px=int(480 / times), height_px=int(480 / times))
            assert np.abs(seen - shrunk(scan[1200:1680, 1200:1680], times).astype(int)).mean() < 4


@pytest.mark.parametrize("downsamples", [(1, 2, 4, 8), (1, 2.5, 5)])
def test_padded_dicom_levels_take_their_stated_spacing(tmp_path, downsamples):
    write_dicom(tmp_path, {0.5 * times: padded(shrunk(SCAN, times)) for times in downsamples})
    assert_levels_show_the_scan(tmp_path, downsamples, {"levels_corrected"})


@pytest.mark.parametrize("width", [2304, 1792], ids=["oblong", "square, so that both ratios agree"])
def test_padded_tiff_levels_are_told_from_their_pixels(tmp_path, width):
    scan = SCAN[:, -width:]
    path = write_tiff(tmp_path / "a.tif", [scan, *(padded(shrunk(scan, times)) for times in (2, 4, 16))])
    assert_levels_show_the_scan(path, (1, 2, 4, 16), {"levels_corrected"}, scan)
    with open_slide(path) as slide:
        assert slide.read(width, 0, level=2, width_px=20, height_px=20).min() == 255


def test_levels_cropped_to_whole_tiles_are_corrected(tmp_path):
    path = write_tiff(tmp_path / "a.tif", [SCAN, shrunk(SCAN, 2)[:864, :1024]])
    assert_levels_show_the_scan(path, (1, 2), {"levels_corrected"})


@pytest.mark.parametrize(
    "spoil",
    [
        lambda level: np.full_like(level, 243),
        np.zeros_like,
        lambda level: level[::-1],
        lambda level: level[..., ::-1],
        lambda level: np.roll(level, (-25, -25), (0, 1)),
        lambda _: specimen(1)[:400, :400],
    ],
    ids=["blank", "black", "upside down", "BGR", "shifted", "another picture"],
)
@pytest.mark.parametrize("with_coarser", [False, True])
@pytest.mark.slow
def test_a_level_that_differs_from_level_0_is_not_read(tmp_path, spoil, with_coarser):
    levels = [SCAN, spoil(shrunk(SCAN, 4)), shrunk(SCAN, 16)][: 2 + with_coarser]
    path = write_tiff(tmp_path / "a.tif", levels)
    doubts = {"levels_ignored"} | ({"scene_left_out"} if levels[1].shape != shrunk(SCAN, 4).shape else set())
    assert_levels_show_the_scan(path, (1, 16)[: 1 + with_coarser], doubts)


@pytest.mark.parametrize(
    "levels",
    [
        [SCAN, SCAN[::4, ::4], SCAN[::16, ::16]],
        [SCAN[:1789, :2301], shrunk(SCAN, 4)[:447, :575], shrunk(SCAN, 16)[:111, :143]],
        [SCAN[:, 1500:1730], shrunk(SCAN[:, 1500:1730], 4)[:, :57]],
        [np.full((900, 900, 3), 240, np.uint8), np.full((225, 225, 3), 240, np.uint8)],
    ],
    ids=["not smoothed", "sizes rounded down", "thin", "blank"],
)
def test_sound_pyramids_keep_the_downsamples_of_their_sizes(tmp_path, levels):
    with open_slide(write_tiff(tmp_path / "a.tif", levels)) as slide:
        ratios = [np.divide(levels[0].shape[:2], level.shape[:2]).mean() for level in levels]
        assert (slide.downsamples, slide.doubts) == (pytest.approx(ratios), {})


def test_a_damaged_tile_costs_only_the_reads_that_need_it(tmp_path):
    write_pyramid(path := tmp_path / "a.tif", SCAN, mpp=0.5)
    for tile in range(36, 63):
        ruin_tile(path, tile)
    assert np.abs(read_fields(path, level=1)[0] - shrunk(SCAN, 4).astype(int)).mean() < 4
    with pytest.raises(UnusableSlideError, match="damaged near"):
        read_fields(path)
