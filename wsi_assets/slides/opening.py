"""Open a slide: pick the reader for its path, check its levels, and lay its scenes side by side."""

from contextlib import ExitStack
from pathlib import Path

from openslide import OpenSlide

from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.slides.dicom import is_dicom
from wsi_assets.slides.files import CAMERA_SUFFIXES, PHOTO_SUFFIXES, TIFF_SUFFIXES, is_zarr, lacks_parts, readable_parts
from wsi_assets.slides.openslide_file import OpenSlideFile, dicom_scenes
from wsi_assets.slides.photos import PatchFolder, photographs
from wsi_assets.slides.scenes import Scene, SideBySide
from wsi_assets.slides.slide import Slide, StoredPyramid, decoding
from wsi_assets.slides.tiffs import is_ome, ome_tiff_scenes, plain_tiff_scenes


def open_slide(path: Path, *, precut: bool = False, colour_profile: bool = False) -> Slide:
    """Open a scan, a photograph, a folder of DICOM files or a folder of photographs or `precut` patches.

    With `colour_profile`, its pixels are converted to sRGB by the file's ICC profile.
    """
    with decoding(), ExitStack() as open_files:
        if lacks_parts(path):
            raise UnusableSlideError(Status.UNREADABLE, "Its data folder is absent or incomplete. Copy that too.")
        if precut and not is_zarr(path):
            return PatchFolder(readable_parts(path), colour_profile=colour_profile)
        scenes = [Scene(stored, colour_profile=colour_profile) for stored in _stored_scenes(path, open_files)]
        slide = SideBySide(scenes) if len(scenes) > 1 else scenes[0]
        slide.open_files = open_files.pop_all()
        return slide


def _stored_scenes(path: Path, open_files: ExitStack) -> list[StoredPyramid]:
    if is_zarr(path):
        from wsi_assets.slides.ome_zarr import zarr_scenes  # Zarr is slow to import.

        return zarr_scenes(path)
    parts = readable_parts(path)
    scans = [part for part in parts if part.suffix.lower() not in CAMERA_SUFFIXES]
    if scans and all(map(is_dicom, scans)):
        return dicom_scenes(scans, open_files)
    suffix, vendor = parts[0].suffix.lower(), OpenSlide.detect_format(parts[0])
    if len(parts) == 1 and suffix in TIFF_SUFFIXES and is_ome(parts[0]):
        return ome_tiff_scenes(parts[0], open_files)
    if path.is_dir():
        if vendor or suffix not in PHOTO_SUFFIXES:
            raise UnusableSlideError(Status.UNSUPPORTED, "The folder holds scans. Name each scan, not the folder.")
        return photographs(parts)
    is_plain_tiff = vendor == "generic-tiff" or (suffix in TIFF_SUFFIXES and not vendor)
    scenes, doubts = plain_tiff_scenes(path, open_files) if is_plain_tiff else ([], {})
    if not scenes:
        open_files.close()
        is_scan = vendor or suffix not in PHOTO_SUFFIXES | TIFF_SUFFIXES
        scenes = [open_files.enter_context(OpenSlideFile(path))] if is_scan else photographs(parts)
        scenes[0].doubts |= doubts
    return scenes
