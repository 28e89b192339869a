"""Tiles against the pixels that were written, and overlays against geometry that is known."""

import numpy as np
import openslide
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wsi_assets.engine.sources import SourceFile
from wsi_assets.errors import WsiAssetsError
from wsi_assets.heatmaps.painting import SCALE, Grid
from wsi_assets.slides.mask import HOLE, TISSUE, TissueMask
from wsi_assets.slides.slide import Box
from wsi_assets.viewer.tiles import HeatLayer, MaskLayer, SlideLayer, Tile, cached_slide
from wsi_assets_tests.support.containers import shrunk, specimen, write_ome_tiff, write_ome_zarr, write_tiff
from wsi_assets_tests.support.mirax import write_mrxs

PIXELS = specimen(tissue_um=(648, 392))
"""1536 x 1024."""


def layer_of(path):
    return SlideLayer(SourceFile.read("slide file", path))


def mosaic(layer, level, across, down):
    return np.vstack([np.hstack([layer.tile(Tile(level, x, y)) for x in range(across)]) for y in range(down)])


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("pyramid.tiff", lambda path: write_tiff(path, [PIXELS, shrunk(PIXELS, 4)])),
        ("flat.tiff", lambda path: write_tiff(path, [PIXELS])),
        ("slide.ome.tiff", lambda path: write_ome_tiff(path, [(PIXELS, 0.5, "scene")])),
        ("slide.zarr", lambda path: write_ome_zarr(path, PIXELS)),
    ],
)
def test_tiles_are_the_slides_pixels_and_each_level_their_means(tmp_path, name, write):
    write(tmp_path / name)
    layer = layer_of(tmp_path / name)
    assert np.array_equal(mosaic(layer, 0, 6, 4), PIXELS)
    for level in (1, 2, 3):
        shrink, shown = 2**level, mosaic(layer, level, 3, 2).astype(float)
        means = PIXELS.reshape(1024 // shrink, shrink, 1536 // shrink, shrink, 3).mean(axis=(1, 3))
        assert np.abs(shown[: len(means), : means.shape[1]] - means).max() <= 1.5
        assert (shown[len(means) :] == 255).all()
    with pytest.raises(WsiAssetsError, match="no level 4"):
        layer.tile(Tile(4, 0, 0))


def test_an_mrxs_keeps_its_place_on_the_canvas(tmp_path):
    x, y = write_mrxs(path := tmp_path / "slide.mrxs", PIXELS)
    shown = mosaic(layer_of(path), 0, 11, 7)
    with openslide.OpenSlide(path) as slide:
        assert np.array_equal(
            shown[y : y + 1024, x : x + 1536], np.asarray(slide.read_region((x, y), 0, (1536, 1024)))[..., :3]
        )
    shown[y : y + 1024, x : x + 1536] = 255
    assert (shown == 255).all()


def test_no_tile_holds_anything_of_the_label(tmp_path):
    label = np.full((512, 512, 3), (255, 0, 0), np.uint8)
    layer = layer_of(write_ome_tiff(tmp_path / "slide.ome.tiff", [(label, 0.5, "label"), (PIXELS, 0.5, "scene")]))
    assert np.array_equal(layer.tile(Tile(0, 0, 0)), PIXELS[:256, :256])
    assert all(mosaic(layer, level, 12 >> level or 1, 4)[..., 1].min() > 0 for level in range(4))


def test_a_file_that_was_replaced_is_not_shown_under_the_old_results(tmp_path):
    layer = layer_of(path := write_tiff(tmp_path / "slide.tiff", [PIXELS[:300]]))
    cached_slide(layer.file)
    write_tiff(path, [PIXELS[300:600]])
    with pytest.raises(WsiAssetsError, match="has changed"):
        layer.tile(Tile(0, 0, 0))


def test_the_masks_outline_runs_along_its_edge_across_tiles(tmp_path):
    labels = np.zeros((40, 50), np.uint8)
    labels[10:32, 12:40], labels[20:24, 20:24] = TISSUE, HOLE
    TissueMask(labels, bounds := Box(100, 256, 800, 640), (bounds,), 0.5).save(tmp_path / "mask.png")
    shown = mosaic(MaskLayer(tmp_path / "mask.png", "v"), 0, 4, 4)
    rows, columns = np.nonzero((shown == (0, 158, 115, 255)).all(axis=2))
    assert (columns.min(), columns.max() + 1, rows.min(), rows.max() + 1) == (292, 740, 416, 768)
    rows, columns = np.nonzero((shown == (0, 90, 255, 255)).all(axis=2))
    assert (columns.min(), columns.max() + 1, rows.min(), rows.max() + 1) == (418, 486, 574, 642)
    assert shown[500, 600, 3] == 0


@given(
    st.integers(0, 2000),
    st.integers(0, 2000),
    st.sampled_from([224, 256, 390.25, 512]),
    st.integers(0, 3),
    st.randoms(),
)
def test_a_point_has_the_colour_of_the_patch_that_covers_it(left, top, side, level, random):
    values = np.random.default_rng(left).integers(0, 256, (7, 9))
    layer = HeatLayer(None, None)
    vars(layer).update(about={"kind": "attention"}, _grids=[Grid((left, top), side, side, np.float32(values / 255))])
    for _ in range(4):
        column, row = (random.randrange(6000 >> level) for _ in "xy")
        across, down = (int(((at + 0.5) * 2**level - start) // side) for at, start in ((column, left), (row, top)))
        expected = (*SCALE[values[down, across]], 255) if 0 <= across < 9 and 0 <= down < 7 else None
        shown = tuple(layer.tile(Tile(level, column // 256, row // 256))[row % 256, column % 256])
        assert shown == expected if expected else shown[3] == 0
