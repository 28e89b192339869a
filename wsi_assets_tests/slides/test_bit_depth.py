import numpy as np
import pytest
import tifffile

from wsi_assets.slides.opening import open_slide
from wsi_assets_tests.support.containers import read_fields, specimen, write_ome_tiff, write_ome_zarr, write_tiff

PIXELS = specimen()[:400, :400]


@pytest.mark.parametrize("bits", [12, 14, 16])
def test_values_that_use_only_some_of_16_bits_are_scaled(tmp_path, bits):
    stored = PIXELS.astype(np.uint16) << (bits - 8)
    write_ome_tiff(tmp_path / "a.ome.tif", [(stored, 0.5, "a")])
    write_ome_zarr(tmp_path / "a.zarr", stored)
    write_tiff(tmp_path / "tiles.tif", [stored])
    tifffile.imwrite(tmp_path / "strips.tif", stored)
    for path in tmp_path.iterdir():
        np.testing.assert_allclose(read_fields(path)[0].astype(int), PIXELS, atol=1, err_msg=path.name)
        with open_slide(path) as slide:
            assert set(slide.doubts) == ({"bit_depth_inferred"} if bits < 16 else set()), path.name


def test_a_dark_ground_is_not_brightened(tmp_path):
    stored = np.full_like(PIXELS, 100, np.uint16)
    stored[:48] = 4000
    assert read_fields(write_ome_zarr(tmp_path / "a.zarr", stored))[0].max() == 4000 >> 8
