"""Pick the reader for a slide's path, and open a DICOM series."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path

from wsi_assets.doubts import Doubt
from wsi_assets.errors import Status, UnusableSlideError, some_of
from wsi_assets.slides.arrays import not_brightfield
from wsi_assets.slides.files import is_zarr, lacks_parts, parts_of
from wsi_assets.slides.formats import (
    CAMERA_SUFFIXES,
    PHOTO_SUFFIXES,
    TIFF_SUFFIXES,
    DicomHeader,
    by_series,
    has_levels,
    header_of,
    is_dicom,
    lost_beside,
    require_readable_format,
    series_uid,
)
from wsi_assets.slides.openslide_file import OpenSlideFile, openslide_vendor
from wsi_assets.slides.photos import PatchFolder, Photographs
from wsi_assets.slides.scenes import SubImage, checked, open_scenes
from wsi_assets.slides.slide import Slide, parsing
from wsi_assets.slides.tiffs import is_ome, open_ome_tiff, open_pages

_EPIFLUORESCENCE = "111743"


def open_dicom(files: Sequence[Path], *, colour_profile: bool) -> Slide:
    """Open all the series among `files` as one bag."""
    groups = by_series(files)
    if not (scans := [series for series in groups if has_levels(series)]):
        if not all(map(series_uid, files)):
            raise UnusableSlideError(Status.UNREADABLE, "Its DICOM header is damaged, or it is not DICOM.")
        reason = (
            "It is DICOM, but holds no level of a whole-slide image. Copy the whole series, or export it as a TIFF."
        )
        raise UnusableSlideError(Status.UNSUPPORTED, reason)
    if len({(header_of(series[0]) or DicomHeader()).patient_id for series in scans} - {""}) > 1:
        reason = (
            f"The folder holds {len(scans)} DICOM series of several patients. Give each series a folder of its own."
        )
        raise UnusableSlideError(Status.UNSUPPORTED, reason)
    images = [
        SubImage(
            f"the series of {series[0].name}", sum(file.stat().st_size for file in series), partial(_Series, series)
        )
        for series in scans
    ]
    slide = open_scenes(images, colour_profile=colour_profile)
    unread = [file for series in groups if series not in scans for file in series]
    if others := [file.name for file in (*unread, *lost_beside(files))]:
        slide.doubts[Doubt.FILES_LEFT_OUT] = f"These DICOM files are damaged or belong to no scan: {some_of(others)}."
    return slide


class _Series(OpenSlideFile):
    states_each_spacing = True

    def __init__(self, files: Sequence[Path]) -> None:
        self._files = [file for file in files if has_levels([file])]
        if _glows(self._files[0]):
            raise not_brightfield()
        super().__init__(self._files[0])

    def stated_downsamples(self) -> dict[int, float]:
        spacings = self._spacings
        finest = spacings.get(self.level_sizes[0])
        sizes = enumerate(self.level_sizes)
        return {level: round(spacings[size] / finest, 6) for level, size in sizes if finest and size in spacings}

    @cached_property
    def _spacings(self) -> dict[tuple[int, int], float]:
        """By the size of the level. OpenSlide tells only that of level 0."""
        from pydicom import dcmread

        spacings = {}
        for file in self._files:
            with _if_sound():
                tags = dcmread(file, stop_before_pixels=True)
                spacing = tags.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].PixelSpacing[1]
                spacings[tags.TotalPixelMatrixColumns, tags.TotalPixelMatrixRows] = float(spacing)
        return spacings


def _glows(file: Path) -> bool:
    from pydicom import dcmread

    with _if_sound():
        paths = dcmread(file, stop_before_pixels=True, specific_tags=["OpticalPathSequence"]).OpticalPathSequence
        return any(
            code.get("CodeValue") == _EPIFLUORESCENCE
            or re.search("fluoresc|dark ?field", str(code.get("CodeMeaning")).lower())
            for path in paths
            for code in path.get("IlluminationTypeCodeSequence") or ()
        )
    return False


@contextmanager
def _if_sound() -> Iterator[None]:
    """Pass over optional tags that are absent or damaged."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:  # Damage surfaces from pydicom as nearly any error.
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise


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
