"""Find what lies on a slide and is not tissue: pen, coverslip edges, black borders and smears of mountant."""

from typing import NamedTuple

import cv2
import numpy as np
from cv2.typing import MatLike

from wsi_assets.slides.colours import Colour, classify
from wsi_assets.slides.morphology import morph, pieces_shaped, pieces_with
from wsi_assets.slides.slide import Pixels

_BARE = 243
_MOST_INK_GRAIN = 1 / 50
"""Of its darkness."""
_MOST_HAZE_GRAIN = 1.2
_THINNEST_PEN_UM, _WIDEST_STREAK_UM = 60, 1000
_FRINGE_UM, _SMUDGE_UM = 50, 300
_SHORTEST_EDGE_UM = 2000
_EDGE_STRAIGHTNESS, _EDGE_THINNESS = 10, 50


class Marks(NamedTuple):
    """Masks of 0 and 1."""

    pen: Pixels
    edges: Pixels
    haze: Pixels


def find_marks(pixels: Pixels, mpp: float) -> Marks:
    """The glass must be white."""
    search = _Search(pixels, mpp)
    return Marks(search.pen(), search.edges(), search.haze())


class _Search:
    def __init__(self, pixels: Pixels, mpp: float) -> None:
        self._mpp = mpp
        self._colours = classify(pixels)
        self._glass = (cv2.inRange(pixels, np.full(3, _BARE), np.full(3, 255)) > 0).view(np.uint8)
        self._beside_glass = self._near(morph(self._glass, cv2.MORPH_OPEN, 3 * _FRINGE_UM, mpp), _SMUDGE_UM)
        # A pen writes on the coverslip, out of focus. That tells its ink from a blue or red stain, which has grain.
        self._smooth, self._even = _without_grain(pixels)

    def pen(self) -> Pixels:
        pen = self._red_pen() | self._strokes(self._of(Colour.GREEN_OR_BLUE), self._of(Colour.GREENISH_OR_BLUISH))
        pen |= self._strokes(self._of(Colour.BLACK), self._of(Colour.GREY) | self._of(Colour.DULL) & self._smooth)
        pen |= self._near(pen, _SMUDGE_UM) & (self._smooth | self._even) & ~self._of(Colour.PINK_OR_PURPLE)
        return self._near(pen & ~self._glass, _FRINGE_UM)

    def edges(self) -> Pixels:
        dirt = morph(self._of(Colour.BROWN | Colour.GREY) & ~self._glass, cv2.MORPH_CLOSE, 2 * _FRINGE_UM, self._mpp)
        return self._near(pieces_shaped(dirt, self._is_line), _FRINGE_UM)

    def haze(self) -> Pixels:
        unstained = self._of(Colour.FAINT) & ~self._of(Colour.PINK_OR_PURPLE)
        return unstained & morph(unstained & self._even, cv2.MORPH_CLOSE, 3 * _FRINGE_UM, self._mpp)

    def _red_pen(self) -> Pixels:
        """Blood is as red and smooth as ink, but lies within tissue. Once there is a red pen, less proof will do."""
        reddish = self._of(Colour.REDDISH)
        red = pieces_with(self._strokes(self._of(Colour.RED), reddish), self._beside_glass, share=0.05)
        if red.any():
            red |= pieces_with(1 - (self._glass | self._of(Colour.GREY)), reddish, share=0.7)
            red |= self._streaks(morph(reddish, cv2.MORPH_OPEN, _THINNEST_PEN_UM, self._mpp))
            red |= self._of(Colour.RED) & self._smooth
            red |= self._near(red, _SMUDGE_UM) & reddish
        return red

    def _strokes(self, ink: Pixels, thin_ink: Pixels) -> Pixels:
        """Follow each stroke from where its ink is unmistakable to where it runs thin."""
        sure = morph(ink, cv2.MORPH_OPEN, _THINNEST_PEN_UM, self._mpp) & self._smooth
        found = pieces_with(pieces_with(ink | thin_ink, sure, share=0.03), self._smooth, share=0.4)
        if found.any():  # The same pen, run dry, leaves streaks that are not smooth.
            found |= self._streaks(pieces_with(ink | thin_ink, ink, share=0.03))
        return found

    def _streaks(self, mask: Pixels) -> Pixels:
        narrow = 1 - morph(mask, cv2.MORPH_OPEN, _WIDEST_STREAK_UM, self._mpp)
        return pieces_with(mask, self._beside_glass & narrow, share=0.3)

    def _is_line(self, outline: MatLike) -> bool:
        width, length = sorted(cv2.minAreaRect(outline)[1])
        thin = length**2 > _EDGE_THINNESS * cv2.contourArea(outline)
        return length * self._mpp > _SHORTEST_EDGE_UM and length > _EDGE_STRAIGHTNESS * width and thin

    def _of(self, colour: Colour) -> Pixels:
        return (self._colours & int(colour) > 0).view(np.uint8)

    def _near(self, mask: Pixels, reach_um: float) -> Pixels:
        return morph(mask, cv2.MORPH_DILATE, 2 * reach_um, self._mpp)


def _without_grain(pixels: Pixels) -> tuple[Pixels, Pixels]:
    """Return where the finest detail is weak for the darkness, and where it is weak outright. A clean edge has none."""
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    grain = np.asarray(cv2.boxFilter(cv2.absdiff(grey, cv2.medianBlur(grey, 3)), cv2.CV_32F, (5, 5)), np.float32)
    even = (grain <= _MOST_HAZE_GRAIN).view(np.uint8)
    grain /= _MOST_INK_GRAIN
    return (grain <= 255 - grey).view(np.uint8), even
