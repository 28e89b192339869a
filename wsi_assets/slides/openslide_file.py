"""Scanner formats and DICOM series, read through OpenSlide."""

import re
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import cv2
import numpy as np
import openslide
from PIL import Image

from wsi_assets.doubts import Doubt
from wsi_assets.errors import Status, UnusableSlideError, some_of
from wsi_assets.slides import dicom
from wsi_assets.slides.arrays import DYES, not_brightfield
from wsi_assets.slides.resolution import described_scale, positive, tagged_or_described, two_resolutions
from wsi_assets.slides.scenes import SubImage, choose_scenes
from wsi_assets.slides.slide import MALFORMED, Box, Pixels, Scale, StoredPyramid, unsupported
from wsi_assets.slides.stored_tiles import StoredTiles
from wsi_assets.slides.tiffs import file_scale, has_empty_tiles, is_whole_tiff, ndpi_filter

_NOT_DAMAGE = re.compile(
    r"JPEG ?XR|not supported|Unsupported (?!or missing)|Unrecognized (subblock dimension|image format)"
    r"|Bad direction attribute|Unexpected tile join|(Can't|Couldn't) find main image|Cannot handle ImageDepth"
    r"|Slide contains unexpected image|Attribute \w+ value|Expected one WSI image|Expected 3 image components"
    r"|Tile size mismatch|origin not divisible|must be (36|RGB)",
    re.IGNORECASE,
)
"""What OpenSlide says of a sound file that it has no code for."""
_SCALE_PROPERTIES = ("mpp-x", "mpp-y", "objective-power")
_NOMINAL_POWERS = {"aperio", "hamamatsu"}
_PLAINLY_TILED = {"aperio", "generic-tiff"}
_COMPARED_PX = 64


class OpenSlideFile(StoredPyramid):
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._slide = openslide.OpenSlide(path)
        except openslide.OpenSlideError as error:
            if isinstance(error, openslide.OpenSlideUnsupportedFormatError) and is_whole_tiff(path):
                raise unsupported("It is a TIFF of a layout that OpenSlide does not know") from error
            raise _refusal(error, "OpenSlide cannot open it") from error
        stated = self._slide.properties
        self._vendor = vendor = stated["openslide.vendor"]
        dye = ndpi_filter(path) if vendor == "hamamatsu" else stated.get("aperio.Dye", "")
        if DYES.search(dye) or "FLUORESCENCE" in stated.get("mirax.GENERAL.SLIDE_TYPE", ""):
            raise not_brightfield()
        canvas = Box(0, 0, *self._slide.dimensions)
        bounds = Box(*(int(stated.get(f"openslide.bounds-{name}", whole)) for name, whole in canvas._asdict().items()))
        x_mpp, y_mpp, power = (positive(stated.get(f"openslide.{key}")) for key in _SCALE_PROPERTIES)
        scale = Scale(x_mpp, y_mpp, power, is_nominal=vendor in _NOMINAL_POWERS)
        described = described_scale(stated.get("tiff.ImageDescription", ""), positive(stated.get("tiff.XResolution")))
        if vendor in _PLAINLY_TILED:
            scale = tagged_or_described(scale, described)
        super().__init__(bounds, self._slide.level_downsamples, scale)
        self.level_sizes = self._slide.level_dimensions
        if vendor == "generic-tiff":
            self.doubts |= two_resolutions(("tags", scale.mpp), ("description", described.x_mpp))
        elif vendor == "aperio":
            self.doubts |= two_resolutions(("description", scale.mpp), ("tags", file_scale(path)[0].x_mpp))
        self._tiles = self._faithful_tiles() if vendor in _PLAINLY_TILED else None

    def read(self, x: int, y: int, *, level: int, width_px: int, height_px: int) -> Pixels:
        if self._tiles and level == 0:
            with suppress(ValueError):
                return self._tiles.read(x, y, width_px, height_px)
        return self._painted(x, y, level, width_px, height_px)

    def icc_profile(self) -> bytes | None:
        # `color_profile` would raise for a damaged one, which is only a doubt.
        return self._slide.read_region((0, 0), 0, (0, 0)).info.get("icc_profile")

    def close(self) -> None:
        self._slide.close()
        super().close()

    def _faithful_tiles(self) -> StoredTiles | None:
        """Take the quicker reader only where it is seen to give OpenSlide's pixels."""
        with suppress(*MALFORMED):
            tiles = self.open_files.enter_context(closing(StoredTiles(self._path)))
            corner, size = tiles.busiest_corner, (_COMPARED_PX, _COMPARED_PX)
            if np.array_equal(tiles.read(*corner, *size), self._painted(*corner, 0, *size)):
                return tiles
        return None

    def _painted(self, x: int, y: int, level: int, width_px: int, height_px: int) -> Pixels:
        try:
            region = self._slide.read_region((x, y), level, (width_px, height_px))
        except openslide.OpenSlideError as error:
            with suppress(openslide.OpenSlideError):  # A handle that has failed once fails for every other tile too.
                self._slide = openslide.OpenSlide(self._path)
            if self._vendor == "ventana" and has_empty_tiles(self._path):  # As a DP 200 writes them.
                raise unsupported("It is a Ventana scan with empty tiles") from error
            raise _refusal(error, f"It is damaged near ({x}, {y})") from error
        rgba = np.asarray(region)
        if rgba[..., 3].min() < 255:  # Dropping alpha would turn unscanned glass black.
            rgba = np.asarray(Image.alpha_composite(Image.new("RGBA", region.size, "white"), region))
        return np.asarray(cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB), np.uint8)


