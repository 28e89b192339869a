import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from sklearn.metrics import cohen_kappa_score, f1_score, jaccard_score
from timm import create_model

from wsi_assets.encoders.catalog import EncoderSpec
from wsi_assets.encoders.network import PatchNetwork, TorchEncoder
from wsi_assets.encoders.weights import resolve, untrained
from wsi_assets.heatmaps.painting import SCALE, Canvas, Grid, agreement, passing, percentiles, pixel_values, tidy
from wsi_assets.heatmaps.scoring import window_features
from wsi_assets.slides.mask import HOLE, TISSUE, TissueMask
from wsi_assets.slides.opening import open_slide
from wsi_assets.slides.slide import Box
from wsi_assets.slides.synthetic import draw_slide, write_pyramid

BOX = Box(100, 200, 40, 30)
CANVAS = Canvas(BOX, 40, 30)


def all_tissue():
    return TissueMask(np.full((30, 40), TISSUE, np.uint8), BOX, (BOX,), 0.5)


def test_percentile_check_values():
    assert percentiles(np.array([0.0, 2, 3, 5]), np.array([2, 1, 4, 2])).tolist() == [0, 0.625, 0.75, 1]


@given(st.floats(1.5, 9), st.floats(1, 4), st.integers(0, 99))
def test_a_pixel_is_the_mean_of_the_windows_that_cover_it(step_px, windows_across, seed):
    rng = np.random.default_rng(seed)
    values = np.where(rng.random((6, 7)) < 0.3, np.nan, rng.random((6, 7))).astype(np.float32)
    grid = Grid((103.013, 198.013), step_px, step_px * windows_across, values)
    total, count = np.zeros((2, 30, 40))
    xs, ys = 100.5 + np.arange(40), 200.5 + np.arange(30)[:, None]
    for row, column in np.argwhere(~np.isnan(values)):
        left, top = 103.013 + column * step_px, 198.013 + row * step_px
        inside = (xs >= left) & (xs < left + grid.side_px) & (ys >= top) & (ys < top + grid.side_px)
        total, count = total + inside * values[row, column], count + inside
    expected = np.where(count > 0, total / np.maximum(count, 1), np.nan)
    np.testing.assert_allclose(pixel_values([grid], CANVAS, all_tissue()), expected, atol=1e-5)


def test_smoothing_does_not_cool_the_edge_and_holes_stay_clear():
    mask = all_tissue()
    mask.labels[5:10, 5:10] = HOLE
    values = pixel_values([Grid((100, 200), 10, 10, np.full((2, 2), 0.8, np.float32))], CANVAS, mask, smooth=True)
    assert values[~np.isnan(values)].tolist() == pytest.approx([0.8] * (400 - 25))


def test_a_threshold_keeps_windows_at_or_above_it():
    grid = Grid((100, 200), 10, 10, np.array([[0.4, 0.7, 0.9, np.nan]], np.float32))
    assert passing([grid], CANVAS, all_tissue(), 0.7)[0, 5::10].tolist() == [False, True, True, False]


def test_the_colour_scale_grows_lighter_all_the_way():
    assert (np.diff(SCALE[::8] @ [0.2126, 0.7152, 0.0722]) > 0).all()


@pytest.mark.slow
def test_regions_meet_without_a_seam(tmp_path):
    """Pooling region by region must equal pooling one convolution of the whole picture."""
    torch.manual_seed(0)
    save_file(create_model("test_resnet", zero_init_last=False).state_dict(), tmp_path / "w.safetensors")
    resolved = resolve(
        EncoderSpec(architecture="test_resnet", pooling="stage3_mean", input_px=256), tmp_path / "w.safetensors"
    )
    encoder = TorchEncoder(*resolved, "float32", streams=1, maps=True)
    pixels = draw_slide("glands", seed=0, tissue_um=(1024, 1024), margin_um=0)
    write_pyramid(tmp_path / "a.tiff", pixels, mpp=0.5, compression="zlib")
    grid = Grid((128, 128), 16, 256, np.zeros((97, 97), np.float32))
    whole = torch.from_numpy(encoder(pixels[None])[0, 8:-8, 8:-8]).permute(2, 0, 1)
    expected = torch.nn.functional.avg_pool2d(whole, 16, stride=1).permute(1, 2, 0).numpy()
    found = np.full_like(expected, np.nan)
    with open_slide(tmp_path / "a.tiff") as slide:
        for rows, columns, features in window_features(slide, grid, np.ones((97, 97), bool), encoder):
            found[rows, columns] = features
    assert np.abs(found - expected).max() < 0.01 * expected.std(axis=(0, 1)).max()


@pytest.mark.parametrize(
    ("architecture", "pooling", "stride_px"),
    [("test_resnet", "stage3_mean", 16), ("test_resnet", "default", 32), ("test_vit", "default", None)],
)
def test_only_a_convolutional_encoder_shares_work(architecture, pooling, stride_px):
    assert (
        PatchNetwork(untrained(EncoderSpec(architecture=architecture, pooling=pooling)), None).stride_px() == stride_px
    )


def test_an_encoder_that_looks_at_the_whole_picture_does_not():
    spec = EncoderSpec(architecture="seresnet18", input_px=256, arguments={"zero_init_last": False})
    assert PatchNetwork(untrained(spec), None).stride_px() is None


def test_agreement_equals_scikit_learn():
    attended, drawn = np.random.default_rng(0).random((2, 500)) < [[0.3], [0.6]]
    found = agreement(attended, drawn)
    expected = [score(drawn, attended) for score in (f1_score, jaccard_score, cohen_kappa_score)]
    assert [found["dice"], found["iou"], found["kappa"]] == pytest.approx(expected)


def test_in_detection_an_island_needs_one_very_high_value():
    values = np.zeros((20, 40), np.float32)
    values[5:10, 5:10], values[5:10, 25:30], values[7, 27] = 0.9, 0.9, 0.96
    kept = tidy(values > 0.5, values, patch_px=16, subtyping=False)
    assert (kept[:, :20].any(), kept[4:11, 24:31].all()) == (False, True)
