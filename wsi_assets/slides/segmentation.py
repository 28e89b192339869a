"""Find the tissue on an overview, as CLAM does, with every size in physical units."""

from typing import NamedTuple

import cv2
import numpy as np
from cv2.typing import MatLike

from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.slides.mask import HOLE, TISSUE, TissueMask
from wsi_assets.slides.overview import Overview
from wsi_assets.slides.presets import Segmentation
from wsi_assets.slides.slide import Pixels

_BLACK = 50
"""Below this in every channel, saturation is noise."""
_BRIGHT = 140
_MIN_BRIGHT_SHARE = 0.05
_BLANK_CONTRAST = 3.0
_EYEPIECE_MARGIN_UM = 48


class Segmented(NamedTuple):
    mask: TissueMask
    discarded_mm2: float
    """Stained pieces that were too small to keep."""


def segment(overview: Overview, settings: Segmentation) -> Segmented:
    labels = np.zeros(overview.pixels.shape[:2], np.uint8)
    mask = TissueMask(labels, overview.bounds, overview.fields, overview.source_mpp)
    windows = [mask.window(field) for field in overview.fields]
    _require_brightfield([overview.pixels[window] for window in windows])
    if settings.whole_field:
        for window in windows:
            labels[window] = _lit_field(overview.pixels[window], settings, overview.mpp)
        return Segmented(mask, 0.0)
    discarded_mm2 = _draw_pieces(labels, _stained(overview.pixels, settings, overview.mpp), settings, overview.mpp)
    return Segmented(mask, discarded_mm2)


def _require_brightfield(fields: list[Pixels]) -> None:
    grey = np.concatenate([cv2.cvtColor(field, cv2.COLOR_RGB2GRAY).ravel() for field in fields])
    imaged = grey[grey < 255]  # Unscanned areas read as pure white.
    black, bright = np.count_nonzero(imaged < _BLACK), np.count_nonzero(imaged > _BRIGHT)
    if black > len(grey) / 10 and black > len(imaged) / 2 and bright < len(imaged) * _MIN_BRIGHT_SHARE:
        reason = "Its background is black, as in fluorescence. Only brightfield slides are supported."
        raise UnusableSlideError(Status.UNSUPPORTED, reason)


def _stained(pixels: Pixels, settings: Segmentation, mpp: float) -> MatLike:
    _, saturation, value = cv2.split(cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV))
    saturation[value < _BLACK] = 0
    saturation = cv2.medianBlur(saturation, min(_odd_px(settings.median_um, mpp), 255))
    mode = cv2.THRESH_BINARY | (cv2.THRESH_OTSU if settings.otsu else 0)
    _, stained = cv2.threshold(saturation, settings.min_saturation, 255, mode)
    side_px = _odd_px(settings.closing_um, mpp)
    return cv2.morphologyEx(stained, cv2.MORPH_CLOSE, np.ones((side_px, side_px), np.uint8))


def _draw_pieces(labels: Pixels, stained: MatLike, settings: Segmentation, mpp: float) -> float:
    """Draw the pieces that are large enough, with their largest holes. Return the area of the others."""
    contours, hierarchy = cv2.findContours(stained, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    if not contours:
        return 0.0
    parents = hierarchy[0, :, 3]
    # An outline runs through the centres of the stained pixels on its edge: half a pixel inside the piece.
    rims = np.array([cv2.arcLength(contour, closed=True) / 2 for contour in contours])
    areas = np.array([cv2.contourArea(contour) for contour in contours]) + np.where(parents < 0, rims, -rims)
    areas_mm2 = (areas + 1) * (mpp / 1000) ** 2
    discarded_mm2 = 0.0
    # Largest first, so that an island is drawn after the hole that it lies in.
    for piece in sorted(np.flatnonzero(parents < 0).tolist(), key=lambda index: -areas_mm2[index]):
        holes = sorted(np.flatnonzero(parents == piece).tolist(), key=lambda index: -areas_mm2[index])
        net_mm2 = areas_mm2[piece] - areas_mm2[holes].sum()
        if net_mm2 <= settings.min_tissue_mm2:
            discarded_mm2 += net_mm2
            continue
        cv2.drawContours(labels, [contours[piece]], 0, TISSUE, cv2.FILLED)
        kept = [contours[hole] for hole in holes[: settings.max_holes] if areas_mm2[hole] > settings.min_hole_mm2]
        cv2.drawContours(labels, kept, -1, HOLE, cv2.FILLED)
        cv2.drawContours(labels, kept, -1, TISSUE, thickness=1)
    return float(discarded_mm2)


def _lit_field(pixels: Pixels, settings: Segmentation, mpp: float) -> Pixels:
    """Return a photograph's field of view: all of it but the eyepiece's dark ring, or nothing if blank."""
    _, saturation, value = cv2.split(cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV))
    _, regions = cv2.connectedComponents((value < _BLACK).astype(np.uint8))
    corners = regions[[0, 0, -1, -1], [0, -1, 0, -1]]
    ring = np.isin(regions, corners[corners > 0]).astype(np.uint8)
    side_px = _odd_px(2 * _EYEPIECE_MARGIN_UM, mpp)  # The light fades over the ring's inner edge.
    lit = cv2.dilate(ring, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (side_px, side_px))) == 0
    if not lit.any():
        return np.zeros(lit.shape, np.uint8)
    blank = saturation[lit].max() <= settings.min_saturation and np.std(value[lit]) < _BLANK_CONTRAST
    return np.where(lit & ~blank, TISSUE, 0).astype(np.uint8)


def _odd_px(length_um: float, mpp: float) -> int:
    return 2 * int(length_um / mpp / 2 + 0.01) + 1
