"""The resolution that scanners write into a TIFF's free text, where OpenSlide does not look for it."""

import re

from wsi_assets.slides.resolution import positive
from wsi_assets.slides.slide import Scale

_NUMBER = r"""["']?\s*[=:>]\s*["']?(\d+(?:[.,]\d+)?(?:e-?\d+)?)"""
_MPP = re.compile(r"\b(?:MPP|MicronsPerPixel|PixelSizeMicrons)" + _NUMBER, re.IGNORECASE)
_POWER = re.compile(r"\b(AppMag|Magnification)" + _NUMBER, re.IGNORECASE)
_IMAGEJ_MICRONS = re.compile(r"^ImageJ=.*^unit=(?:microns?|um|µm|\\u00B5m)$", re.DOTALL | re.MULTILINE)


def described_scale(description: str, *, pixels_per_unit: float | None = None) -> Scale:
    """Read fields such as Aperio's `MPP = 0.5`, or ImageJ's unit for the TIFF's `pixels_per_unit`."""
    mpp = positive(found[1]) if (found := _MPP.search(description)) else None
    if not mpp and pixels_per_unit and _IMAGEJ_MICRONS.search(description):
        mpp = 1 / pixels_per_unit
    power = _POWER.search(description)
    return Scale(mpp, mpp, positive(power[2]) if power else None, bool(power and power[1].lower() == "appmag"))
