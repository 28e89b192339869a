"""Find the tissue on an overview, by CLAM's method in physical units, with marks left out and fat kept."""

from collections.abc import Mapping
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from wsi_assets.doubts import Doubt
from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.slides.appearance import BLACK, area_mm2, morph, odd_px, pieces_with, tinted, whitened, within
from wsi_assets.slides.faint_tissue import find_faint, find_fragments, find_grey
from wsi_assets.slides.glass import on_white_glass
from wsi_assets.slides.marks import find_fill, find_marks, is_lit_amid_fill
from wsi_assets.slides.mask import GLASS, HOLE, TISSUE, Overview, TissueMask
from wsi_assets.slides.presets import CLAM_TISSUE_MM2, Segmentation
from wsi_assets.slides.slide import Image, unsupported

_MUCH_LOST = 0.1
"""Of the stained area."""
_MUCH_KEPT = 0.01
"""Of the tissue."""
_LEAST_KEPT_MM2, _ALWAYS_MUCH_MM2 = 0.1, 1.0
_LEAST_GREY_MM2, _ALWAYS_MUCH_GREY_MM2 = 0.25, 3.0
_LARGEST_PHOTO_MM2 = 20
"""A 4x objective shows about so much."""
_DARKEST_GLASS = 215
_KEPT = {
    Doubt.POSSIBLE_INK_KEPT: "looks like ink, as blood and some stains do. If it is pen",
    Doubt.POSSIBLE_EDGE_KEPT: "lies in a long, thin line, as a needle core does. If it is a coverslip's edge",
    Doubt.POSSIBLE_HAZE_KEPT: "is pale and even, as mucin and counterstain are. If it is a smear of mountant",
}
_BRIGHT, _UNLIT = 140, 20
_MIN_BRIGHT_SHARE = 0.05
_BLANK_CONTRAST = 3.0
_LEAST_STAINED_IN_OUTLINE = 0.05
_WELL_STAINED = 25
_LARGEST_SPECK_MM2 = 0.5
_EYEPIECE_MARGIN_UM = 48
_WALL_UM, _FAT_CELL_UM = 24, 200
_BLEED_UM, _RIM_UM = 40, 100
_PALE_SHARE = 0.4
"""Of the preset's least saturation."""
_LARGE_SPECIMEN_MM2, _MOST_DEBRIS = 50, 0.01
"""Small pieces are left out only beside so much tissue, and only while together they are under this share of it."""


class Segmented(NamedTuple):
    """An area is None where its kind was not looked for."""

    mask: TissueMask
    discarded_mm2: float = 0.0
    """Stained pieces that were too small to keep."""
    pen_mm2: float | None = None
    """Ink with its fringe, on glass or on tissue."""
    edge_mm2: float | None = None
    """Coverslip edges with their fringe."""
    haze_mm2: float | None = None
    """Even tints that would have passed for stain, such as smears of mountant."""
    fill_mm2: float | None = None
    """Black fill and borders, or the dark ring of an eyepiece."""
    removed_mm2: float | None = None
    """The part of the pen, edges and haze that is coloured enough to be tissue."""
    doubts: Mapping[str, str] = {}
    """A message with its remedy for each kind of doubt."""


def segment(overview: Overview, settings: Segmentation) -> Segmented:
    _require_brightfield(overview)
    if not settings.whole_field:
        return _find_tissue(overview, settings)
    mask, fill_mm2 = overview.mask(np.zeros(overview.pixels.shape[:2], np.uint8)), 0.0
    on_white = on_white_glass(overview.pixels, overview.mpp)
    for window in map(mask.window, overview.fields):
        ring = _eyepiece_ring(overview.pixels[window], overview.mpp)
        is_blank = _is_blank(on_white[window], ring == 0, settings)
        mask.labels[window] = GLASS if is_blank else np.where(ring, GLASS, TISSUE)
        fill_mm2 += area_mm2(ring, overview.mpp)
    doubts: dict[str, str] = {}
    is_glass = on_white[mask.labels == TISSUE].min(axis=1) > _DARKEST_GLASS
    if mask.tissue_mm2 > _LARGEST_PHOTO_MM2 and is_glass.mean() >= 0.5:
        doubts[Doubt.GLASS_AS_TISSUE] = (
            f"All its {mask.tissue_mm2:.0f} mm² count as tissue, as a photograph's do, though {is_glass.mean():.0%} is "
            "glass. If it is a scanned slide, give it the preset auto."
        )
    return Segmented(mask, fill_mm2=fill_mm2, doubts=doubts)


