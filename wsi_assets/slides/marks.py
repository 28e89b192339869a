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
    colours = classify(pixels)
    glass = (cv2.inRange(pixels, np.full(3, _BARE), np.full(3, 255)) > 0).view(np.uint8)
    # A pen writes on the coverslip, out of focus. That tells its ink from a blue or red stain, which has grain.
    smooth, even = _without_grain(pixels)

    def of(colour: Colour) -> Pixels:
        return (colours & int(colour) > 0).view(np.uint8)

    def near(mask: Pixels, reach_um: float) -> Pixels:
        return morph(mask, cv2.MORPH_DILATE, 2 * reach_um, mpp)

    def streaks(mask: Pixels) -> Pixels:
        narrow = 1 - morph(mask, cv2.MORPH_OPEN, _WIDEST_STREAK_UM, mpp)
        return pieces_with(mask, beside_glass & narrow, share=0.3)

    def strokes(ink: Pixels, thin_ink: Pixels) -> Pixels:
        """Follow each stroke from where its ink is unmistakable to where it runs thin."""
        sure = morph(ink, cv2.MORPH_OPEN, _THINNEST_PEN_UM, mpp)
        found = pieces_with(pieces_with(ink | thin_ink, sure & smooth, share=0.03), smooth, share=0.4)
        if found.any():  # The same pen, run dry, leaves streaks that are not smooth.
            found |= streaks(pieces_with(ink | thin_ink, ink, share=0.03))
        return found

    def is_line(outline: MatLike) -> bool:
        width, length = sorted(cv2.minAreaRect(outline)[1])
        thin = length**2 > _EDGE_THINNESS * cv2.contourArea(outline)
        return length * mpp > _SHORTEST_EDGE_UM and length > _EDGE_STRAIGHTNESS * width and thin

    beside_glass = near(morph(glass, cv2.MORPH_OPEN, 3 * _FRINGE_UM, mpp), _SMUDGE_UM)
    # Blood is as red and smooth as ink, but lies within the tissue.
    red = pieces_with(strokes(of(Colour.RED), of(Colour.REDDISH)), beside_glass, share=0.05)
    if red.any():
        red |= pieces_with(1 - (glass | of(Colour.GREY)), of(Colour.REDDISH), share=0.7)
        red |= streaks(morph(of(Colour.REDDISH), cv2.MORPH_OPEN, _THINNEST_PEN_UM, mpp)) | of(Colour.RED) & smooth
        red |= near(red, _SMUDGE_UM) & of(Colour.REDDISH)
    pen = red | strokes(of(Colour.GREEN_OR_BLUE), of(Colour.GREENISH_OR_BLUISH))
    pen |= strokes(of(Colour.BLACK), of(Colour.GREY) | of(Colour.DULL) & smooth)
    pen |= near(pen, _SMUDGE_UM) & (smooth | even) & ~of(Colour.PINK_OR_PURPLE)

    colourless = morph(of(Colour.BROWN | Colour.GREY) & ~glass, cv2.MORPH_CLOSE, 2 * _FRINGE_UM, mpp)
    unstained = of(Colour.FAINT) & ~of(Colour.PINK_OR_PURPLE)
    haze = unstained & morph(unstained & even, cv2.MORPH_CLOSE, 3 * _FRINGE_UM, mpp)
    return Marks(near(pen & ~glass, _FRINGE_UM), near(pieces_shaped(colourless, is_line), _FRINGE_UM), haze)


def _without_grain(pixels: Pixels) -> tuple[Pixels, Pixels]:
    """Return where the finest detail is weak for the darkness, and where it is weak outright. A clean edge has none."""
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    grain = np.asarray(cv2.boxFilter(cv2.absdiff(grey, cv2.medianBlur(grey, 3)), cv2.CV_32F, (5, 5)), np.float32)
    even = (grain <= _MOST_HAZE_GRAIN).view(np.uint8)
    grain /= _MOST_INK_GRAIN
    return (grain <= 255 - grey).view(np.uint8), even
