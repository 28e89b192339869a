from unittest.mock import patch

import imagecodecs
import numpy as np
import openslide
import psutil
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

from wsi_assets.errors import UnusableSlideError
from wsi_assets.slides.opening import open_slide
from wsi_assets.slides.openslide_file import OpenSlideFile, StoredTiles
from wsi_assets_tests.support.aperio import RGB, YCBCR, rgb_tile, tile_of_planes, write_aperio, ycbcr_tile
from wsi_assets_tests.support.studies import write_slide

REAL = {"jpeg": "CMU-1-Small-Region.svs", "jpeg_2000": "tcga-cr-7395-01a-01-ts1.svs"}


def noisy_tiles(compression, count, tile_px):
    encode, rng = {RGB: rgb_tile, YCBCR: ycbcr_tile}[compression], np.random.default_rng(0)
    return [encode(rng.integers(0, 256, (tile_px, tile_px, 3), np.uint8) | 0x60, level=35) for _ in range(count)]


def painted(path, x, y, width, height):
    """OpenSlide's pixels, on white."""
    with openslide.OpenSlide(path) as slide:
        rgba = np.array(slide.read_region((x, y), 0, (width, height)))
    return np.where(rgba[..., 3:] == 0, 255, rgba[..., :3])


@pytest.fixture(
    scope="module", params=["synthetic", RGB, YCBCR, *(pytest.param(one, marks=pytest.mark.real_data) for one in REAL)]
)
def path(request, tmp_path_factory):
    if (kind := request.param) in REAL:
        return request.getfixturevalue("data") / "slides" / REAL[kind]
    path = tmp_path_factory.mktemp("tiles") / "a.tiff"
    if kind == "synthetic":
        return write_slide(path)
    return write_aperio(path, noisy_tiles(kind, 99, 96), kind, shape=(840, 1040), tile_px=96)


@settings(max_examples=12)
@given(x=st.integers(0, 700), y=st.integers(0, 500), width=st.integers(1, 340), height=st.integers(1, 340))
def test_any_region_has_openslides_pixels(path, x, y, width, height):
    with path.open("rb") as file:
        assert np.array_equal(StoredTiles(file).read(x, y, width, height), painted(path, x, y, width, height))


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_slide_that_is_dropped_frees_its_file_at_once(path):
    """HiDisc drops thousands, and a process may hold only so many."""
    slide = open_slide(path)
    slide.read(0, 0, level=0, width_px=64, height_px=64)
    del slide
    assert str(path) not in [file.path for file in psutil.Process().open_files()]


def test_a_tile_that_breaks_off_is_damage_and_not_grey(tmp_path):
    with tifffile.TiffFile(path := write_slide(tmp_path / "a.tiff")) as tiff:
        middle = tiff.pages.first.dataoffsets[1] + tiff.pages.first.databytecounts[1] // 2
    with path.open("r+b") as file:
        file.seek(middle)
        file.write(b"\xff\xd9")
    with open_slide(path) as slide, pytest.raises(UnusableSlideError, match="damaged near"):
        slide.read(256, 0, level=0, width_px=256, height_px=256)


@pytest.mark.parametrize("coding", [{"reversible": True}, {"reversible": False, "level": 45}])
def test_every_chroma_is_rounded_and_clipped_as_by_openslide(tmp_path, coding):
    cb, cr = np.mgrid[:256, :256].astype(np.uint8)
    luma = np.full((256, 256), 128, np.uint8)
    planes = [[luma, cb[:, half], cr[:, half]] for half in (slice(128), slice(128, None))]
    stripes = np.tile(np.uint8([0, 0, 0, 255, 255]), (256, 52))[:, :256]  # Lossy coding overshoots these.
    planes.append([stripes, cb[:, :128] // 2 + 64, cr[:, :128] + 64])
    stored = [tile_of_planes(own, **coding) for own in planes]
    path = write_aperio(tmp_path / "a.svs", stored, YCBCR, shape=(256, 768), tile_px=256)
    with path.open("rb") as file:
        assert np.array_equal(StoredTiles(file).read(0, 0, 768, 256), painted(path, 0, 0, 768, 256))


@pytest.mark.parametrize("compression", [RGB, YCBCR])
def test_jpeg_2000_that_is_missing_damaged_or_overhung_reads_as_in_openslide(tmp_path, compression):
    stored = noisy_tiles(compression, 5, 64)
    stored[1], stored[2] = b"", stored[2][: len(stored[2]) // 2]
    stored[3] = stored[3][:8] + b"\x00\x01" + stored[3][10:-50]  # It claims to be 65,600 pixels wide.
    with OpenSlideFile(
        path := write_aperio(tmp_path / "a.svs", stored, compression, shape=(64, 320), tile_px=64)
    ) as slide:
        for x in (32, 300):
            assert np.array_equal(slide.read(x, 0, level=0, width_px=64, height_px=64), painted(path, x, 0, 64, 64))
        for x in (128, 192):
            with pytest.raises(UnusableSlideError, match="damaged near"):
                slide.read(x, 0, level=0, width_px=64, height_px=64)


def test_rows_of_patches_wider_than_the_cache_decode_each_tile_once(tmp_path, monkeypatch):
    monkeypatch.setattr("wsi_assets.slides.openslide_file._CACHE_BYTES", 9 * 3 * 32**2)
    path = write_aperio(tmp_path / "a.svs", noisy_tiles(RGB, 7 * 13, 32), RGB, shape=(7 * 32, 13 * 32), tile_px=32)
    with patch("imagecodecs.jpeg2k_decode", wraps=imagecodecs.jpeg2k_decode) as decode, path.open("rb") as file:
        tiles = StoredTiles(file)
        rows = [[tiles.read(x, y, 64, 64) for x in range(9, 390, 64)] for y in range(9, 200, 64)]
    assert decode.call_count == 7 * 13
    assert np.array_equal(np.vstack([np.hstack(row) for row in rows]), painted(path, 9, 9, 384, 192))