def segment_by_outline(overview: Overview, inside: NDArray[np.bool_], settings: Segmentation) -> Segmented:
    """Take what was drawn for tissue, unless it is plainly of another slide."""
    _require_brightfield(overview)
    depths = 255 - on_white_glass(overview.pixels, overview.mpp)[inside].min(axis=1)
    if inside.any() and (depths >= settings.min_saturation).mean() < _LEAST_STAINED_IN_OUTLINE:
        reason = "Its outline holds almost only glass. If it was drawn on this slide, set mask.min_saturation to 0."
        raise UnusableSlideError(Status.NO_TISSUE, reason)
    return Segmented(overview.mask(np.where(inside, TISSUE, GLASS).astype(np.uint8)))


def _find_tissue(overview: Overview, settings: Segmentation) -> Segmented:
    mpp, nothing = overview.mpp, np.zeros(overview.pixels.shape[:2], np.uint8)
    fill = find_fill(overview.pixels) if settings.remove_marks else nothing
    pixels = on_white_glass(whitened(overview.pixels, fill), mpp)
    red, green, blue = np.moveaxis(pixels, -1, 0)
    if (red == green).all() and (green == blue).all():  # A grey scan has no saturation, so darkness stands for stain.
        pixels = tinted(green)
    pen, edges, haze, spared = find_marks(pixels, mpp) if settings.remove_marks else (nothing, nothing, nothing, {})
    wiped = whitened(pixels, pen | edges | haze)
    stained = _stained(wiped, settings, mpp)
    if settings.keep_pale:
        least_depth = settings.min_saturation * _PALE_SHARE
        stained |= find_faint(pixels, mpp, least_depth=least_depth, stained=stained, marks=pen | edges)
    labels = _large_pieces(stained, settings, mpp)
    grey, maybe_grey = find_grey(pixels, mpp, tissue=_tissue(labels), stained=stained, marks=pen | edges)
    if grey.any():
        x, y, width, height = cv2.boundingRect(grey)
        box = np.s_[y : y + height, x : x + width]
        shade = np.maximum(whitened(pixels, pen | edges)[box][..., 1], BLACK)  # Silver's black is stain too.
        stained[box] |= _stained(tinted(shade), settings, mpp) & grey[box]
        labels = _large_pieces(stained, settings, mpp)
    pen_mm2 = area_mm2(pen, mpp)
    pen_used = pen_mm2 > _LARGEST_SPECK_MM2
    if pen_used:
        _mend(labels, stained, pixels, settings, mpp)
    vivid = (_saturation(wiped) > _WELL_STAINED).view(np.uint8)
    if settings.min_tissue_mm2 is None:
        _add_fragments(labels, stained, vivid, pixels, settings.median_um, mpp, pen_used=pen_used)
    smoothed_away = vivid & ~morph(_tissue(labels), cv2.MORPH_DILATE, 2 * settings.median_um, mpp)
    discarded_mm2 = area_mm2(stained & (labels != TISSUE) | smoothed_away, mpp)
    labels[(labels == TISSUE) & (pen | edges | fill > 0)] = HOLE

    mask, tissue = overview.mask(labels), _tissue(labels)
    removed = _coloured(pixels, settings, mpp) & (pen | edges | haze) & ~tissue
    removed_mm2 = area_mm2(removed, mpp)
    kept_mm2 = {kind: area_mm2(area & tissue, mpp) for kind, area in spared.items()}
    grey_mm2 = area_mm2(maybe_grey & ~(tissue | stained | removed), mpp)
    doubts = _doubts(mask.tissue_mm2, discarded_mm2, removed_mm2, grey_mm2, kept_mm2)
    if not settings.remove_marks:
        return Segmented(mask, discarded_mm2, doubts=doubts)
    edge_mm2, haze_mm2, fill_mm2 = (area_mm2(own, mpp) for own in (edges & ~pen, removed & ~(pen | edges), fill))
    return Segmented(mask, discarded_mm2, pen_mm2, edge_mm2, haze_mm2, fill_mm2, removed_mm2, doubts)


def _tissue(labels: Image) -> Image:
    return np.asarray(labels == TISSUE, np.uint8)


def _add_fragments(
    labels: Image, stained: Image, vivid: Image, pixels: Image, median_um: float, mpp: float, *, pen_used: bool
) -> None:
    """Draw the small pieces that look like tissue, with the corners that smoothing took off them."""
    large = _tissue(labels)
    corners = morph(stained & ~large, cv2.MORPH_DILATE, median_um, mpp) & vivid
    fragments = find_fragments(pixels, mpp, pieces=(stained | corners) & ~large, pen_used=pen_used)
    large_mm2 = area_mm2(large, mpp)
    if large_mm2 < _LARGE_SPECIMEN_MM2 or area_mm2(fragments, mpp) > _MOST_DEBRIS * large_mm2:
        labels[fragments > 0] = TISSUE


