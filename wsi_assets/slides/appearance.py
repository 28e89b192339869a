"""How each pixel of an overview looks: its colour, its grain and its distance from bare glass."""

from functools import cached_property

import cv2
import numpy as np

from wsi_assets.slides.colours import Colour, classify
from wsi_assets.slides.morphology import morph
from wsi_assets.slides.slide import Pixels

FRINGE_UM, SMUDGE_UM = 50, 300

_BARE = 243
_MOST_INK_GRAIN = 1 / 50
"""Of its darkness."""
_MOST_HAZE_GRAIN = 1.2
_COARSE_MPP = 24
"""Tissue has grain at this scale even in a scan that is soft or enlarged."""


class Appearance:
    """Every picture is a mask of 0 and 1. The glass must be white."""

    def __init__(self, pixels: Pixels, mpp: float) -> None:
        self.pixels, self.mpp = pixels, mpp
        self._colours = classify(pixels)
        self.glass = (cv2.inRange(pixels, np.full(3, _BARE), np.full(3, 255)) > 0).view(np.uint8)
        grey = np.asarray(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), np.uint8)
        # A pen writes on the coverslip, out of focus. That tells its ink from a blue or red stain, which has grain.
        self.smooth, self.even = _without_grain(grey)

    def from_afar(self) -> "Appearance":
        """Return the same at a coarser scale, where smooth and even mean so at both scales."""
        if self.mpp >= 0.75 * _COARSE_MPP:
            return self
        size = [max(1, round(side * self.mpp / _COARSE_MPP)) for side in self.glass.shape[::-1]]
        far = Appearance(np.asarray(cv2.resize(self.pixels, size, interpolation=cv2.INTER_AREA), np.uint8), _COARSE_MPP)
        far.smooth &= far.fitted(self.smooth)
        far.even &= far.fitted(self.even)
        return far

    @cached_property
    def beside_glass(self) -> Pixels:
        return self.near(self.opened(self.glass, 3 * FRINGE_UM), SMUDGE_UM)

    def of(self, colour: Colour) -> Pixels:
        return (self._colours & int(colour) > 0).view(np.uint8)

    def fitted(self, mask: Pixels) -> Pixels:
        """Bring a mask from another scale to this one."""
        return np.asarray(cv2.resize(mask, self.glass.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT), np.uint8)

    def near(self, mask: Pixels, reach_um: float) -> Pixels:
        return morph(mask, cv2.MORPH_DILATE, 2 * reach_um, self.mpp)

    def opened(self, mask: Pixels, width_um: float) -> Pixels:
        """Return the parts that are at least this wide."""
        return morph(mask, cv2.MORPH_OPEN, width_um, self.mpp)

    def closed(self, mask: Pixels, gap_um: float) -> Pixels:
        return morph(mask, cv2.MORPH_CLOSE, gap_um, self.mpp)


def _without_grain(grey: Pixels) -> tuple[Pixels, Pixels]:
    """Return where the finest detail is weak for the darkness, and where it is weak outright. A clean edge has none."""
    grain = np.asarray(cv2.boxFilter(cv2.absdiff(grey, cv2.medianBlur(grey, 3)), cv2.CV_32F, (5, 5)), np.float32)
    even = (grain <= _MOST_HAZE_GRAIN).view(np.uint8)
    grain /= _MOST_INK_GRAIN
    return (grain <= 255 - grey).view(np.uint8), even
