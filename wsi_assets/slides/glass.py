"""Measure the bare glass of an overview and divide it out, since its tint would otherwise pass for stain."""

import cv2
import numpy as np
from numpy.typing import NDArray

from wsi_assets.slides.appearance import BLACK
from wsi_assets.slides.slide import Image

_Colours = NDArray[np.float64]
_SAMPLED_PIXELS, _FITTED_CELLS = 250_000, 5000
_DARKEST_PLAIN, _MOST_TINT, _MOST_PINK, _MOST_GRAIN = 170, 35, 5, 3
_DARKEST_MILD, _LEAST_BALANCE = 130, 0.72
"""In its darkest channel, and as a share of its brightest. A stronger tint takes more proof that it is no stain."""
_MILD_PINK = 12
_SURROUNDING = 0.9
"""Of the scan's border. What lies all around the tissue is its glass, even if a lumen is brighter."""
_LEAST_GLASS = 0.02
"""Of the overview."""
_LEAST_GROUND, _LEAST_FITTED = 0.1, 0.2
"""Of its imaged part."""
_LEAST_POOL_DEPTH, _LEAST_POOL_TINT = 8, 5
_MOST_MISFIT, _LEAST_DRIFT, _REFITS = 3, 5, 4
_PADDING = 252
"""White padding reads as this or more after compression."""
_CELL_UM = 24
"""Noise averages out at this scale, and the grain of tissue does not."""
_SHORTEST_SIDE_PX = 16


def on_white_glass(pixels: Image, mpp: float) -> Image:
    """Return the overview as it would be on white glass. One that shows no glass is left as it is."""
    size = [max(1, round(side * min(1, mpp / _CELL_UM))) for side in pixels.shape[1::-1]]
    cells = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    flat = _brightest(cv2.morphologyEx(cells, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))) <= _MOST_GRAIN
    lowest, highest = _darkest(cells), _brightest(cells)
    bare = flat & (lowest >= BLACK) & (lowest < _PADDING)
    if not _is_ground(cells, bare):
        bare &= (lowest >= _DARKEST_MILD) & (lowest >= _LEAST_BALANCE * highest)
    glass = _tinted_glass(pixels, cells, flat, bare)
    if glass is None:
        glass = _neutral_glass(pixels)
    if glass is None:
        return pixels
    drifting = _drifting_glass(cells, bare, glass)
    if drifting is None:
        return cv2.transform(pixels, np.diag(255 / glass))
    return cv2.divide(pixels, cv2.resize(drifting, pixels.shape[1::-1]), scale=255)


def _is_ground(cells: Image, bare: NDArray[np.bool_]) -> bool:
    """Tell whether what is flat fills much of the scan, and all else in it is darker, as what lies on glass is."""
    imaged = cv2.erode((_darkest(cells) < _PADDING).view(np.uint8), np.ones((5, 5), np.uint8)) > 0
    if np.count_nonzero(bare & imaged) <= _LEAST_GROUND * np.count_nonzero(imaged):
        return False
    least, most = np.percentile(cells[bare], [5, 95], axis=0)
    others = cells[imaged & ~bare]
    brighter = np.count_nonzero((others > most + _LEAST_POOL_DEPTH).any(axis=1))
    darker = np.count_nonzero((others < least - _LEAST_POOL_DEPTH).any(axis=1))
    return bool(darker > 20 * brighter or (imaged.all() and not brighter))


def _darkest(pixels: Image) -> Image:
    return np.asarray(np.minimum.reduce(cv2.split(pixels)), np.uint8)


def _brightest(pixels: Image) -> Image:
    return np.asarray(np.maximum.reduce(cv2.split(pixels)), np.uint8)


def _is_neutral(colours: Image) -> NDArray[np.bool_]:
    """Tell which colours of a list are too bright and too faint for eosin."""
    red, green, blue = colours.T.astype(np.int16)
    lowest, highest = np.minimum.reduce([red, green, blue]), np.maximum.reduce([red, green, blue])
    pink = np.minimum(red, blue) - green
    return np.asarray((lowest >= _DARKEST_PLAIN) & (highest - lowest <= _MOST_TINT) & (pink <= _MOST_PINK))


def _neutral_glass(pixels: Image) -> _Colours | None:
    """Glass of the usual colours need only be plain from one pixel to the next."""
    step = max(1, round((pixels.size / 3 / _SAMPLED_PIXELS) ** 0.5))
    sample, beside = (pixels[::step, start : pixels.shape[1] - 1 + start : step].reshape(-1, 3) for start in (0, 1))
    plain = _is_neutral(sample) & (np.abs(sample.astype(np.int16) - beside) <= _MOST_GRAIN).all(axis=1)
    plain &= (sample < 255).any(axis=1)  # Unscanned areas read as pure white.
    return _commonest_but_pools(sample[plain]) if np.count_nonzero(plain) > _LEAST_GLASS * len(sample) else None