def _mend(labels: Image, stained: Image, unwiped: Image, settings: Segmentation, mpp: float) -> None:
    """Give back what wiping a pen took besides ink: pale rims, pieces that it cut off, and holes that it opened."""
    unaided = _large_pieces(_stained(unwiped, settings, mpp), settings, mpp)
    drawn = (labels != GLASS).view(np.uint8)
    cut_off = stained & ~drawn
    solid = morph(cut_off & (_saturation(unwiped) > _WELL_STAINED), cv2.MORPH_OPEN, _RIM_UM / 2, mpp)
    reach = morph(drawn | pieces_with(cut_off, solid, share=0.2), cv2.MORPH_DILATE, 2 * _RIM_UM, mpp)
    labels[(reach > 0) & (unaided == TISSUE)] = TISSUE


def _require_brightfield(overview: Overview) -> None:
    window = overview.mask(overview.pixels[..., 0]).window
    fields = [overview.pixels[window(field)] for field in overview.fields]
    grey = np.concatenate([cv2.cvtColor(field, cv2.COLOR_RGB2GRAY).ravel() for field in fields])
    imaged = grey[grey < 255]  # Unscanned areas read as pure white.
    black, bright = np.count_nonzero(imaged < BLACK), np.count_nonzero(imaged > _BRIGHT)
    dark = black > len(grey) / 10 and black > len(imaged) / 2 and bright < len(imaged) * _MIN_BRIGHT_SHARE
    # Where dyes fill the scan there is no black, but a channel that none of them lights.
    lit = sum(np.count_nonzero(within(field, _UNLIT, 255)) for field in fields)
    dark |= lit - (len(grey) - len(imaged)) < len(imaged) * _MIN_BRIGHT_SHARE and len(imaged) > len(grey) / 2
    if dark and not any(map(is_lit_amid_fill, fields)):
        raise unsupported("Its background is black, as in fluorescence. Only brightfield slides are supported.")


def _coloured(pixels: Image, settings: Segmentation, mpp: float) -> Image:
    """Return what could pass for tissue, to count the part that marks took. Specks of noise are left out."""
    least = settings.min_saturation * (_PALE_SHARE if settings.keep_pale else 1)
    red, green, blue = cv2.split(pixels)
    coloured = (_saturation(pixels) > settings.min_saturation) | (cv2.subtract(blue, cv2.max(red, green)) > least)
    return morph(coloured.view(np.uint8), cv2.MORPH_OPEN, _BLEED_UM, mpp)


def _saturation(pixels: Image) -> Image:
    _, saturation, value = cv2.split(cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV))
    saturation[value < BLACK] = 0
    return saturation


def _stained(pixels: Image, settings: Segmentation, mpp: float) -> Image:
    unfiltered = _saturation(pixels)
    saturation = cv2.medianBlur(unfiltered, min(odd_px(settings.median_um, mpp), 255))
    mode = cv2.THRESH_BINARY | (cv2.THRESH_OTSU if settings.otsu else 0)
    threshold, stained = cv2.threshold(saturation, settings.min_saturation, 1, mode)
    if settings.keep_pale:
        stained = cv2.max(stained, _pale(pixels, threshold * _PALE_SHARE, mpp))
    side_px = odd_px(settings.closing_um, mpp)
    stained = cv2.morphologyEx(stained, cv2.MORPH_CLOSE, np.ones((side_px, side_px), np.uint8))
    # Compression bleeds colour onto the glass, by an amount that differs between scanners.
    bled = unfiltered < morph(saturation, cv2.MORPH_DILATE, 2 * _BLEED_UM, mpp) // 3
    core = morph(stained, cv2.MORPH_ERODE, 2 * _BLEED_UM, mpp)
    return cv2.medianBlur(np.where(bled, core, stained), odd_px(_BLEED_UM, mpp))


def _pale(pixels: Image, threshold: float, mpp: float) -> Image:
    """Return nets of faint pink or blue, such as the walls of fat cells, which the median filter wipes out."""
    red, green, blue = cv2.split(cv2.blur(pixels, (odd_px(_WALL_UM, mpp),) * 2))
    stain = cv2.max(cv2.subtract(cv2.min(red, blue), green), cv2.subtract(blue, cv2.max(red, green)))
    walls = (stain > threshold).view(np.uint8)
    return morph(morph(walls, cv2.MORPH_CLOSE, _FAT_CELL_UM, mpp), cv2.MORPH_OPEN, _FAT_CELL_UM, mpp)


