"""How each pixel of an overview looks, and operations on its masks with sizes in µm."""

from collections.abc import Sequence
from functools import cached_property

import cv2
import numpy as np
from numpy.typing import NDArray

from wsi_assets.slides.slide import Image

BLACK = 50
"""Below this in every channel, saturation is noise."""
_LARGEST_DISC_PX = 27
_STEP, _BINS = 4, 64
FRINGE_UM, SMUDGE_UM = 50, 300
_BARE = 243
MOST_INK_GRAIN = 1 / 50
"""Of its darkness."""
_MOST_HAZE_GRAIN = 1.2
_COARSE_MPP = 24
"""Tissue has grain at this scale even in a scan that is soft or enlarged."""


class Colour:
    """Each is a table that says which colours count as it, once the glass is white.

    The rules are on each channel's optical density, so they hold for thick and thin layers alike.
    """

    red, green, blue = density = -np.log((np.indices((_BINS,) * 3).reshape(3, -1) + 0.5) * _STEP / 255)
    least, most = density.min(axis=0), density.max(axis=0)
    # Haematoxylin absorbs about as much red as green, eosin mostly green, and DAB mostly blue.
    BROWN = (blue > green) & (green >= red) & (blue - red > 0.2 * blue)
    GREEN_OR_BLUE = (
        (red > np.where(blue > 0.8 * green, 0.3, 0.9)) & (red > 1.5 * green)  # A counterstain is pale blue.
        | (np.minimum(red, blue) > 0.12 + 1.2 * green)
        | (red > 1.4) & (red > green) & (blue < 0.45 * red)
    )
    GREENISH_OR_BLUISH = (red > 0.02 + 1.15 * green) | (np.minimum(red, blue) > 0.05 + green)
    RED = (green > 1.1) & (red < 0.17 * green) & (blue > 0.55 * green)
    REDDISH = (green > 0.04) & (red < 0.17 * green) & (blue > 0.5 * green)
    BLACK = (least > 1.6) | (least > 1.1) & ~BROWN & (blue > 0.72 * green)
    GREY = (most > 0.15) & (most - least < 0.17 * most)
    DULL = (most > 0.15) & (most - least < 0.35 * most)
    PINK_OR_PURPLE = (green > 1.1 * blue + 0.01) & (green > red + 0.025)
    FAINT = most - least < 0.15
    DARK_RED = (green > 1.7) & (red < 0.4 * green) & (blue > 0.6 * green)  # Red ink over tissue.
    SCARLET = (green > 0.04) & (red < 0.25 * green) & (blue > 0.63 * green)  # Eosin lets more blue through.
    PALE_BLUE = (np.minimum(red, green) > 0.022 + 1.12 * blue) & (green < 0.75) & (green < 1.5 * red)
    STAIN = (green > 1.1 * blue + 0.005) & (red < 1.5 * green)  # Haematoxylin, eosin or both.


