"""What a colour on an overview can be. Rules are on optical density, so they hold for thick and thin layers alike."""

from enum import IntFlag, auto
from functools import cache

import cv2
import numpy as np
from numpy.typing import NDArray

from wsi_assets.slides.slide import Pixels

_SAMPLED_PIXELS = 250_000
_DARKEST_GLASS, _MOST_TINT, _MOST_PINK, _MOST_GRAIN = 170, 35, 5, 3
_DARKEST_TISSUE = 50
_STEP = 4


class Colour(IntFlag):
    GREEN_OR_BLUE = auto()
    GREENISH_OR_BLUISH = auto()
    RED = auto()
    REDDISH = auto()
    BLACK = auto()
    GREY = auto()
    DULL = auto()
    BROWN = auto()
    PINK_OR_PURPLE = auto()
    FAINT = auto()


def on_white_glass(pixels: Pixels) -> Pixels:
    """Divide out the glass's own tint, which would otherwise pass for stain."""
    step = max(1, round((pixels.size / 3 / _SAMPLED_PIXELS) ** 0.5))
    sample, beside = (pixels[::step, start : pixels.shape[1] - 1 + start : step].reshape(-1, 3) for start in (0, 1))
    sample = sample.astype(np.int16)
    lowest, highest = sample.min(axis=1, initial=255), sample.max(axis=1, initial=0)
    plain = (np.abs(sample - beside) <= _MOST_GRAIN).all(axis=1) & (highest - lowest <= _MOST_TINT)
    plain &= sample[:, [0, 2]].min(axis=1, initial=255) - sample[:, 1] <= _MOST_PINK
    plain &= (lowest >= _DARKEST_GLASS) & (lowest < 255)  # Unscanned areas read as pure white.
    if np.count_nonzero(plain) <= len(sample) / 50:
        return pixels
    glass = np.median(sample[plain], axis=0)
    return np.asarray(cv2.transform(pixels, np.diag(255 / glass)), np.uint8)


def tinted_if_grey(pixels: Pixels) -> Pixels:
    """A grey scan has no saturation, so let its darkness stand for stain."""
    if (pixels[..., 0] != pixels[..., 1]).any() or (pixels[..., 1] != pixels[..., 2]).any():
        return pixels
    grey = pixels[..., 1]
    lighter = np.where(grey < _DARKEST_TISSUE, grey, grey + (255 - grey) // 3)
    return np.stack([lighter, grey, lighter], axis=-1)


def classify(pixels: Pixels) -> NDArray[np.uint16]:
    """Return each pixel's `Colour` flags. The glass must be white."""
    bands = np.array_split(pixels, 1 + len(pixels) // 256)  # Indexing takes 24 bytes a pixel.
    return np.concatenate([_table()[tuple(np.moveaxis(band // _STEP, 2, 0))] for band in bands])


@cache
def _table() -> NDArray[np.uint16]:
    density = -np.log(np.arange(_STEP / 2, 256, _STEP) / 255)
    red, green, blue = channels = np.array(np.meshgrid(density, density, density, indexing="ij"))
    least, most = channels.min(axis=0), channels.max(axis=0)
    # Haematoxylin absorbs about as much red as green, eosin mostly green, and DAB mostly blue.
    brown = (blue > green) & (green >= red) & (blue - red > 0.2 * blue)
    rules = {
        Colour.GREEN_OR_BLUE: (
            (red > np.where(blue > 0.8 * green, 0.3, 0.9)) & (red > 1.5 * green)  # A counterstain is pale blue.
            | (np.minimum(red, blue) > 0.12 + 1.2 * green)
            | (red > 1.4) & (red > green) & (blue < 0.45 * red)
        ),
        Colour.GREENISH_OR_BLUISH: (red > 0.02 + 1.15 * green) | (np.minimum(red, blue) > 0.05 + green),
        Colour.RED: (green > 1.1) & (red < 0.17 * green) & (blue > 0.55 * green),
        Colour.REDDISH: (green > 0.04) & (red < 0.17 * green) & (blue > 0.5 * green),
        Colour.BLACK: (least > 1.6) | (least > 1.1) & ~brown & (blue > 0.72 * green),
        Colour.GREY: (most > 0.15) & (most - least < 0.17 * most),
        Colour.DULL: (most > 0.15) & (most - least < 0.35 * most),
        Colour.BROWN: brown,
        Colour.PINK_OR_PURPLE: (green > 1.1 * blue + 0.01) & (green > red + 0.025),
        Colour.FAINT: most - least < 0.15,
    }
    return np.asarray(sum(rule * int(flag) for flag, rule in rules.items()), np.uint16)
