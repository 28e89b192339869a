"""Find what lies on a slide and is not tissue: pen, coverslip edges, smears and black fill. What is in doubt stays."""

from collections.abc import Callable

import cv2
import numpy as np

from wsi_assets.doubts import Doubt
from wsi_assets.slides.appearance import FRINGE_UM, SMUDGE_UM, Appearance, Colour, morph, pieces_with, within
from wsi_assets.slides.slide import Image

_THINNEST_PEN_UM, _WIDEST_PEN_UM = 60, 2000
_WIDEST_STREAK_UM, _WIDEST_PALE_PEN_UM = 1000, 1400
_NARROWEST_SECTION_UM = 500
_SHORTEST_STREAK_UM, _SHORTEST_STROKE_UM, _SHORTEST_ON_TISSUE_UM = 500, 1500, 4000
_STROKE_THINNESS = 4
_MOST_LIGHT_THROUGH_RED = 0.65
"""Of the blue light that passes beside the stroke."""
_OPAQUE = 25
_MOST_DRY_RED = 0.12
"""Of all else that is stained. Any more red than this is the stain's own colour."""
_SHADE, _NARROWEST_TISSUE_UM = 16, 200
_COMMON = 0.15
"""A colour is the tissue's own if the tissue has this many pixels of it for each that the pen has."""
_SHORTEST_EDGE_UM = 2000
_EDGE_STRAIGHTNESS, _EDGE_THINNESS = 10, 50
_THINNEST_CORE_UM, _SMALLEST_POOL_UM = 150, 220
_CLEAR_POOL_UM, _MOST_SPECKS = 400, 0.01
_LIGHTEST_FILL, _SHORTEST_SIDE_PX = 40, 12
_DARKEST_LIT, _LEAST_LIT_SHARE = 120, 0.25


def find_marks(pixels: Image, mpp: float) -> tuple[Image, Image, Image, dict[Doubt, Image]]:
    """Return masks of the pen, the edges and the haze, and of what looks like each but may be tissue.

    The glass must be white.
    """
    look = Appearance(pixels, mpp)
    far = look.from_afar()
    pools = _pools(far)
    pen, inky = _find_pen(look, far, pools)
    edges, cores = _edges(look, far)
    haze, pale = _haze(look, far, pools & ~far.fitted(pen))
    spared = {Doubt.POSSIBLE_INK_KEPT: inky, Doubt.POSSIBLE_EDGE_KEPT: cores, Doubt.POSSIBLE_HAZE_KEPT: pale}
    return pen, edges, haze, spared


def _find_pen(look: Appearance, far: Appearance, pools: Image) -> tuple[Image, Image]:
    """Return the pen with its fringe, and what looks like ink but may be tissue. `pools` are pale blue, from afar."""
    smooth, even, stain = map(look.fitted, (far.smooth, far.even, _blue_stain(far, pools)))
    blue, bluish = look.of(Colour.GREEN_OR_BLUE) & ~stain, look.of(Colour.GREENISH_OR_BLUISH) & ~stain
    grey = (look.of(Colour.GREY) | look.of(Colour.DULL) & smooth) & ~stain
    pen = _strokes(look, blue, bluish, smooth) | _strokes(look, look.of(Colour.BLACK), grey, smooth)
    pen |= look.fitted(_red_pen(far, far.fitted(pen)))
    pen |= look.near(pen, SMUDGE_UM) & (smooth | even) & ~(look.of(Colour.PINK_OR_PURPLE) | stain)
    inky = look.fitted(_inky(far, pen_found=bool(pen.any())))
    pen = pen & ~look.glass
    if pen.any():
        far_pen = far.fitted(pen)
        either = look.fitted(_like_the_tissue(far, far_pen) | _blue_sections(far, far_pen))
        either = pen & (either | _specks_in_tissue(look, pen))
        pen, inky = pen & ~either, inky | either
    return look.near(pen, FRINGE_UM), inky


