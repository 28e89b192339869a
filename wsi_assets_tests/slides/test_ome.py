import shutil

import numpy as np
import pytest
import tifffile
import zarr

from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.slides.opening import open_slide
from wsi_assets_tests.support.containers import read_fields, specimen, write_ome_zarr

PIXELS = specimen()


def status_of(path):
    try:
        read_fields(path)
    except UnusableSlideError as error:
        return error.status
    return Status.OK


@pytest.mark.parametrize(
    ("channels", "status"),
    [
        ({"IlluminationType": ["Epifluorescence"] * 3}, Status.UNSUPPORTED),
        ({"EmissionWavelength": [461, 519, 570]}, Status.UNSUPPORTED),
        ({"Name": ["DAPI", "CD3", "CD8"]}, Status.UNSUPPORTED),
        ({"IlluminationType": ["Transmitted"] * 3, "EmissionWavelength": [620, 530, 470]}, Status.OK),
        ({"Name": ["Red", "Green", "Blue"]}, Status.OK),
    ],
)
def test_three_channels_are_rgb_unless_they_glow(tmp_path, channels, status):
    stated = {"axes": "CYX", "Channel": channels}
    tifffile.imwrite(tmp_path / "a.ome.tif", PIXELS.transpose(2, 0, 1), photometric="minisblack", metadata=stated)
    assert status_of(tmp_path / "a.ome.tif") == status


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_an_ome_zarr_gives_its_pixels_pyramid_and_resolution(tmp_path, version):
    path = write_ome_zarr(tmp_path / "a.ome.zarr", PIXELS, version=version, mpp=0.25)
    np.testing.assert_array_equal(read_fields(path), [PIXELS])
    with open_slide(path) as slide:
        assert (slide.stated_mpp, slide.downsamples, slide.doubts) == (0.25, (1, 4), {})


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_absent_chunks_are_glass_and_counted(tmp_path, version):
    holed = PIXELS.copy()
    holed[:256, :256] = 0  # Zarr does not store these.
    with open_slide(write_ome_zarr(tmp_path / "a.zarr", holed, version=version)) as slide:
        assert slide.read(0, 0, level=0, width_px=256, height_px=256).min() == 255
        assert slide.doubts["chunks_absent"].startswith("3 chunks")


def test_zarr_folders_that_cannot_be_used_get_their_status(tmp_path):
    dyes = [{"color": colour} for colour in ("0000FF", "00FF00", "FF0000")]
    assert status_of(write_ome_zarr(tmp_path / "dyed.zarr", PIXELS, omero={"channels": dyes})) == Status.UNSUPPORTED
    zarr.open_group(tmp_path / "table.zarr", mode="w")
    assert status_of(tmp_path / "table.zarr") == Status.UNSUPPORTED
    (tmp_path / "empty.zarr").mkdir()
    shutil.rmtree(write_ome_zarr(tmp_path / "no_level.zarr", PIXELS) / "1")
    (write_ome_zarr(tmp_path / "json.zarr", PIXELS) / ".zattrs").write_text("{")
    (write_ome_zarr(tmp_path / "chunk.zarr", PIXELS) / "0/0.1.1").write_bytes(b"damaged")
    for name in ("empty", "no_level", "json", "chunk"):
        assert status_of(tmp_path / f"{name}.zarr") == Status.UNREADABLE, name


@pytest.mark.real_data
def test_a_converted_slide_has_the_pixels_of_its_original(data):
    converted = data / "formats/CMU-1-Small-Region.ome.zarr"
    np.testing.assert_array_equal(read_fields(converted), read_fields(data / "slides/CMU-1-Small-Region.svs"))
    with open_slide(converted) as slide:
        assert (slide.stated_mpp, slide.scale.objective_power, slide.doubts) == (0.499, 20, {})
