"""A scanner is named as its file names it, and never guessed from the format."""

import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image

from wsi_assets.slides.scanner import scanner_of

PIXELS = np.zeros((64, 64, 3), np.uint8)
OME = (
    '<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06"><Instrument ID="Instrument:0">'
    '<Microscope Manufacturer="Olympus" Model="VS200" SerialNumber="7"/></Instrument></OME>'
)


@pytest.mark.parametrize(
    ("name", "stated", "scanner"),
    [
        ("a.svs", {"description": "Aperio\n|ScanScope ID = SS12|ScannerType = GT450|User = Ann"}, "Aperio GT450 SS12"),
        ("a.svs", {"description": "Aperio\n|AppMag = 20"}, None),
        ("a.tif", {"extratags": [(271, "s", 0, "Motic"), (272, "s", 0, " EasyScan  1 ")]}, "Motic EasyScan 1"),
        ("a.ome.tif", {"description": OME}, "Olympus VS200 7"),
        ("a.ome.tif", {"description": OME.replace("/>", ">")}, None),
        ("a.tif", {}, None),
    ],
)
def test_a_tiff_names_its_scanner(tmp_path, name, stated, scanner):
    tifffile.imwrite(tmp_path / name, PIXELS, tile=(32, 32), metadata=None, **stated)
    assert scanner_of(tmp_path / name) == scanner


def test_a_photograph_names_its_camera(tmp_path):
    (exif := Image.Exif()).update({271: "Nikon", 272: "DS-Fi3\0"})
    Image.fromarray(PIXELS).save(tmp_path / "a.jpg", exif=exif)
    assert scanner_of(tmp_path / "a.jpg") == scanner_of(tmp_path) == "Nikon DS-Fi3"


@pytest.mark.real_data
def test_real_files_name_their_scanners(data, tmp_path):
    tags = pydicom.dcmread(next((data / "slides/dicom-camelyon-jpeg").iterdir()))
    tags.Manufacturer, tags.ManufacturerModelName, tags.DeviceSerialNumber = "Roche", "DP 600", "2001"
    tags.save_as(tmp_path / "a.dcm")
    expected = {
        data / "slides/CMU-1-Small-Region.svs": "Aperio CPAPERIOCS",
        data / "slides/test3-TRITC 2 (560).ndpi": "Hamamatsu C9600-12 950291",
        next((data / "slides/mrxs-metadata-only").glob("*.mrxs")): "3DHISTECH v0.5",
        data / "biopsy/colon_biopsy.tif": None,
        tmp_path: "Roche DP 600 2001",
    }
    assert list(map(scanner_of, expected)) == list(expected.values())