def _refusal(error: openslide.OpenSlideError, fault: str) -> UnusableSlideError:
    if _NOT_DAMAGE.search(str(error)):
        return unsupported(f"It is of a kind that OpenSlide does not know ({error})")
    return UnusableSlideError(Status.UNREADABLE, f"{fault}: {error}")


def if_supported(path: Path, open_files: ExitStack) -> StoredPyramid | None:
    """Return None for a sound file that another reader may know."""
    try:
        return open_files.enter_context(OpenSlideFile(path))
    except UnusableSlideError as error:
        if error.status != Status.UNSUPPORTED:
            raise
        return None


def dicom_scenes(files: Sequence[Path], open_files: ExitStack) -> list[StoredPyramid]:
    """All the series among `files` make one bag."""
    groups = dicom.by_series(files)
    scans = list(filter(dicom.has_levels, groups))
    if not scans and not all(map(dicom.series_uid, files)):
        raise UnusableSlideError(Status.UNREADABLE, "Its DICOM header is damaged, or it is not DICOM.")
    if not scans:
        fault = "It is DICOM, but holds no level of a whole-slide image."
        raise UnusableSlideError(Status.UNSUPPORTED, f"{fault} Copy the whole series, or export it as a TIFF.")
    if len({dicom.header_of(series[0]).patient_id for series in scans} - {""}) > 1:
        fault = f"The folder holds {len(scans)} DICOM series of several patients."
        raise UnusableSlideError(Status.UNSUPPORTED, f"{fault} Give each series a folder of its own.")

    def image_of(series: list[Path]) -> SubImage:
        size = sum(file.stat().st_size for file in series)
        return SubImage(f"the series of {series[0].name}", size, lambda: _dicom_series(series, open_files))

    scenes = choose_scenes(list(map(image_of, scans)))
    unread = [file for series in groups if series not in scans for file in series]
    if others := some_of(file.name for file in (*unread, *dicom.lost_beside(files))):
        scenes[0].doubts[Doubt.FILES_LEFT_OUT] = f"These DICOM files are damaged or belong to no scan: {others}."
    return scenes


def _dicom_series(files: Sequence[Path], open_files: ExitStack) -> StoredPyramid:
    from wsi_assets.slides.dicom_frames import DicomFrames  # pydicom is slow to import.

    levels = [file for file in files if dicom.header_of(file).is_level]
    stated = list(dicom.read_tags(levels))
    if any(map(dicom.is_fluorescence, stated)):
        raise not_brightfield()
    series = None if any(map(dicom.is_stack, stated)) else if_supported(levels[0], open_files)
    series = series or DicomFrames(levels, open_files)
    spacings, series.states_each_spacing = dicom.pixel_spacings(stated), True
    if finest := spacings.get(series.level_sizes[0]):
        sizes = enumerate(series.level_sizes)
        series.stated_downsamples = {at: round(spacings[size] / finest, 6) for at, size in sizes if size in spacings}
    return series