def colour_bins(pixels: Image) -> NDArray[np.int32]:
    """Return each pixel's place in the tables of `Colour`."""
    red, green, blue = np.moveaxis(pixels // _STEP, -1, 0)
    return np.asarray((red.astype(np.int32) * _BINS + green) * _BINS + blue, np.int32)


def tinted(grey: Image) -> Image:
    """Return one channel as a pink that is as strong as it is dark."""
    lighter = np.where(grey < BLACK, grey, grey + (255 - grey) // 3)
    return np.stack([lighter, grey, lighter], axis=-1)


class Appearance:
    """Masks of how an overview looks. Its glass must be white."""

    def __init__(self, pixels: Image, mpp: float) -> None:
        self.pixels, self.mpp = pixels, mpp
        self._bins = colour_bins(pixels)
        self.glass = within(pixels, _BARE, 255)
        grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
        # A pen writes on the coverslip, out of focus. That tells its ink from a blue or red stain, which has grain.
        grain = np.asarray(cv2.boxFilter(cv2.absdiff(grey, cv2.medianBlur(grey, 3)), cv2.CV_32F, (5, 5)), np.float32)
        self.smooth: Image = (grain / MOST_INK_GRAIN <= 255 - grey).view(np.uint8)
        """Where the finest detail is weak for the darkness. A clean edge has none."""
        self.even: Image = (grain <= _MOST_HAZE_GRAIN).view(np.uint8)
        """Where it is weak outright."""

    def from_afar(self) -> "Appearance":
        """Return the same at a coarser scale, where smooth and even mean so at both scales."""
        if self.mpp >= 0.75 * _COARSE_MPP:
            return self
        size = [max(1, round(side * self.mpp / _COARSE_MPP)) for side in self.glass.shape[::-1]]
        far = Appearance(cv2.resize(self.pixels, size, interpolation=cv2.INTER_AREA), _COARSE_MPP)
        far.smooth &= far.fitted(self.smooth)
        far.even &= far.fitted(self.even)
        return far

    @cached_property
    def beside_glass(self) -> Image:
        return self.near(self.opened(self.glass, 3 * FRINGE_UM), SMUDGE_UM)

    def of(self, colour: NDArray[np.bool_]) -> Image:
        return colour.take(self._bins).view(np.uint8)

    def fitted(self, mask: Image) -> Image:
        """Bring a mask from another scale to this one."""
        return resized(mask, self.glass.shape[::-1])

    def near(self, mask: Image, reach_um: float) -> Image:
        return morph(mask, cv2.MORPH_DILATE, 2 * reach_um, self.mpp)

    def opened(self, mask: Image, width_um: float) -> Image:
        """Return the parts that are at least this wide."""
        return morph(mask, cv2.MORPH_OPEN, width_um, self.mpp)

    def closed(self, mask: Image, gap_um: float) -> Image:
        return morph(mask, cv2.MORPH_CLOSE, gap_um, self.mpp)


def within(pixels: Image, least: int, most: int) -> Image:
    """Return where all three channels lie in this range."""
    return (cv2.inRange(pixels, np.full(3, least), np.full(3, most)) > 0).view(np.uint8)


def odd_px(length_um: float, mpp: float) -> int:
    return 2 * int(length_um / mpp / 2 + 0.01) + 1


def morph(mask: Image, operation: int, width_um: float, mpp: float) -> Image:
    """Apply one of OpenCV's operations with a disc, or with a square where a disc would be slow."""
    if not mask.any():
        return np.zeros(mask.shape, np.uint8)
    pad = odd_px(width_um, mpp)
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE if pad <= _LARGEST_DISC_PX else cv2.MORPH_RECT, (pad, pad))
    # Without padding, closing would join every piece near the border to the border.
    padded = cv2.copyMakeBorder(mask, pad, pad, pad, pad, cv2.BORDER_REPLICATE)
    return np.ascontiguousarray(cv2.morphologyEx(padded, operation, disc)[pad:-pad, pad:-pad], np.uint8)


def pieces_with(mask: Image, evidence: Image, *, share: float) -> Image:
    """Return the connected pieces of `mask` that `evidence` covers by more than this share."""
    kept = np.zeros_like(mask)
    if not (mask & evidence).any():
        return kept
    count, pieces = cv2.connectedComponents(mask)
    inside = mask > 0
    piece = np.asarray(pieces, np.int32)[inside]
    covered = np.bincount(piece[evidence[inside] > 0], minlength=count)
    kept[inside] = (covered > share * np.bincount(piece, minlength=count))[piece]
    return kept


def area_mm2(mask: Image, mpp: float) -> float:
    return float(np.count_nonzero(mask) * (mpp / 1000) ** 2)


def whitened(pixels: Image, mask: Image) -> Image:
    """Return the picture with white in place of the mask."""
    return cv2.max(pixels, cv2.cvtColor(mask * np.uint8(255), cv2.COLOR_GRAY2RGB))


def resized(mask: Image, size: Sequence[int]) -> Image:
    return cv2.resize(mask, size, interpolation=cv2.INTER_NEAREST_EXACT)
