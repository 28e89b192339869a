"""DICOM whole-slide series, read through OpenSlide, which finds the rest of a series from any one file."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path

from wsi_assets.doubts import Doubt
from wsi_assets.errors import Status, UnusableSlideError, some_of
from wsi_assets.slides.arrays import not_brightfield
from wsi_assets.slides.dicom_series import DicomHeader, by_series, has_levels, header_of, lost_beside, series_uid
from wsi_assets.slides.openslide_file import OpenSlideFile
from wsi_assets.slides.scenes import Image, open_scenes
from wsi_assets.slides.slide import Slide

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
        Image(f"the series of {series[0].name}", sum(file.stat().st_size for file in series), partial(_Series, series))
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
