"""Pick the reader for a slide's path."""

from contextlib import ExitStack
from pathlib import Path

from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.slides.damage import parsing
from wsi_assets.slides.dicom import open_dicom
from wsi_assets.slides.dicom_series import is_dicom
from wsi_assets.slides.files import is_zarr, lacks_parts, parts_of
from wsi_assets.slides.formats import CAMERA_SUFFIXES, PHOTO_SUFFIXES, TIFF_SUFFIXES, require_readable_format
from wsi_assets.slides.openslide_file import OpenSlideFile, openslide_vendor
from wsi_assets.slides.patch_folders import PatchFolder
from wsi_assets.slides.photos import Photographs
from wsi_assets.slides.scenes import checked
from wsi_assets.slides.slide import Slide
from wsi_assets.slides.tiffs import is_ome, open_ome_tiff, open_pages


def open_slide(path: Path, *, precut: bool = False, colour_profile: bool = False) -> Slide:
    """Open a scan, a photograph, a folder of DICOM files or a folder of photographs or `precut` patches.

    With `colour_profile`, its pixels are converted to sRGB by the file's ICC profile.
    """
    with parsing():
        return _open(path, precut, colour_profile)


def _open(path: Path, precut: bool, colour_profile: bool) -> Slide:
    if lacks_parts(path):
        raise UnusableSlideError(Status.UNREADABLE, "Its data folder is absent or incomplete. Copy that too.")
    if is_zarr(path):
        from wsi_assets.slides.ome_zarr import open_ome_zarr  # Zarr is slow to import.

        return open_ome_zarr(path, colour_profile=colour_profile)
    if not (parts := parts_of(path)):
        raise UnusableSlideError(Status.UNREADABLE, "The folder holds no image.")
    require_readable_format(parts[0])
    if precut:
        return PatchFolder(parts, colour_profile=colour_profile)
    scans = [part for part in parts if part.suffix.lower() not in CAMERA_SUFFIXES]
    if scans and all(map(is_dicom, scans)):
        return open_dicom(scans, colour_profile=colour_profile)
    if not path.is_dir():
        return _open_file(path, colour_profile)
    if len(parts) == 1 and parts[0].suffix.lower() in TIFF_SUFFIXES and is_ome(parts[0]):
        return open_ome_tiff(parts[0], colour_profile=colour_profile)
    if parts[0].suffix.lower() in PHOTO_SUFFIXES and not openslide_vendor(parts[0]):
        return Photographs(parts, colour_profile=colour_profile)
    raise UnusableSlideError(Status.UNSUPPORTED, "The folder holds scans. Name each scan, not the folder.")


def _open_file(path: Path, colour_profile: bool) -> Slide:
    suffix, vendor = path.suffix.lower(), openslide_vendor(path)
    doubts: dict[str, str] = {}
    if suffix in TIFF_SUFFIXES and is_ome(path):
        return open_ome_tiff(path, colour_profile=colour_profile)
    if vendor == "generic-tiff" or (suffix in TIFF_SUFFIXES and not vendor):
        scenes, doubts = open_pages(path, colour_profile=colour_profile)
        if scenes:
            return scenes
    slide: Slide
    if suffix in PHOTO_SUFFIXES | TIFF_SUFFIXES and not vendor:
        slide = Photographs([path], colour_profile=colour_profile)
    else:
        with ExitStack() as unless_opened:
            slide = checked(unless_opened.enter_context(OpenSlideFile(path)), colour_profile=colour_profile)
            unless_opened.pop_all()
    slide.doubts.update(doubts)
    return slide
