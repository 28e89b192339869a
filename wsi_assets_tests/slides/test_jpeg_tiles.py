import numpy as np
import openslide
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from wsi_assets.errors import UnusableSlideError
from wsi_assets.slides.jpeg_tiles import JpegTiles
from wsi_assets.slides.opening import open_slide
from wsi_assets_tests.support.studies import write_slide


@pytest.fixture(scope="module", params=["synthetic", pytest.param("aperio", marks=pytest.mark.real_data)])
def path(request, tmp_path_factory):
    if request.param == "aperio":
        return request.getfixturevalue("data") / "slides/CMU-1-Small-Region.svs"
    return write_slide(tmp_path_factory.mktemp("tiles") / "a.tiff")


@given(x=st.integers(0, 700), y=st.integers(0, 500), width=st.integers(1, 340), height=st.integers(1, 340))
def test_any_region_has_openslides_pixels(path, x, y, width, height):
    tiles = JpegTiles(path)
    expected = openslide.OpenSlide(path).read_region((x, y), 0, (width, height)).convert("RGB")
    assert np.array_equal(tiles.read(x, y, width, height), expected)
    tiles.close()


def test_a_tile_that_breaks_off_is_damage_and_not_grey(tmp_path):
    with tifffile.TiffFile(path := write_slide(tmp_path / "a.tiff")) as tiff:
        middle = tiff.pages.first.dataoffsets[1] + tiff.pages.first.databytecounts[1] // 2
    with path.open("r+b") as file:
        file.seek(middle)
        file.write(b"\xff\xd9")
    with open_slide(path) as slide, pytest.raises(UnusableSlideError, match="damaged near"):
        slide.read(256, 0, level=0, width_px=256, height_px=256)
