import os
import signal
from functools import partial
from unittest.mock import patch

import cv2
import numpy as np
import openslide
import pytest
import simplejpeg
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

from wsi_assets.errors import UnusableSlideError
from wsi_assets.slides import readers
from wsi_assets.slides.opening import open_slide
from wsi_assets.slides.patches import PatchBag, View, in_strips, read_patches
from wsi_assets.slides.readers import Order, feed_of, read_ahead, stop_readers
from wsi_assets.slides.synthetic import draw_slide, write_pyramid


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    write_pyramid(
        path := tmp_path_factory.mktemp("rows") / "a.tiff",
        draw_slide("glands", seed=0, tissue_um=(640, 512), margin_um=0),
        mpp=0.5,
    )
    return path


def grid(side_px, across, down, *, corner=(0, 0), overlap=0.0):
    cells = np.argwhere(np.ones((down, across)))[:, ::-1]
    return PatchBag(np.round(corner + cells * side_px * (1 - overlap)).astype(np.int64), side_px, 0.5, overlap)


def one_by_one(path, bag, size_px):
    """As the usual loop does it, on white."""
    with openslide.OpenSlide(path) as slide:
        level = slide.get_best_level_for_downsample(1.02 * bag.side_px / size_px)
        side = round(bag.side_px / slide.level_downsamples[level])
        regions = [np.array(slide.read_region(corner, level, (side, side))) for corner in bag.coords.tolist()]
    way = cv2.INTER_AREA if side > size_px else cv2.INTER_CUBIC
    on_white = (np.where(one[..., 3:] == 0, 255, one[..., :3]) for one in regions)
    return np.array([cv2.resize(one, (size_px, size_px), interpolation=way) for one in on_white])


@settings(max_examples=15)
@given(side_px=st.floats(40, 130), x=st.integers(0, 900), overlap=st.sampled_from([0, 0.5]), seed=st.integers(0, 9))
def test_a_run_gives_each_view_the_pixels_of_patches_read_one_by_one(path, side_px, x, overlap, seed):
    whole = grid(side_px, 7, 2, corner=(x, 201), overlap=overlap)
    bag = whole.select(np.flatnonzero(np.random.default_rng(seed).random(len(whole)) < 0.8))
    with open_slide(path) as slide:
        small, large = read_patches(slide, bag, [View(36), View(64, cv2.bitwise_not)])
    assert np.array_equal(small, one_by_one(path, bag, 36))
    assert np.array_equal(large, 255 - one_by_one(path, bag, 64))


@pytest.mark.parametrize(("side_px", "reads"), [(128, 1), (129.3, 4)])
def test_a_coarser_level_is_read_in_runs_only_where_patches_start_on_its_pixels(path, side_px, reads):
    bag = grid(side_px, 4, 1, corner=(301, 202))
    with open_slide(path) as slide, patch.object(slide, "read", wraps=slide.read) as read:
        (patches,) = read_patches(slide, bag, [View(32)])
    assert read.call_count == reads
    assert np.array_equal(patches, one_by_one(path, bag, 32))


def test_fast_precision_resizes_within_a_grey_value_and_only_from_about_twice_the_size(path):
    with open_slide(path) as slide:
        differences = [
            np.abs(
                np.subtract(
                    *read_patches(slide, grid(side, 2, 1, corner=(400, 400)), [View(64), View(64, is_fast=True)]),
                    dtype=int,
                )
            )
            for side in (122, 128, 73)
        ]
    assert 0 < differences[0].mean() < 0.5
    assert not np.any(differences[1:])


def test_strips_hold_each_patch_once_and_decode_each_tile_once(path, monkeypatch):
    monkeypatch.setattr("wsi_assets.slides.patches._STRIP_PATCHES", 6)
    bag = grid(128, 10, 8)
    with open_slide(path) as slide, patch("simplejpeg.decode_jpeg", wraps=simplejpeg.decode_jpeg) as decode:
        order = in_strips(bag)
        read_patches(slide, bag.select(order), [View(64)])
    assert order[:8].tolist() == [0, 1, 2, 3, 4, 5, 10, 11]
    assert sorted(order) == list(range(80))
    assert decode.call_count <= 5 * 4


def order_of(path, name):
    bag = grid(61.3, 20, 16)
    return Order(name, partial(open_slide, path), bag, np.array_split(in_strips(bag), 40), [View(32)])


def gathered(feed, slide, then=lambda: None):
    places, patches = zip(*((places, by_view[0]) for places, by_view in feed.chunks(slide, then)), strict=True)
    assert sorted(np.concatenate(places)) == list(range(len(feed.order.bag)))
    return np.concatenate(patches)[np.argsort(np.concatenate(places))]


def test_readers_start_the_next_slide_and_outlast_damage_and_a_crash(path, tmp_path):
    expected = one_by_one(path, order_of(path, "first").bag, 32)
    content = bytearray(path.read_bytes())
    with tifffile.TiffFile(path) as tiff:
        middle = tiff.pages.first.dataoffsets[7] + tiff.pages.first.databytecounts[7] // 2
    content[middle : middle + 2] = b"\xff\xd9"
    (damaged := tmp_path / "damaged.tiff").write_bytes(content)
    try:
        # With no slide in this process, every pixel must have come from a reader.
        first = feed_of(order_of(path, "first"), 2)
        assert np.array_equal(gathered(first, None, lambda: read_ahead(order_of(path, "next"), 2)), expected)
        (started,), processes = readers._STARTED, [reader.process for reader in readers._READERS]
        assert feed_of(order_of(path, "next"), 2) is started
        assert np.array_equal(gathered(started, None), expected)

        read_ahead(order_of(path, "not the one that comes"), 2)
        with open_slide(damaged) as slide, pytest.raises(UnusableSlideError, match="damaged near"):
            gathered(feed_of(order_of(damaged, "damaged"), 2), slide)

        last = feed_of(order_of(path, "last"), 2)
        assert [reader.process for reader in readers._READERS] == processes
        os.kill(processes[0].pid, signal.SIGKILL)
        with open_slide(path) as slide:
            assert np.array_equal(gathered(last, slide), expected)

        readers._READERS[1]._thread.shutdown()
        readers._READERS[1]._socket.close()  # As when the worker is killed.
        assert processes[1].wait(30) == 0
    finally:
        stop_readers()
