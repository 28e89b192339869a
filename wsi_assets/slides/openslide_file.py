"""Scanner formats, read through OpenSlide, and the resolution that a TIFF states in its tags or its text."""

import math
import re
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import cv2
import numpy as np
import openslide
import tifffile
from PIL import Image

from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.slides.formats import BY_BIO_FORMATS
from wsi_assets.slides.resolution import believable_mpp, described_scale, positive, square_mpp, two_resolutions
from wsi_assets.slides.slide import MALFORMED, Box, Pixels, Scale, StoredPyramid, decoding
from wsi_assets.slides.stored_tiles import StoredTiles

_MICRONS: dict[int, int] = {tifffile.RESUNIT.INCH: 25_400, tifffile.RESUNIT.CENTIMETER: 10_000}
_MAX_FLATBED_DPI = 9600
_NO_DECODER = re.compile(
    r"JPEG ?XR|(compression|pixel type|main images).* not supported|Unrecognized subblock dimension"
    r"|Unsupported (TIFF compression|compression|transfer syntax|photometric)",
    re.IGNORECASE,
)
_NOMINAL_POWERS = {"aperio", "hamamatsu"}
_PLAINLY_TILED = {"aperio", "generic-tiff"}
_COMPARED_PX = 64


def page_scale(page: tifffile.TiffPage) -> Scale:
    """Take the tags, or else the description. What an untiled page says counts only if a microscope could give it."""
    tagged, described = _tagged(page), _described(page)
    if described.x_mpp and not believable_mpp(tagged):
        scale = described
    else:
        scale = described._replace(x_mpp=tagged.x_mpp, y_mpp=tagged.y_mpp)
    is_believable = all(believable_mpp(Scale(side)) for side in scale[:2])
    return scale if page.is_tiled or is_believable else Scale()


def page_doubts(page: tifffile.TiffPage) -> dict[str, str]:
    return two_resolutions(("tags", _tagged(page).x_mpp), ("description", _described(page).x_mpp))


def file_scale(path: Path) -> tuple[Scale, dict[str, str]]:
    """Return that of the first page, and none for a file that is no sound TIFF."""
    with suppress(UnusableSlideError), decoding(), tifffile.TiffFile(path) as tiff:
        return page_scale(tiff.pages.first), page_doubts(tiff.pages.first)
    return Scale(), {}


def _described(page: tifffile.TiffPage) -> Scale:
    return described_scale("" if page.is_ome else page.description, pixels_per_unit=_pixels_per_unit(page)[0])


def _tagged(page: tifffile.TiffPage) -> Scale:
    if not (microns := _MICRONS.get(page.resolutionunit)):
        return Scale()
    x_mpp, y_mpp = (microns / count if count else None for count in _pixels_per_unit(page))
    return Scale() if x_mpp and not page.is_tiled and _is_round_dpi(x_mpp) else Scale(x_mpp, y_mpp)


def _pixels_per_unit(page: tifffile.TiffPage) -> list[float | None]:
    with suppress(*MALFORMED):
        if "XResolution" in page.tags:
            return [positive(count) for count in page.resolution]
    return [None, None]


def _is_round_dpi(mpp: float) -> bool:
    """Cameras and editors write whatever dpi was set for a print, such as 1000."""
    dpi = _MICRONS[tifffile.RESUNIT.INCH] / mpp
    return round(dpi) <= _MAX_FLATBED_DPI and math.isclose(dpi, round(dpi, -2), abs_tol=1)


def openslide_vendor(path: Path) -> str | None:
    return openslide.OpenSlide.detect_format(path)


class OpenSlideFile(StoredPyramid):
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._slide = openslide.OpenSlide(path)
        except openslide.OpenSlideError as error:
            raise _refusal(error, "OpenSlide cannot open it") from error
        stated = self._slide.properties
        width, height = self._slide.dimensions
        self.bounds = Box(
            int(stated.get("openslide.bounds-x", 0)),
            int(stated.get("openslide.bounds-y", 0)),
            int(stated.get("openslide.bounds-width", width)),
            int(stated.get("openslide.bounds-height", height)),
        )
        self.fields = (self.bounds,)
        self.downsamples, self.level_sizes = self._slide.level_downsamples, self._slide.level_dimensions
        self.scale = _scale(stated)
        self.stated_mpp = square_mpp(self.scale)
        described_mpp = described_scale(stated.get("tiff.ImageDescription", "")).x_mpp
        if stated["openslide.vendor"] == "generic-tiff":
            self.doubts.update(two_resolutions(("tags", self.stated_mpp), ("description", described_mpp)))
        elif stated["openslide.vendor"] == "aperio":
            self.doubts.update(two_resolutions(("description", self.stated_mpp), ("tags", file_scale(path)[0].x_mpp)))
        self._tiles = self._faithful_tiles(path) if stated["openslide.vendor"] in _PLAINLY_TILED else None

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
        if self._tiles:
            self._tiles.close()

    def _faithful_tiles(self, path: Path) -> StoredTiles | None:
        """Take the quicker reader only where it is seen to give OpenSlide's pixels."""
        with suppress(*MALFORMED), ExitStack() as unless_faithful:
            tiles = unless_faithful.enter_context(closing(StoredTiles(path)))
            corner, size = tiles.busiest_corner, (_COMPARED_PX, _COMPARED_PX)
            if np.array_equal(tiles.read(*corner, *size), self._painted(*corner, 0, *size)):
                unless_faithful.pop_all()
                return tiles
        return None

    def _painted(self, x: int, y: int, level: int, width_px: int, height_px: int) -> Pixels:
        try:
            region = self._slide.read_region((x, y), level, (width_px, height_px))
        except openslide.OpenSlideError as error:
            with suppress(openslide.OpenSlideError):  # A handle that has failed once fails for every other tile too.
                self._slide = openslide.OpenSlide(self._path)
            raise _refusal(error, f"It is damaged near ({x}, {y})") from error
        rgba = np.asarray(region)
        if rgba[..., 3].min() < 255:  # Dropping alpha would turn unscanned glass black.
            rgba = np.asarray(Image.alpha_composite(Image.new("RGBA", region.size, "white"), region))
        return np.asarray(cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB), np.uint8)


def _scale(stated: Mapping[str, str]) -> Scale:
    """Take OpenSlide's resolution, or else the one in the description of a TIFF whose maker it does not know."""
    x_mpp, y_mpp, power = (positive(stated.get(f"openslide.{key}")) for key in ("mpp-x", "mpp-y", "objective-power"))
    tagged = Scale(x_mpp, y_mpp, power, is_nominal=stated["openslide.vendor"] in _NOMINAL_POWERS)
    if stated["openslide.vendor"] not in _PLAINLY_TILED:
        return tagged
    described = described_scale(
        stated.get("tiff.ImageDescription", ""), pixels_per_unit=positive(stated.get("tiff.XResolution"))
    )
    if described.x_mpp and not believable_mpp(tagged):
        return described
    return tagged if power else described._replace(x_mpp=x_mpp, y_mpp=y_mpp)


def _refusal(error: openslide.OpenSlideError, fault: str) -> UnusableSlideError:
    if _NO_DECODER.search(str(error)):
        reason = f"OpenSlide cannot decode it: {error}. {BY_BIO_FORMATS}, and move the original out of the folder."
        return UnusableSlideError(Status.UNSUPPORTED, reason)
    return UnusableSlideError(Status.UNREADABLE, f"{fault}: {error}")
