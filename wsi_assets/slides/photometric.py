"""Turn a TIFF's samples into grey or RGB, as its tags say that they are meant."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from wsi_assets.slides.slide import unsupported

_Samples = NDArray[Any]
_JPEG = {COMPRESSION.OJPEG, COMPRESSION.JPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY}
_AS_STORED = {PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB}
KNOWN = _AS_STORED | {PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.PALETTE, PHOTOMETRIC.YCBCR, PHOTOMETRIC.SEPARATED}
_ALPHAS = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_LUMA = (299, 1000, 587, 1000, 114, 1000)


def is_as_stored(page: tifffile.TiffPage) -> bool:
    """Tell whether tifffile gives its samples as grey or RGB already. The decoders of JPEG undo YCbCr themselves."""
    is_undone = (page.compression in _JPEG and page.axes == "YXS") or page.compression == COMPRESSION.APERIO_JP2000_YCBC
    is_plain = page.photometric in _AS_STORED or (page.photometric == PHOTOMETRIC.YCBCR and is_undone)
    return is_plain and not any(kind in _ALPHAS for kind in page.extrasamples) and page.bitspersample >= 8


def converter(page: tifffile.TiffPage) -> Callable[[_Samples, int], _Samples]:
    """Return what takes rows, columns and samples, and the value of white, to grey or RGB on white glass."""
    if page.photometric not in KNOWN:
        raise unsupported(f"Its colours are stored as {getattr(page.photometric, 'name', page.photometric)}")
    own = page.samplesperpixel - len(page.extrasamples)
    alpha = next((kind for kind in page.extrasamples if kind in _ALPHAS), None)
    palette = page.colormap if page.photometric == PHOTOMETRIC.PALETTE else None

    def convert(stored: _Samples, white: int) -> _Samples:
        shares = stored / np.float32(min(white, 2**page.bitspersample - 1))
        colours = shares[..., :own] if page.extrasamples else shares
        if palette is not None and colours.shape[2] == 1:  # Each of several channels may have one, only for display.
            colours = palette.T[stored[..., 0]] / (65535 if palette.max() > 255 else 255)
        elif page.photometric == PHOTOMETRIC.MINISWHITE:
            colours = 1 - colours
        elif page.photometric == PHOTOMETRIC.SEPARATED:
            colours = (1 - colours[..., :3]) * (1 - colours[..., 3:4])
        elif page.photometric == PHOTOMETRIC.YCBCR:
            colours = _from_ycbcr(stored[..., :3], white, page)
        if alpha:
            opacity = shares[..., own + page.extrasamples.index(alpha), None].clip(max=1)
            colours = colours * (1 if alpha == EXTRASAMPLE.ASSOCALPHA else opacity) + 1 - opacity
        return np.asarray((colours.clip(0, 1) * white).round(), stored.dtype)

    return convert


def unscanned(page: tifffile.TiffPage, white: int) -> int:
    """Return the sample that an absent tile is to have."""
    if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
        return int(page.colormap.min(axis=0).argmax())
    return 0 if page.photometric in (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.SEPARATED) else white


def _from_ycbcr(stored: _Samples, white: int, page: tifffile.TiffPage) -> _Samples:
    """By section 21 of TIFF 6.0."""
    middle = (white + 1) // 2
    full_range = (0, 1, white, 1, middle, 1, white, 1, middle, 1, white, 1)
    zero, full = _fractions(page.tags.valueof("ReferenceBlackWhite", full_range)).reshape(3, 2).T
    of_red, of_green, of_blue = _fractions(page.tags.valueof("YCbCrCoefficients", _LUMA))
    luma, cb, cr = np.moveaxis((stored - zero) / (full - zero) * (white, middle - 1, middle - 1) / white, -1, 0)
    red, blue = luma + cr * (2 - 2 * of_red), luma + cb * (2 - 2 * of_blue)
    rgb = np.dstack([red, (luma - of_red * red - of_blue * blue) / of_green, blue])
    rgb[(stored == white).all(axis=-1)] = 1  # No colour has these samples, but an absent tile does.
    return rgb


def _fractions(rationals: tuple[int, ...]) -> _Samples:
    return np.divide(rationals[::2], rationals[1::2])
