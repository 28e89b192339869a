"""However a TIFF stores its colours or its levels, it gives the picture that it means."""

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.slides.opening import open_slide
from wsi_assets_tests.support.containers import read_fields, shrunk, specimen

RGB = specimen()[200:328, 60:252]
GREY, GREYS = RGB[..., 1], RGB[..., [1, 1, 1]]
OPACITY = np.broadcast_to(np.repeat(np.uint8([255, 128, 0]), 64)[:, None], (128, 192, 1))
SHARE = OPACITY / 255
INDEXED = Image.fromarray(RGB).quantize(256)
PALETTE = np.resize(INDEXED.getpalette(), (256, 3)).T.astype(np.uint16) * 257
YCBCR = np.asarray(Image.fromarray(RGB).convert("YCbCr"))
KINDS = {
    "min_is_white": (255 - GREY, {"photometric": "miniswhite"}, GREYS),
    "min_is_white_16": (65535 - GREY.astype(np.uint16) * 257, {"photometric": "miniswhite"}, GREYS),
    "palette": (np.asarray(INDEXED), {"photometric": "palette", "colormap": PALETTE}, INDEXED.convert("RGB")),
    "palette_8": (np.asarray(INDEXED), {"photometric": "palette", "colormap": PALETTE // 257}, INDEXED.convert("RGB")),
    "ycbcr": (YCBCR, {"photometric": "ycbcr", "subsampling": (1, 1), "compression": "zlib"}, RGB),
    "cmyk": (np.asarray(Image.fromarray(RGB).convert("CMYK")), {"photometric": "separated"}, RGB),
    "alpha": (np.dstack([RGB, OPACITY]), {"extrasamples": ["unassalpha"]}, RGB * SHARE + 255 - OPACITY),
    "premultiplied": (
        np.dstack([(RGB * SHARE).round().astype(np.uint8), OPACITY]),
        {"extrasamples": ["assocalpha"]},
        RGB * SHARE + 255 - OPACITY,
    ),
    "grey_alpha": (
        np.dstack([GREY, OPACITY]),
        {"photometric": "minisblack", "extrasamples": ["unassalpha"]},
        GREYS * SHARE + 255 - OPACITY,
    ),
    "spare_sample": (np.dstack([RGB, OPACITY]), {"extrasamples": ["unspecified"]}, RGB),
    "jpeg_2000": (RGB, {"compression": "jpeg2000"}, RGB),
    "jpeg_xr": (RGB, {"compression": "jpegxr"}, RGB),
    "webp": (RGB, {"compression": "webp", "compressionargs": {"lossless": True}}, RGB),
}
LAYOUTS = {"a.ome.tif": {"tile": (64, 64)}, "tiled.tif": {"tile": (64, 64)}, "strips.tif": {}}


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("kind", KINDS)
def test_samples_are_read_as_they_are_meant(tmp_path, kind, name):
    stored, options, expected = KINDS[kind]
    tifffile.imwrite(tmp_path / name, stored, **{"photometric": "rgb"} | options, **LAYOUTS[name])
    np.testing.assert_allclose(read_fields(tmp_path / name)[0].astype(int), np.asarray(expected), atol=3)


@pytest.mark.parametrize("kind", ["min_is_white", "palette", "ycbcr", "cmyk", "alpha"])
def test_an_absent_tile_is_glass_and_old_features_are_not_reused(tmp_path, kind):
    stored, options, _ = KINDS[kind]
    options = {"photometric": "rgb", "shape": stored[:64, :128].shape, "dtype": np.uint8, "tile": (64, 64)} | options
    tifffile.imwrite(tmp_path / "a.ome.tif", iter([stored[:64, :64], None]), **options)
    with open_slide(tmp_path / "a.ome.tif") as slide:
        assert slide.read(64, 0, level=0, width_px=64, height_px=64).min() >= 240
        assert slide.read_otherwise == {"photometric"}


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize(
    ("stored", "options"),
    [
        (RGB.astype(np.float32), {"photometric": "rgb"}),
        (RGB.astype(np.int16), {"photometric": "rgb"}),
        (np.dstack([RGB, RGB]), {"photometric": "minisblack", "planarconfig": "contig"}),
        (RGB.astype(np.uint16), {"photometric": "cielab"}),
    ],
    ids=["float", "signed", "six_samples", "lab"],
)
def test_other_samples_are_unsupported_and_not_damaged(tmp_path, stored, options, name):
    tifffile.imwrite(tmp_path / name, stored, **options, **LAYOUTS[name])
    with pytest.raises(UnusableSlideError) as refusal:
        read_fields(tmp_path / name)
    assert refusal.value.status == Status.UNSUPPORTED


def test_the_channels_of_an_imagej_file_make_one_picture(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", RGB.transpose(2, 0, 1), imagej=True, metadata={"axes": "CYX"})
    np.testing.assert_array_equal(read_fields(tmp_path / "a.tif"), [RGB])


def test_tiles_in_lab_colours_are_not_taken_for_rgb(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", RGB, photometric="cielab", tile=(64, 64))
    with pytest.raises(UnusableSlideError, match="CIELAB"):
        open_slide(tmp_path / "a.tif")


@pytest.mark.parametrize("orientation", [2, 3, 4, 6])
def test_an_orientation_does_not_scramble_the_tiles(tmp_path, orientation):
    tifffile.imwrite(tmp_path / "a.tif", RGB, tile=(64, 64), extratags=[(274, "H", 1, orientation)])
    np.testing.assert_array_equal(read_fields(tmp_path / "a.tif"), [RGB])


@pytest.mark.parametrize(
    ("sharp", "options"),
    [(specimen(), {}), (specimen(), {"tile": (64, 64)}), (GREY, {"imagej": True, "metadata": {"axes": "ZYX"}})],
    ids=["strips", "tiles", "grey_imagej"],
)
def test_of_pages_that_are_focal_planes_the_middle_one_is_read(tmp_path, sharp, options):
    blurred = cv2.GaussianBlur(sharp, (0, 0), 1)
    tifffile.imwrite(tmp_path / "a.tif", np.stack([blurred, blurred, sharp, blurred, blurred]), **options)
    assert (read_fields(tmp_path / "a.tif")[0] == np.atleast_3d(sharp)).all()


def test_levels_in_sub_ifds_make_a_pyramid(tmp_path):
    pixels = specimen()
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(pixels, tile=(128, 128), subifds=2, resolution=(2e4, 2e4), resolutionunit="CENTIMETER")
        for times in (2, 4):
            tiff.write(shrunk(pixels, times), tile=(128, 128), subfiletype=1)
    with open_slide(tmp_path / "a.tif") as slide:
        assert (slide.downsamples, slide.stated_mpp, slide.doubts) == ((1, 2, 4), 0.5, {})
        assert slide.read_otherwise == {"pages"}
    np.testing.assert_array_equal(read_fields(tmp_path / "a.tif", level=2), [shrunk(pixels, 4)])
