import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.heatmaps.painting import Grid
from wsi_assets.recipes import Tiling
from wsi_assets.slides.mask import HOLE, TISSUE, TissueMask, read_overview
from wsi_assets.slides.opening import open_slide
from wsi_assets.slides.patches import cut_patches, footprint_px
from wsi_assets.slides.presets import PRESETS, Segmentation
from wsi_assets.slides.segmentation import segment
from wsi_assets.slides.slide import Box
from wsi_assets.slides.synthetic import draw_slide, write_pyramid
from wsi_assets_tests.support.mirax import write_mrxs


def patches_of(path, preset="bwh_biopsy", mpp=None):
    with open_slide(path) as slide:
        mask, *_ = segment(read_overview(slide, mpp or slide.stated_mpp), PRESETS[preset])
        bag = cut_patches(mask, PRESETS[preset], side_px=footprint_px(Tiling(), mask.source_mpp))
        return bag, np.stack([bag.read(slide, index, size_px=256) for index in range(len(bag))])


def mask_of(labels, scale=16, origin=(0, 0)):
    bounds = Box(*origin, labels.shape[1] * scale, labels.shape[0] * scale)
    return TissueMask(labels, bounds, (bounds,), 0.5)


@pytest.mark.parametrize(("mpp", "side_px"), [(0.5, 256), (0.499, 256), (0.25, 512), (0.328, 390.24), (1.0, 128)])
def test_a_patch_spans_128_microns(mpp, side_px):
    assert footprint_px(Tiling(), mpp) == pytest.approx(side_px, abs=0.01)


def test_a_far_coarser_scan_is_refused():
    with pytest.raises(UnusableSlideError, match="too coarse") as refusal:
        footprint_px(Tiling(), 29.0)
    assert refusal.value.status == Status.UNSUPPORTED


@pytest.mark.parametrize("mpp", [0.25, 0.328])
def test_every_scanner_gives_the_same_fields_of_view(tmp_path, mpp):
    for own in (0.5, mpp):
        write_pyramid(tmp_path / f"{own}.tiff", draw_slide("glands", seed=1, mpp=own), mpp=own)
    (first, first_pixels), (other, other_pixels) = (patches_of(tmp_path / f"{own}.tiff") for own in (0.5, mpp))
    assert abs(len(first) - len(other)) <= 1
    apart_um = np.linalg.norm(first.coords[:, None] * 0.5 - other.coords * mpp, axis=2)
    assert np.median(apart_um.min(axis=1)) < 12
    twins = other_pixels[apart_um.argmin(axis=1)]
    assert np.corrcoef(first_pixels.mean(axis=(1, 2, 3)), twins.mean(axis=(1, 2, 3)))[0, 1] > 0.9


def test_an_mrxs_keeps_canvas_coordinates_and_its_unscanned_area_is_white(tmp_path):
    pixels = draw_slide("sheets", seed=2, mpp=0.328)
    x, y = write_mrxs(tmp_path / "a.mrxs", pixels, first_tile=(20, 12))
    with open_slide(tmp_path / "a.mrxs") as slide:
        assert (slide.stated_mpp, slide.bounds[:2]) == (0.328, (x, y))
        assert slide.read(0, 0, level=0, width_px=64, height_px=64).min() == 255
    bag, patches = patches_of(tmp_path / "a.mrxs")
    left, top = bag.coords[len(bag) // 2] - (x, y)
    expected = cv2.resize(pixels[top : top + 390, left : left + 390], (256, 256), interpolation=cv2.INTER_AREA)
    assert np.abs(patches[len(bag) // 2] - expected.astype(int)).mean() < 3


@given(
    st.tuples(st.integers(0, 20), st.integers(0, 20), st.integers(25, 60), st.integers(25, 60)),
    st.floats(128, 390),
    st.tuples(st.integers(0, 9999), st.integers(0, 9999)),
)
def test_patches_tile_a_rectangle_without_gap_or_overlap(rectangle, side_px, origin):
    left, top, width, height = rectangle
    labels = np.zeros((80, 80), np.uint8)
    labels[top : top + height, left : left + width] = TISSUE
    coords = cut_patches(mask_of(labels, origin=origin), Segmentation(), side_px=side_px).coords
    for axis, start, length in ((0, left, width), (1, top, height)):
        steps = np.unique(coords[:, axis])
        assert steps[0] == origin[axis] + start * 16
        assert np.abs(np.diff(steps) - side_px).max(initial=0) <= 1
        # The last patch is kept once a quarter of it is on tissue.
        assert -0.25 - 1e-6 <= len(steps) - length * 16 / side_px <= 0.75 + 1e-6
    assert len(np.unique(coords, axis=0)) == len(coords)


@given(st.floats(128, 390), st.floats(0, 0.9), st.tuples(st.integers(0, 9999), st.integers(0, 9999)))
def test_overlapping_patches_share_that_much_and_each_has_its_own_window_in_a_heatmap(side_px, overlap, origin):
    mask = mask_of(np.full((50, 70), TISSUE, np.uint8), origin=origin)
    bag = cut_patches(mask, Segmentation(), side_px=side_px, overlap=overlap)
    for axis, length_px in enumerate((70 * 16, 50 * 16)):
        starts = np.unique(bag.coords[:, axis])
        assert np.abs(starts[:-1] + side_px - starts[1:] - overlap * side_px).max() <= 1
        assert (starts[0], starts[-1] + 1.25 * side_px >= origin[axis] + length_px - 1) == (origin[axis], True)
    grid = Grid.around(bag.coords, side_px=side_px, step_px=bag.step_px, margin_px=bag.step_px)
    rows, columns = grid.cells_of(bag.coords)
    assert np.abs(np.stack([grid.corners(0)[columns], grid.corners(1)[rows]], axis=1) - bag.coords).max() <= 1
    grid.values[rows, columns] = np.arange(len(bag))
    centres = (np.unique(bag.coords[:, axis]) + side_px / 2 for axis in (0, 1))
    assert (grid.apart().covering(np.nan_to_num(grid.values), *centres).ravel() == np.arange(len(bag))).all()


def test_a_patch_centred_in_a_hole_is_dropped():
    labels = np.full((48, 48), TISSUE, np.uint8)
    labels[20:28, 20:28] = HOLE
    coords = cut_patches(mask_of(labels), Segmentation(), side_px=256).coords.tolist()
    assert len(coords) == 8
    assert [256, 256] not in coords


@pytest.mark.real_data
def test_an_aperio_slide_gets_patches_on_its_tissue(data):
    bag, patches = patches_of(data / "slides/CMU-1-Small-Region.svs", "tcga")
    assert 25 <= len(bag) <= 60
    assert (patches.std(axis=(1, 2, 3)) > 10).mean() > 0.9
