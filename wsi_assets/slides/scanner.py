"""Which scanner or camera made a slide, as far as its file says."""

import re
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import tifffile
from defusedxml import ElementTree
from openslide import OpenSlide
from PIL import ExifTags, Image

from wsi_assets.slides.dicom import header_of, if_stated, is_dicom
from wsi_assets.slides.files import CAMERA_SUFFIXES, MIRAX_SETTINGS, has_czi_reader, parts_of
from wsi_assets.slides.tiffs import is_ome

_PROPERTIES = {
    "aperio": ("aperio.ScannerType", "aperio.ScanScope ID"),
    "hamamatsu": ("tiff.Model", "hamamatsu.NDP.S/N"),
    "leica": ("leica.device-model",),
    "philips": ("philips.DICOM_MANUFACTURERS_MODEL_NAME", "philips.DICOM_DEVICE_SERIAL_NUMBER"),
    "ventana": ("ventana.ScannerModel", "ventana.UnitNumber"),
}
"""OpenSlide's names for a model and a serial number. Others write these formats too, so a format names no maker."""
_OF_DICOM = ("Manufacturer", "ManufacturerModelName", "DeviceSerialNumber")
_OF_OME = ("Manufacturer", "Model", "SerialNumber")
_OF_EXIF = (ExifTags.Base.Make, ExifTags.Base.Model)


def scanner_of(path: Path) -> str | None:
    """Return its maker, model and serial number, as in `Aperio GT450 SS12035`. A faulty tag costs no slide."""
    with if_stated():
        return _joined(_stated(parts_of(path)))
    return None


def _stated(parts: list[Path]) -> Iterable[object]:
    first, by_name = parts[0], {part.name: part for part in parts}
    if settings := by_name.get(MIRAX_SETTINGS):
        text = settings.read_text("utf-8", "replace")
        return _by("3DHISTECH", re.findall(r"^SCANNER_HARDWARE_(?:VERSION|ID) *=(.*)", text, re.MULTILINE))
    if described := by_name.get("METADATA.ome.xml"):
        return _of_ome(described.read_text("utf-8"))
    if level := next((part for part in parts if is_dicom(part) and header_of(part).is_level), None):
        from pydicom import dcmread  # Slow to import.

        return map(dcmread(level, stop_before_pixels=True).get, _OF_DICOM)
    if first.suffix.lower() in CAMERA_SUFFIXES:
        with Image.open(first) as photo:
            return map(photo.getexif().get, _OF_EXIF)
    if first.suffix.lower() == ".czi" and has_czi_reader():
        from pylibCZIrw.czi import CziReader

        with closing(CziReader(str(first))) as reader:
            microscopes = ElementTree.fromstring(reader.raw_metadata).iterfind(".//Instrument/Microscopes/Microscope")
        return _by("Zeiss", (microscope.get("Name") for microscope in microscopes))
    if (vendor := OpenSlide.detect_format(first)) in _PROPERTIES and not is_ome(first):
        with OpenSlide(first) as slide:
            return _by(vendor.title(), map(dict(slide.properties).get, _PROPERTIES[vendor]))
    with tifffile.TiffFile(first) as tiff:
        xml, page = tiff.ome_metadata, tiff.pages.first
        return _of_ome(xml) if xml else [page.tags.valueof(tag) for tag in _OF_EXIF]


def _of_ome(xml: str) -> Iterable[object]:
    microscope = ElementTree.fromstring(xml).find("{*}Instrument/{*}Microscope")
    return () if microscope is None else map(microscope.get, _OF_OME)


def _by(maker: str, device: Iterable[object]) -> Iterable[object]:
    named = _joined(device) or ""
    return [named] if not named or named.casefold().startswith(maker.casefold()) else [maker, named]


def _joined(texts: Iterable[object]) -> str | None:
    return " ".join(word for text in texts if text for word in str(text).replace("\0", " ").split()) or None
