"""Find the tissue that a threshold on colour loses: a faint counterstain, small pieces, and grey stains."""

import cv2
import numpy as np

from wsi_assets.slides.appearance import MOST_INK_GRAIN, SMUDGE_UM, Colour, colour_bins, morph, pieces_with, resized
from wsi_assets.slides.slide import Image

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
_CELL_PX = 3
"""Grey's grain is judged in cells of this many pixels a side, which is cheap."""
_LIGHTEST = 240
_LEAST_GREY_GRAIN = 2
_SOME_GRAIN, _FAIR_GRAIN, _SURE_GRAIN = 0.25, 0.35, 0.6
"""Shares of the pixels. Dry ink and the dirt beside a coverslip reach about a half, but are not broad."""
_BROAD_UM = 1000
_SMALLEST_GREY_MM2 = 0.2
_AROUND = np.ones((3, 3), np.uint8)


def find_faint(pixels: Image, mpp: float, *, least_depth: float, stained: Image, marks: Image) -> Image:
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

    dark = (~glass).view(np.uint8) & ~morph(resized(marks, size), cv2.MORPH_DILATE, 2 * SMUDGE_UM, mpp)
    # What is well stained must not vouch for the smear beside it.
    rest = morph(dark & ~resized(stained, size), cv2.MORPH_OPEN, 3 * _GRAIN_UM, mpp)
    found = pieces_with(rest, rough.view(np.uint8), share=_ROUGH_SHARE)
    found = pieces_with(found, cast.view(np.uint8), share=0.5)
    found &= pieces_with(dark, morph(dark, cv2.MORPH_OPEN, _SOLID_UM, mpp), share=0.4)
    return resized(morph(found, cv2.MORPH_DILATE, 3 * _GRAIN_UM, mpp) & dark, stained.shape[::-1])


def find_fragments(pixels: Image, mpp: float, *, pieces: Image, pen_used: bool) -> Image:
    """Return those of the small pieces that have a stain's colour, as dust and flecks of ink do not."""
    labels = np.asarray(cv2.connectedComponents(pieces)[1], np.int32)
    count = labels.max() + 1
    piece, bins = labels[pieces > 0], colour_bins(pixels[pieces > 0])
    areas = np.bincount(piece, minlength=count).clip(1)
    ink = Colour.BLACK | Colour.GREY | (Colour.SCARLET | Colour.GREENISH_OR_BLUISH if pen_used else Colour.RED)
    stain, stain_or_dab = Colour.STAIN & ~ink, (Colour.BROWN | Colour.STAIN) & ~(ink | Colour.FAINT)
    is_real = np.zeros(count, bool)
    for colour, least_mm2 in ((stain, _SMALLEST_MM2), (stain_or_dab, _SMALLEST_BROWN_MM2)):
        is_real |= (np.bincount(piece, colour[bins], count) / areas > 0.4) & (areas * (mpp / 1000) ** 2 > least_mm2)
    return np.asarray(pieces & is_real[labels], np.uint8)


def find_grey(pixels: Image, mpp: float, *, tissue: Image, stained: Image, marks: Image) -> tuple[Image, Image]:
    """Find tissue that has no colour, such as a silver stain. It is darker than glass, and has grain as no shadow does.

    Return what is surely tissue, with a margin that holds its rim, and all that may be.
    Look outside `tissue`. The glass must be white. What is `stained` is too small to keep, and counted as that.
    """
    step = max(1, round(_GRAIN_UM / mpp))
    side = step * _CELL_PX
    if min(tissue.shape) < len(_AROUND) * side:
        return np.zeros_like(tissue), np.zeros_like(tissue)
    grey = _means(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), step)
    least = np.maximum(_LEAST_GREY_GRAIN, (255 - np.arange(256)) * MOST_INK_GRAIN).astype(np.uint8)
    rough = cv2.compare(cv2.absdiff(grey, cv2.medianBlur(grey, 3)), cv2.LUT(grey, least), cv2.CMP_GT)
    grain = cv2.blur(_means(rough, _CELL_PX), _AROUND.shape)
    rows, columns = grain.shape

    def cells(mask: Image) -> Image:
        return np.ascontiguousarray(mask[side // 2 :: side, side // 2 :: side][:rows, :columns])

    def spread(mask: Image) -> Image:
        spare = [(0, length % side) for length in tissue.shape]
        return np.pad(mask.repeat(side, axis=1).repeat(side, axis=0), spare, mode="edge")

    dark = ((_means(grey, _CELL_PX) < _LIGHTEST) & (grain > 255 * _SOME_GRAIN)).view(np.uint8) & ~cells(tissue)
    grainy, marked = (grain > 255 * _SURE_GRAIN).view(np.uint8), cells(marks)
    free = pieces_with(_wide(dark & ~marked), 1 - cells(stained), share=0.5)
    # Dark grey can be wiped as black pen, and a thin grey core as a coverslip's edge.
    wiped = pieces_with(_wide(dark & marked), grainy, share=0.7)
    broad = morph(free, cv2.MORPH_OPEN, _BROAD_UM, side * mpp)
    textured = pieces_with(free, grainy | broad & (grain > 255 * _FAIR_GRAIN), share=0.5)
    sure = _clear_of_artefacts(textured, broad, marked, side * mpp)
    return spread(cv2.dilate(sure, _AROUND, iterations=2)), spread(free | wiped)


def _clear_of_artefacts(mask: Image, broad: Image, marks: Image, mpp: float) -> Image:
    """Drop specks, lines, smudges along a mark, and what lines the scan's border, as a frosted end does."""
    mask = pieces_with(mask, cv2.erode(mask, _AROUND, iterations=2), share=0.1)
    mask &= ~pieces_with(mask, cv2.dilate(marks, _AROUND, iterations=3), share=0.5)
    _, labels, stats, _ = cv2.connectedComponentsWithStats(mask)
    pieces = np.asarray(labels, np.int32)
    areas = stats[:, cv2.CC_STAT_AREA]
    on_border = np.bincount(np.concatenate([*pieces[[0, -1]], *pieces.T[[0, -1]]]), minlength=len(areas))
    broad_areas = np.bincount(pieces[broad > 0], minlength=len(areas))
    chosen = (areas * (mpp / 1000) ** 2 > _SMALLEST_GREY_MM2) & (on_border**2 <= broad_areas / 2)
    return mask & chosen.take(pieces).view(np.uint8)


def _wide(mask: Image) -> Image:
    return cv2.morphologyEx(mask, cv2.MORPH_OPEN, _AROUND, borderValue=0)


def _means(picture: Image, side: int) -> Image:
    """Return the mean of each whole square. A box filter is faster at this than a resize."""
    rows, columns = (length - length % side for length in picture.shape)
    means = cv2.blur(picture, (side, side))[side // 2 : rows : side, side // 2 : columns : side]
    return np.ascontiguousarray(means, np.uint8)
