"""Pick the reader for a slide's path."""

from pathlib import Path

from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.slides.files import PHOTO_SUFFIXES, lacks_parts, parts_of
from wsi_assets.slides.ome import OmeTiff, is_ome
from wsi_assets.slides.openslide_file import OpenSlideFile, opens_in_openslide
from wsi_assets.slides.patch_folders import PatchFolder
from wsi_assets.slides.photos import Photographs
from wsi_assets.slides.slide import Slide


def open_slide(path: Path, *, precut: bool = False) -> Slide:
    """Open a scan, a photograph, a folder of DICOM files or a folder of photographs or `precut` patches."""
    parts = parts_of(path)
    if not parts:
        raise UnusableSlideError(Status.UNREADABLE, "The folder holds no image.")
    if precut:
        return PatchFolder(parts)
    if lacks_parts(path):
        raise UnusableSlideError(Status.UNREADABLE, "Its data folder is absent or incomplete. Copy that too.")
    # OpenSlide finds the rest of a DICOM series or an .mrxs from any one file.
    first = parts[0]
    if len(parts) == 1 and is_ome(first):
        return OmeTiff(first)
    if first.suffix.lower() in PHOTO_SUFFIXES and not opens_in_openslide(first):
        return Photographs(parts)
    if first.suffix.lower() != ".dcm" and path.is_dir():
        raise UnusableSlideError(Status.UNSUPPORTED, "The folder holds scans. Name each scan, not the folder.")
    return OpenSlideFile(first)