def _tinted_glass(pixels: Image, cells: Image, flat: NDArray[np.bool_], bare: NDArray[np.bool_]) -> _Colours | None:
    """Glass of a stain's colour must be flatter than tissue ever is, and the brightest thing: a stain only absorbs."""
    colours = cells[bare]
    tinted = colours[~_is_neutral(colours)]
    if len(tinted) <= max(_LEAST_GLASS * bare.size, len(colours) / 2):
        return None
    usual = np.asarray(np.median(colours, axis=0))
    border = np.concatenate([*cells[[0, -1]], *cells.swapaxes(0, 1)[[0, -1]]])
    if (np.abs(border - usual) <= _LEAST_POOL_DEPTH).all(axis=1).mean() > _SURROUNDING:
        return usual
    darkest_channel = usual.argmin()
    brighter = cells[..., darkest_channel] > np.percentile(tinted[:, darkest_channel], 95) + _LEAST_POOL_TINT
    if _is_padded(pixels):
        brighter &= _darkest(cells) < _PADDING
    # Mountant may tint all that is under the coverslip, and leave cleaner glass beside it.
    is_mild = _MOST_PINK < min(usual[0], usual[2]) - usual[1] <= _MILD_PINK
    cleaner = np.count_nonzero(brighter & flat) > len(colours) / 20 and not is_mild
    return None if cleaner or np.count_nonzero(brighter) > len(colours) / 2 else usual


def _is_padded(pixels: Image) -> bool:
    """Tell whether the white is what was never scanned, whose edges follow rows and columns, and so is no glass."""
    white = cv2.medianBlur((_darkest(pixels) >= _PADDING).view(np.uint8), 5)
    edge = cv2.morphologyEx(white, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    line = np.ones((1, _SHORTEST_SIDE_PX), np.uint8)
    straight = cv2.max(cv2.morphologyEx(edge, cv2.MORPH_OPEN, line), cv2.morphologyEx(edge, cv2.MORPH_OPEN, line.T))
    return bool(np.count_nonzero(straight) > np.count_nonzero(edge) / 2)


def _commonest_but_pools(plain: Image) -> _Colours:
    """Return the commonest colour, unless that is a pool of mucin or counterstain, darker and bluer than the glass."""
    usual = np.median(plain, axis=0)
    brighter = plain[(plain[:, :2] >= usual[:2] + _LEAST_POOL_DEPTH).all(axis=1) & (plain.min(axis=1) < _PADDING)]
    if len(brighter) > len(plain) / 20:
        glass = np.median(brighter, axis=0)
        red, green, blue = glass - usual
        if min(red, green) - blue > _LEAST_POOL_TINT:
            return np.asarray(glass, np.float64)
    return np.asarray(usual, np.float64)


def _drifting_glass(cells: Image, bare: NDArray[np.bool_], glass: _Colours) -> Image | None:
    """Return each cell's glass, where its tint changes across the scan as a quadratic surface does, and no pool."""
    enough = _LEAST_FITTED * np.count_nonzero(_darkest(cells) < _PADDING)
    if np.count_nonzero(bare) <= enough:
        return None
    step = 1 + np.count_nonzero(bare) // _FITTED_CELLS
    at = tuple(along[::step] for along in np.nonzero(bare))
    places, colours = _terms(np.divide(np.transpose(at), bare.shape)), cells[at]
    pieces = np.asarray(cv2.connectedComponents(bare.view(np.uint8), connectivity=4)[1], np.int32)[at]
    chosen = pieces == np.bincount(pieces).argmax()
    for _ in range(_REFITS):  # From the largest piece, take in the glass that tissue cuts off from it.
        weights = np.linalg.lstsq(places[chosen], colours[chosen])[0]
        misfit = np.ptp(places @ weights - colours, axis=1)
        chosen |= misfit <= _MOST_MISFIT
    fitted = places[chosen] @ weights
    least, most = fitted.min(axis=0), fitted.max(axis=0)
    fits = len(fitted) * step > enough and np.percentile(misfit[chosen], 90) <= _MOST_MISFIT
    tints = np.percentile(fitted - fitted[:, [1]], [5, 95], axis=0)  # The rest may be the palest of fat.
    drifts = np.ptp(tints, axis=0).max() > _LEAST_DRIFT
    if not (fits and drifts and np.allclose(glass.clip(least, most), glass, atol=_MOST_MISFIT)):
        return None
    everywhere = _terms(np.dstack(tuple(np.indices(bare.shape))) / bare.shape) @ weights
    return np.asarray(everywhere.clip(least, most).clip(1, 255).round(), np.uint8)


def _terms(places: _Colours) -> _Colours:
    y, x = np.moveaxis(places, -1, 0)
    return np.stack([np.ones_like(x), x, y, x * x, x * y, y * y], axis=-1)
