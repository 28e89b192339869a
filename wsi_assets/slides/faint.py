"""Find the tissue that a threshold and a least area lose: faint counterstain, and small pieces."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from wsi_assets.slides.appearance import SMUDGE_UM
from wsi_assets.slides.colours import Colour, classify
from wsi_assets.slides.morphology import morph, pieces_with
from wsi_assets.slides.slide import Pixels

_GRAIN_UM, _AROUND_PX = 24, 5
_LEAST_GRAIN, _GRAIN_OF_DEPTH, _GRAIN_OF_NOISE = 0.4, 0.04, 4
_MOST_NOISE = 2
"""Any more grain on the glass is dust."""
_ROUGH_SHARE = 0.4
_MOST_BLUE, _MOST_RED = 0.82, 1.6
"""How much of them a stain absorbs, beside green. A shadow absorbs all alike, and blue ink mostly red."""
_SOLID_UM = 300
_SMALLEST_MM2, _SMALLEST_BROWN_MM2 = 0.008, 0.05
"""The first is half a patch. Dust can be brown too, but is seldom as large as the second."""


def find_faint(pixels: Pixels, mpp: float, *, least_depth: float, stained: Pixels, marks: Pixels) -> Pixels:
    """Return what is barely darker than white glass, but has a stain's cast and grain, unlike smears and shadows."""
    step = max(1, round(_GRAIN_UM / mpp))
    size, mpp = [max(1, side // step) for side in stained.shape[::-1]], mpp * step
    # What each channel absorbs, in floats, since all of this lies within a few levels of white.
    red, green, blue = (
        255 - cv2.resize(channel.astype(np.float32), size, interpolation=cv2.INTER_AREA)
        for channel in cv2.split(pixels)
    )
    depth, grain = cv2.medianBlur(green, _AROUND_PX), np.abs(green - cv2.medianBlur(green, 3))
    glass = depth <= least_depth
    noise = float(np.minimum(grain[glass], _MOST_NOISE).mean()) if glass.any() else 0
    rough = grain > np.maximum(max(_LEAST_GRAIN, _GRAIN_OF_NOISE * noise), _GRAIN_OF_DEPTH * depth)
    cast = cv2.medianBlur(green - blue, _AROUND_PX) > (1 - _MOST_BLUE) * depth
    cast &= cv2.medianBlur(red, _AROUND_PX) < _MOST_RED * depth

    dark = (~glass).view(np.uint8) & ~morph(_resized(marks, size), cv2.MORPH_DILATE, 2 * SMUDGE_UM, mpp)
    # What is well stained must not vouch for the smear beside it.
    rest = morph(dark & ~_resized(stained, size), cv2.MORPH_OPEN, 3 * _GRAIN_UM, mpp)
    found = pieces_with(rest, rough.view(np.uint8), share=_ROUGH_SHARE)
    found = pieces_with(found, cast.view(np.uint8), share=0.5)
    found &= pieces_with(dark, morph(dark, cv2.MORPH_OPEN, _SOLID_UM, mpp), share=0.4)
    return _resized(morph(found, cv2.MORPH_DILATE, 3 * _GRAIN_UM, mpp) & dark, stained.shape[::-1])


def find_fragments(pixels: Pixels, mpp: float, *, pieces: Pixels, pen_used: bool) -> Pixels:
    """Return those of the small pieces that have a stain's colour, as dust and flecks of ink do not."""
    if not (inside := pieces > 0).any():
        return pieces
    colours = classify(pixels[inside][None])[0]
    labels = np.asarray(cv2.connectedComponents(pieces)[1], np.int32)
    piece = labels[inside]
    areas = np.bincount(piece).clip(1)

    def share(colour: Colour, but: Colour) -> NDArray[np.floating]:
        return np.asarray(np.bincount(piece, (colours & int(colour) > 0) & (colours & int(but) == 0)) / areas)

    ink = Colour.BLACK | Colour.GREY | (Colour.SCARLET | Colour.GREENISH_OR_BLUISH if pen_used else Colour.RED)
    areas_mm2 = areas * (mpp / 1000) ** 2
    real = (share(Colour.STAIN, ink) > 0.4) & (areas_mm2 > _SMALLEST_MM2)
    real |= (share(Colour.BROWN | Colour.STAIN, ink | Colour.FAINT) > 0.4) & (areas_mm2 > _SMALLEST_BROWN_MM2)
    return np.asarray(pieces & real.take(labels), np.uint8)


def _resized(mask: Pixels, size: Sequence[int]) -> Pixels:
    return np.asarray(cv2.resize(mask, size, interpolation=cv2.INTER_NEAREST_EXACT), np.uint8)
