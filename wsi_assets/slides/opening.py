"""Open a slide: pick the reader for its path, check its levels, and lay its scenes side by side."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from openslide import OpenSlide

from wsi_assets.errors import missing_extra
from wsi_assets.slides import files
from wsi_assets.slides.dicom import is_dicom
from wsi_assets.slides.openslide_file import OpenSlideFile, if_supported
from wsi_assets.slides.photos import PatchFolder, photographs
from wsi_assets.slides.scenes import Scene, SideBySide
from wsi_assets.slides.slide import Slide, StoredPyramid, decoding, unreadable, unsupported
from wsi_assets.slides.tiffs import is_ome, ome_tiff_scenes, plain_tiff_scenes


def open_slide(path: Path, *, precut: bool = False, colour_profile: bool = False) -> Slide:
    """Open a scan, a photograph, a folder of DICOM files or a folder of photographs or `precut` patches.

    With `colour_profile`, its pixels are converted to sRGB by the file's ICC profile.
    """
    with decoding(), ExitStack() as open_files:
        if files.lacks_parts(path):
            raise unreadable("Its data folder is absent or incomplete. Copy that too.")
        if precut and not files.is_zarr(path):
            return PatchFolder(files.readable_parts(path), colour_profile=colour_profile)
        scenes = [Scene(stored, colour_profile=colour_profile) for stored in _stored_scenes(path, open_files)]
        slide = SideBySide(scenes) if len(scenes) > 1 else scenes[0]
        slide.open_files = open_files.pop_all()
        return slide


def _stored_scenes(path: Path, open_files: ExitStack) -> Sequence[StoredPyramid]:
    if files.is_zarr(path):
        from wsi_assets.slides.ome_zarr import zarr_scenes  # Zarr is slow to import.

        return zarr_scenes(path)
    if files.is_mirax_folder(path):  # OpenSlide wants an `.mrxs` file beside it, but never reads that.
        beside = Path(open_files.enter_context(TemporaryDirectory()))
        (beside / "scan").symlink_to(path.absolute())
        (beside / "scan.mrxs").touch()
        return [open_files.enter_context(OpenSlideFile(beside / "scan.mrxs"))]
    if path.suffix.lower() == ".czi":
        return [if_supported(path, open_files) or _czi(path, open_files)]
    parts = files.readable_parts(path)
    scans = [part for part in parts if part.suffix.lower() not in files.CAMERA_SUFFIXES]
    if scans and all(map(is_dicom, scans)):
        from wsi_assets.slides.dicom_series import dicom_scenes  # So is pydicom.

        return dicom_scenes(scans, open_files)
    suffix, vendor = parts[0].suffix.lower(), OpenSlide.detect_format(parts[0])
    if len(parts) == 1 and suffix in files.TIFF_SUFFIXES and is_ome(parts[0]):
        return ome_tiff_scenes(parts[0], open_files)
    if path.is_dir():
        if vendor or suffix not in files.PHOTO_SUFFIXES:
            raise unsupported("The folder holds scans. Name each scan, not the folder.")
        return photographs(parts)
    is_plain_tiff = vendor == "generic-tiff" or (suffix in files.TIFF_SUFFIXES and not vendor)
    scenes, doubts = plain_tiff_scenes(path, open_files) if is_plain_tiff else ([], {})
    if not scenes:
        open_files.close()
        is_scan = vendor or suffix not in files.PHOTO_SUFFIXES | files.TIFF_SUFFIXES
        scenes = [open_files.enter_context(OpenSlideFile(path))] if is_scan else [*photographs(parts)]
        scenes[0].doubts |= doubts
    return scenes


def _czi(path: Path, open_files: ExitStack) -> StoredPyramid:
    if not files.has_czi_reader():
        raise unsupported(str(missing_extra("This kind of CZI", "czi")))
    from wsi_assets.slides.czi import czi_image

    return czi_image(path, open_files)
