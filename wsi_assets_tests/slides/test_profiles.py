import numpy as np
import pytest
from PIL import Image

from wsi_assets.slides.opening import open_slide
from wsi_assets_tests.support.containers import linear_profile, read_fields, write_dicom, write_ome_tiff, write_tiff

STORED = np.full((300, 300, 3), (128, 64, 200), np.uint8)
IN_SRGB = 255 * (1.055 * (STORED / 255) ** (1 / 2.4) - 0.055)  # IEC 61966-2-1.


def write(folder, kind, profile):
    if kind == "dicom":
        write_dicom(folder, {0.5: STORED}, profile=profile)
    elif kind == "ome.tif":
        return write_ome_tiff(folder / "a.ome.tif", [(STORED, 0.5, "a")], iccprofile=profile)
    elif kind in {"svs", "tif"}:
        description = "Aperio\n|MPP = 0.5" if kind == "svs" else None
        return write_tiff(folder / f"a.{kind}", [STORED], iccprofile=profile, description=description)
    else:
        Image.fromarray(STORED).save(folder / "a.png", icc_profile=profile)
    return folder


@pytest.mark.parametrize("kind", ["svs", "tif", "ome.tif", "dicom", "photograph", "patches"])
def test_a_profile_is_applied_only_when_asked(tmp_path, kind):
    path, precut = write(tmp_path, kind, linear_profile()), kind == "patches"
    np.testing.assert_array_equal(read_fields(path, precut=precut), [STORED])
    np.testing.assert_allclose(read_fields(path, precut=precut, colour_profile=True)[0], IN_SRGB, atol=1.5)
    with open_slide(path, precut=precut, colour_profile=True) as slide:
        assert slide.doubts == {}
        assert slide.read(300, 0, level=0, width_px=8, height_px=8).min() == 255


@pytest.mark.parametrize("kind", ["svs", "ome.tif", "photograph"])
@pytest.mark.parametrize(("profile", "doubt"), [(None, "no_colour_profile"), (b"junk" * 50, "bad_colour_profile")])
def test_without_a_usable_profile_colours_stay_and_that_is_said(tmp_path, kind, profile, doubt):
    path = write(tmp_path, kind, profile)
    np.testing.assert_array_equal(read_fields(path, colour_profile=True), [STORED])
    with open_slide(path, colour_profile=True) as asked, open_slide(path) as plain:
        assert (set(asked.doubts), plain.doubts) == ({doubt}, {})
