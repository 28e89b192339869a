"""The resolution that a TIFF's page states in its tags or its description."""

import math
from contextlib import suppress
from pathlib import Path

import tifffile

from wsi_assets.errors import UnusableSlideError
from wsi_assets.slides.damage import MALFORMED, decoding
from wsi_assets.slides.descriptions import described_scale
from wsi_assets.slides.resolution import believable_mpp, positive, two_resolutions
from wsi_assets.slides.slide import Scale

_MICRONS: dict[int, int] = {tifffile.RESUNIT.INCH: 25_400, tifffile.RESUNIT.CENTIMETER: 10_000}
_MAX_FLATBED_DPI = 9600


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
