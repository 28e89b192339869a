import numpy as np
import pydicom
import pytest
import tifffile

from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.slides.opening import open_slide
from wsi_assets_tests.support.containers import read_fields, specimen, write_dicom, write_ome_zarr

PIXELS = specimen()[200:500, 200:500]


def as_tiff(folder, pixels, names, **stated):
    stated = {"axes": "CYX", "Channel": {"Name": names, **stated}}
    tifffile.imwrite(folder / "a.ome.tif", pixels.transpose(2, 0, 1), photometric="minisblack", metadata=stated)
    return folder / "a.ome.tif"


def as_zarr(folder, pixels, names):
    return write_ome_zarr(folder / "a.zarr", pixels, omero={"channels": [{"label": name} for name in names]})


@pytest.mark.parametrize("write", [as_tiff, as_zarr])
@pytest.mark.parametrize(
    ("names", "order", "doubts"),
    [
        (["Blue", "Green", "Red"], [2, 1, 0], set()),
        (["G", "B", "R"], [1, 2, 0], set()),
        (["Channel 0", "Channel 1", "Channel 2"], [0, 1, 2], set()),
        (["CD3 brightfield"] * 3, [0, 1, 2], set()),
        (["Nuclei", "Membrane", "Actin"], [0, 1, 2], {"channels_in_doubt"}),
    ],
)
def test_channels_are_read_as_their_names_say(tmp_path, write, names, order, doubts):
    np.testing.assert_array_equal(read_fields(path := write(tmp_path, PIXELS[..., order], names)), [PIXELS])
    with open_slide(path) as slide:
        assert set(slide.doubts) == doubts


def test_display_colours_order_channels_that_are_only_numbered(tmp_path):
    path = as_tiff(tmp_path, PIXELS[..., ::-1], ["0", "1", "2"], Color=[65535, 16711935, -16776961])
    np.testing.assert_array_equal(read_fields(path), [PIXELS])


@pytest.mark.parametrize("write", [as_tiff, as_zarr])
@pytest.mark.parametrize(
    "names", [["DNA1", "CD45", "Keratin"], ["CD3", "CD4", "CD8"], ["Hematoxylin", "Eosin", "Residual"]]
)
def test_markers_and_separated_stains_are_not_rgb(tmp_path, write, names):
    with pytest.raises(UnusableSlideError, match=names[0]) as refusal:
        open_slide(write(tmp_path, PIXELS, names))
    assert refusal.value.status == Status.UNSUPPORTED


def test_dicom_is_read_unless_its_light_is_fluorescent(tmp_path):
    def lit_by(code):
        write_dicom(tmp_path / code, {0.5: PIXELS})
        tags, optics, light = pydicom.dcmread(tmp_path / code / "level0.dcm"), pydicom.Dataset(), pydicom.Dataset()
        light.CodeValue = code
        optics.IlluminationTypeCodeSequence = [light]
        tags.OpticalPathSequence = [optics]
        tags.save_as(tmp_path / code / "level0.dcm")
        return tmp_path / code

    np.testing.assert_array_equal(read_fields(lit_by("111744")), [PIXELS])
    with pytest.raises(UnusableSlideError, match="fluorescence"):
        open_slide(lit_by("111743"))