def _like_the_tissue(look: Appearance, pen: Image) -> Image:
    """Return what leads on from this slide's own tissue, and has a colour that is common in it."""
    tissue = look.opened(look.of(Colour.STAIN) & ~(look.glass | look.near(pen, 2 * FRINGE_UM)), 3 * FRINGE_UM)
    shades = 256 // _SHADE
    colour = (cv2.blur(look.pixels, (3, 3)) // _SHADE).astype(np.intp) @ (shades**2, shades, 1)
    in_tissue, in_pen = (np.bincount(colour[mask > 0], minlength=shades**3) for mask in (tissue, pen))
    alike = (in_tissue > _COMMON * in_pen).take(colour).view(np.uint8) & ~look.glass
    alike = look.opened(look.closed(alike, 2 * FRINGE_UM), _NARROWEST_TISSUE_UM)
    either = pieces_with(alike, tissue, share=0.02) & pen
    # Ink that was missed counts as tissue here, and must not bring back the rest of its stroke.
    return either & ~pieces_with(either, look.beside_glass, share=0.5)


def _blue_sections(look: Appearance, pen: Image) -> Image:
    """Return the blue or green that is broad and has grain, as a trichrome stain does. A stroke's shape needs more."""
    blue = look.closed(pen & look.of(Colour.GREEN_OR_BLUE | Colour.GREENISH_OR_BLUISH), 2 * FRINGE_UM)
    wide = pieces_with(look.opened(blue, _NARROWEST_SECTION_UM), 1 - look.smooth, share=0.5)
    strokes = pieces_with(_elongated(look, wide, _SHORTEST_ON_TISSUE_UM), look.smooth, share=0.25)
    return look.near(wide & ~strokes, SMUDGE_UM) & blue


def _specks_in_tissue(look: Appearance, pen: Image) -> Image:
    """Return the dark dots that tissue surrounds, which may be its own pigment."""
    specks = _pieces_shaped(pen, lambda outline: max(cv2.minAreaRect(outline)[1]) * look.mpp < _SHORTEST_STREAK_UM)
    specks = pieces_with(specks, look.of(Colour.BLACK | Colour.DULL), share=0.3)
    tissue = look.of(Colour.PINK_OR_PURPLE) & ~(pen | look.glass)
    return pieces_with(look.near(specks, 2 * FRINGE_UM), tissue, share=0.4)


def _inky(look: Appearance, *, pen_found: bool) -> Image:
    """Return what has ink's colour and is smooth. Where a pen was used, a stroke's shape is suspect too."""
    other_inks = look.of(Colour.DARK_RED | Colour.GREEN_OR_BLUE | Colour.BLACK)
    inky = look.opened((look.of(Colour.RED) | other_inks) & look.smooth, 3 * FRINGE_UM)
    if pen_found:
        grainy = look.opened(look.of(Colour.RED) & look.of(Colour.SCARLET) | other_inks, 3 * FRINGE_UM)
        inky |= _elongated(look, grainy, _SHORTEST_STROKE_UM)
    return inky


def _blue_stain(look: Appearance, pools: Image) -> Image:
    """Return the pale blue that no pen left: it is too broad, has grain, or has the violet cast of haematoxylin."""
    wide = look.opened(pools, _NARROWEST_SECTION_UM)
    stain = look.opened(wide, _WIDEST_PALE_PEN_UM)
    stain |= pieces_with(wide, 1 - (look.smooth | look.even), share=0.7)
    stain |= pieces_with(wide, 1 - look.of(Colour.GREENISH_OR_BLUISH), share=0.7)
    return look.near(stain, SMUDGE_UM) & pools


def _strokes(look: Appearance, ink: Image, thin_ink: Image, smooth: Image) -> Image:
    """Follow each stroke from where its ink is unmistakable to where it runs thin."""
    sure = look.opened(ink, _THINNEST_PEN_UM) & smooth
    found = pieces_with(pieces_with(ink | thin_ink, sure, share=0.03), look.smooth, share=0.4)
    if found.any():  # The same pen, run dry, leaves streaks that are not smooth.
        found |= _streaks(look, pieces_with(ink | thin_ink, ink, share=0.03))
    return found


def _streaks(look: Appearance, mask: Image) -> Image:
    return pieces_with(mask, look.beside_glass & ~look.opened(mask, _WIDEST_STREAK_UM), share=0.3)


def _red_pen(look: Appearance, other_pens: Image) -> Image:
    """Eosin and blood are as red as ink, so a red stroke must also have a stroke's shape, or stand alone on glass."""
    ink = look.of(Colour.RED | Colour.DARK_RED)
    sure = look.opened(ink & look.smooth, 2 * FRINGE_UM)
    if not sure.any():
        return sure
    dark = _dark_as_a_stroke(look)
    ink &= dark
    sure = look.closed(look.near(sure & ink, 2 * FRINGE_UM) & ink, 2 * FRINGE_UM)
    red = pieces_with(_elongated(look, sure, _SHORTEST_STROKE_UM), look.beside_glass, share=0.25)
    red |= _elongated(look, sure, _SHORTEST_ON_TISSUE_UM)
    # Tissue shows its grain through thin ink, so a stroke across it is smooth only in parts.
    across = pieces_with(look.opened(ink, 3 * FRINGE_UM), sure, share=0.5)
    red |= _elongated(look, across, _SHORTEST_ON_TISSUE_UM)
    red |= sure & pieces_with(1 - look.glass, sure & look.smooth, share=0.55)
    if not red.any():
        return red
    if _is_stained_red(look, red | other_pens):
        thin = look.opened(look.of(Colour.SCARLET) & look.smooth & dark, 2 * FRINGE_UM)
        red |= pieces_with(thin | sure, look.near(red, 2 * FRINGE_UM), share=0)
        return _chained(look, red, _elongated(look, sure, _SHORTEST_STREAK_UM), other_pens)
    red = _chained(look, red | _dry_red(look, red), sure, other_pens)
    return red | look.near(red, SMUDGE_UM) & look.of(Colour.REDDISH) & look.of(Colour.SCARLET)


def _chained(look: Appearance, strokes: Image, parts: Image, other_pens: Image) -> Image:
    """Add the parts that lead on from a stroke, which grain and other pens break up."""
    return strokes | parts & pieces_with(look.near(strokes | parts | other_pens, SMUDGE_UM), strokes, share=0)


def _dark_as_a_stroke(look: Appearance) -> Image:
    """Return what lets through less blue than its surroundings, out to half the density of the darkest nearby."""
    blue = look.pixels[..., 2]
    blurred = cv2.blur(blue, (3, 3))
    beside = morph(blurred, cv2.MORPH_CLOSE, _WIDEST_PEN_UM, look.mpp)
    darkest = morph(blurred, cv2.MORPH_ERODE, SMUDGE_UM, look.mpp)
    half_density = np.sqrt(np.maximum(np.arange(256), _OPAQUE) * 255).astype(np.uint8)
    dark = (blue < cv2.convertScaleAbs(beside, alpha=_MOST_LIGHT_THROUGH_RED)) & (blue < cv2.LUT(darkest, half_density))
    return dark.view(np.uint8)


def _pieces_shaped(mask: Image, fits: Callable[[Image], bool]) -> Image:
    """Return the connected pieces of `mask` whose outline fits."""
    outlines, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    chosen: Image = cv2.drawContours(np.zeros_like(mask), list(filter(fits, outlines)), -1, 1, cv2.FILLED)
    return chosen & mask


def _elongated(look: Appearance, mask: Image, shortest_um: float) -> Image:
    """Return the pieces that span this length, and are thin for it, whether straight or bent into a ring."""
    long = _pieces_shaped(mask, lambda outline: max(cv2.minAreaRect(outline)[1]) * look.mpp > shortest_um)
    _, pieces, stats, _ = cv2.connectedComponentsWithStats(long)
    span = np.hypot(stats[:, cv2.CC_STAT_WIDTH], stats[:, cv2.CC_STAT_HEIGHT])
    chosen = (span**2 > _STROKE_THINNESS * stats[:, cv2.CC_STAT_AREA]) & (span * look.mpp > shortest_um)
    return long & chosen.take(np.asarray(pieces, np.int32)).view(np.uint8)


def _is_stained_red(look: Appearance, pen: Image) -> bool:
    stained = look.of(Colour.PINK_OR_PURPLE | Colour.REDDISH | Colour.PALE_BLUE | Colour.BROWN)
    stained &= ~(look.glass | look.near(pen, SMUDGE_UM))
    return bool(np.count_nonzero(look.of(Colour.REDDISH) & stained) > _MOST_DRY_RED * np.count_nonzero(stained))


def _dry_red(look: Appearance, strokes: Image) -> Image:
    """Return the streaks of a red pen that ran dry. They have grain, but are neither solid nor the pink of eosin."""
    reddish = look.of(Colour.REDDISH) & ~strokes
    reddish &= ~pieces_with(reddish, look.opened(reddish & ~look.smooth, _NARROWEST_SECTION_UM), share=0.3)
    dry = pieces_with(1 - (look.glass | look.of(Colour.GREY) | strokes), reddish, share=0.7)
    dry |= _streaks(look, look.opened(reddish, _THINNEST_PEN_UM))
    dry = pieces_with(dry, look.of(Colour.SCARLET), share=0.5)
    return dry & _elongated(look, look.closed(dry, 3 * FRINGE_UM), _SHORTEST_STREAK_UM)


def _pools(look: Appearance) -> Image:
    """Return unbroken pale blue: mucin, cartilage, or tissue with only its counterstain. Mountant is grey or yellow."""
    return look.opened(look.closed(look.of(Colour.PALE_BLUE), FRINGE_UM), _SMALLEST_POOL_UM)


def _edges(look: Appearance, far: Appearance) -> tuple[Image, Image]:
    """Return a coverslip's edges, and the needle cores that are as long, straight and brown, but solid with stain."""

    def is_line(outline: Image) -> bool:
        width, length = sorted(cv2.minAreaRect(outline)[1])
        thin = length**2 > _EDGE_THINNESS * cv2.contourArea(outline)
        return length * look.mpp > _SHORTEST_EDGE_UM and length > _EDGE_STRAIGHTNESS * width and thin

    lines = _pieces_shaped(look.closed(look.of(Colour.BROWN | Colour.GREY) & ~look.glass, 2 * FRINGE_UM), is_line)
    stained = far.of(Colour.PALE_BLUE | Colour.PINK_OR_PURPLE) | 1 - far.of(Colour.FAINT | Colour.GREY)
    solid = far.opened(far.closed(stained & ~far.even, 2 * FRINGE_UM), _THINNEST_CORE_UM)
    cores = pieces_with(lines, look.fitted(solid), share=0.4)
    return look.near(lines & ~cores, FRINGE_UM), cores


def _haze(look: Appearance, far: Appearance, pools: Image) -> tuple[Image, Image]:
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


def find_fill(pixels: Image) -> Image:
    """Return black that is bounded mostly by the scan's border or by tiles. A pen does not follow rows and columns."""
    black = within(pixels, 0, _LIGHTEST_FILL)
    outlines, _ = cv2.findContours(black, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    ruled = cv2.drawContours(np.zeros_like(black), list(filter(_is_ruled, outlines)), -1, 1)
    return pieces_with(black, ruled, share=0)


def is_lit_amid_fill(pixels: Image) -> bool:
    """Whether what is not black looks lit from behind: tinted, yet bright in every channel, as fluorescence is not."""
    scanned = pixels[within(pixels, 0, _LIGHTEST_FILL) == 0]
    lowest, highest = scanned.min(axis=1), scanned.max(axis=1)
    lit = lowest > _DARKEST_LIT
    return bool((highest > lowest)[lit].any() and lit.mean() > _LEAST_LIT_SHARE)


def _is_ruled(outline: Image) -> bool:
    perimeter = cv2.arcLength(outline, closed=True)
    if len(outline) < 3 or perimeter < 3 * _SHORTEST_SIDE_PX:
        return False
    steps = np.abs(np.diff(outline[:, 0], axis=0, append=outline[0]))
    sides = steps.max(axis=1)[steps.min(axis=1) == 0]
    return bool(sides[sides >= _SHORTEST_SIDE_PX].sum() > perimeter / 2)
