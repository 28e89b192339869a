"""Find what lies on a slide and is not tissue: pen, coverslip edges and smears of mountant. What is in doubt stays."""

from collections.abc import Mapping
from typing import NamedTuple

import cv2
import numpy as np
from cv2.typing import MatLike

from wsi_assets.doubts import Doubt
from wsi_assets.slides.appearance import FRINGE_UM, Appearance
from wsi_assets.slides.colours import Colour
from wsi_assets.slides.morphology import pieces_shaped, pieces_with
from wsi_assets.slides.pen import find_pen
from wsi_assets.slides.slide import Pixels

_SHORTEST_EDGE_UM = 2000
_EDGE_STRAIGHTNESS, _EDGE_THINNESS = 10, 50
_THINNEST_CORE_UM, _SMALLEST_POOL_UM = 150, 220
_CLEAR_POOL_UM, _MOST_SPECKS = 400, 0.01


class Marks(NamedTuple):
    """Masks of 0 and 1."""

    pen: Pixels
    edges: Pixels
    haze: Pixels
    spared: Mapping[Doubt, Pixels]
    """What looks like a mark, but may be tissue."""


def find_marks(pixels: Pixels, mpp: float) -> Marks:
    """The glass must be white."""
    look = Appearance(pixels, mpp)
    pools = _pools(far := look.from_afar())
    pen, inky = find_pen(look, far, pools)
    edges, cores = _edges(look, far)
    haze, pale = _haze(look, far, pools & ~far.fitted(pen))
    spared = {Doubt.POSSIBLE_INK_KEPT: inky, Doubt.POSSIBLE_EDGE_KEPT: cores, Doubt.POSSIBLE_HAZE_KEPT: pale}
    return Marks(pen, edges, haze, spared)


def _pools(look: Appearance) -> Pixels:
    """Return unbroken pale blue: mucin, cartilage, or tissue with only its counterstain. Mountant is grey or yellow."""
    return look.opened(look.closed(look.of(Colour.PALE_BLUE), FRINGE_UM), _SMALLEST_POOL_UM)


def _edges(look: Appearance, far: Appearance) -> tuple[Pixels, Pixels]:
    """Return a coverslip's edges, and the needle cores that are as long, straight and brown, but solid with stain."""

    def is_line(outline: MatLike) -> bool:
        width, length = sorted(cv2.minAreaRect(outline)[1])
        thin = length**2 > _EDGE_THINNESS * cv2.contourArea(outline)
        return length * look.mpp > _SHORTEST_EDGE_UM and length > _EDGE_STRAIGHTNESS * width and thin

    lines = pieces_shaped(look.closed(look.of(Colour.BROWN | Colour.GREY) & ~look.glass, 2 * FRINGE_UM), is_line)
    if not lines.any():
        return lines, lines
    stained = far.of(Colour.PALE_BLUE | Colour.PINK_OR_PURPLE) | 1 - far.of(Colour.FAINT | Colour.GREY)
    solid = far.opened(far.closed(stained & ~far.even, 2 * FRINGE_UM), _THINNEST_CORE_UM)
    cores = pieces_with(lines, look.fitted(solid), share=0.4)
    return look.near(lines & ~cores, FRINGE_UM), cores


def _haze(look: Appearance, far: Appearance, pools: Pixels) -> tuple[Pixels, Pixels]:
    """Return what is faint and even, bare glass included, and the part of that which lies in pools and so stays."""
    unstained = look.of(Colour.FAINT) & ~look.of(Colour.PINK_OR_PURPLE)
    haze = unstained & look.closed(unstained & look.even, 3 * FRINGE_UM)
    faint = far.fitted(haze & ~look.glass)
    pools = far.near(pieces_with(pools, faint, share=0.05), 2 * FRINGE_UM)
    # Any H&E has a few such specks, and the tissue closes over them.
    specks = np.count_nonzero(faint & pools) <= _MOST_SPECKS * np.count_nonzero(far.glass == 0)
    if specks and not far.opened(faint & pools, _CLEAR_POOL_UM).any():
        return haze, np.zeros_like(haze)
    pale = haze & look.fitted(pools) & ~look.glass
    return np.asarray(haze & ~pale, np.uint8), pale