def _large_pieces(stained: Image, settings: Segmentation, mpp: float) -> Image:
    """Return the labels of the pieces that are large enough, with their largest holes."""
    labels = np.full_like(stained, GLASS)
    contours, hierarchy = cv2.findContours(stained, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    if not contours:
        return labels
    parents = hierarchy[0, :, 3]
    # An outline runs through the centres of the stained pixels on its edge: half a pixel inside the piece.
    rims = np.array([cv2.arcLength(contour, closed=True) / 2 for contour in contours])
    areas = np.array([cv2.contourArea(contour) for contour in contours]) + np.where(parents < 0, rims, -rims)
    areas_mm2 = (areas + 1) * (mpp / 1000) ** 2
    least_mm2 = CLAM_TISSUE_MM2 if settings.min_tissue_mm2 is None else settings.min_tissue_mm2
    # Largest first, so that an island is drawn after the hole that it lies in.
    for piece in sorted(np.flatnonzero(parents < 0).tolist(), key=lambda index: -areas_mm2[index]):
        holes = sorted(np.flatnonzero(parents == piece).tolist(), key=lambda index: -areas_mm2[index])
        if areas_mm2[piece] - areas_mm2[holes].sum() <= least_mm2:
            continue
        cv2.drawContours(labels, [contours[piece]], 0, TISSUE, cv2.FILLED)
        kept = [contours[hole] for hole in holes[: settings.max_holes] if areas_mm2[hole] > settings.min_hole_mm2]
        cv2.drawContours(labels, kept, -1, HOLE, cv2.FILLED)
        cv2.drawContours(labels, kept, -1, TISSUE, thickness=1)
    return labels


def _eyepiece_ring(pixels: Image, mpp: float) -> Image:
    _, regions = cv2.connectedComponents(within(pixels, 0, BLACK - 1))
    corners = regions[[0, 0, -1, -1], [0, -1, 0, -1]]
    ring = np.isin(regions, corners[corners > 0]).astype(np.uint8)
    return morph(ring, cv2.MORPH_DILATE, 2 * _EYEPIECE_MARGIN_UM, mpp)  # The light fades towards the ring.


def _is_blank(pixels: Image, lit: NDArray[np.bool_], settings: Segmentation) -> bool:
    _, saturation, value = cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV)[lit].T
    return not lit.any() or bool(saturation.max() <= settings.min_saturation and value.std() < _BLANK_CONTRAST)


def _doubts(
    tissue_mm2: float, discarded_mm2: float, removed_mm2: float, grey_mm2: float, kept_mm2: Mapping[Doubt, float]
) -> dict[str, str]:
    stained_mm2 = tissue_mm2 + discarded_mm2 + removed_mm2
    doubts: dict[str, str] = {}
    if removed_mm2 > _MUCH_LOST * stained_mm2:
        doubts[Doubt.MUCH_REMOVED_AS_MARKS] = (
            f"{removed_mm2:.2f} of its {stained_mm2:.2f} mm² of stained area was left out as pen, coverslip edge or "
            "haze. If its preview shows that to be tissue, set mask.remove_marks to false for this slide."
        )
    if discarded_mm2 > _MUCH_LOST * stained_mm2:
        doubts[Doubt.MUCH_IN_SMALL_PIECES] = (
            f"{discarded_mm2:.2f} of its {stained_mm2:.2f} mm² of stained area was left out for being in small pieces. "
            "To keep them, set a lower mask.min_tissue_mm2."
        )
    if grey_mm2 > max(_LEAST_GREY_MM2, min(_MUCH_LOST * (tissue_mm2 + grey_mm2), _ALWAYS_MUCH_GREY_MM2)):
        doubts[Doubt.GREY_LEFT_OUT] = (
            f"{grey_mm2:.2f} mm² that has grain but no colour was left out, and {tissue_mm2:.2f} mm² of tissue kept. "
            "If its preview shows that to be tissue, such as a silver stain, give the slide an outline."
        )
    return doubts | {
        kind: f"{area:.2f} of its {tissue_mm2:.2f} mm² of tissue {_KEPT[kind]}, give the slide an outline without it."
        for kind, area in kept_mm2.items()
        if area > max(_LEAST_KEPT_MM2, min(_MUCH_KEPT * tissue_mm2, _ALWAYS_MUCH_MM2))
    }
