"""Decode a tile of Aperio's JPEG 2000 in YCbCr with halved chroma (compression 33003), to exactly OpenSlide's pixels.

imagecodecs turns such a tile into RGB unasked, and truncates where OpenSlide rounds. Features would show that. So the
tile is decoded with a spare bit, lest any colour be clipped, and a table then exchanges one conversion for the other.
"""

import struct
from functools import cache

import cv2
import imagecodecs
import numpy as np
from numpy.typing import NDArray

from wsi_assets.slides.slide import Pixels

Samples = NDArray[np.int16]
_SIZES, _QUANTISATION, _COMPONENT_QUANTISATION, _TILE_PART = 0xFF51, 0xFF5C, 0xFF5D, 0xFF90
_DATA_START = b"\xff\x93"
_GUARD_BIT, _STYLE_MASK, _EXPONENT_STEP = 0x20, 0x1F, 0x08
_REACH = 728
"""More than any 9-bit chroma puts between two channels."""


def decode_ycbcr(codestream: bytes) -> Pixels:
    """Raise ValueError for a tile of any other kind."""
    truncated = imagecodecs.jpeg2k_decode(_with_spare_bit(codestream), planar=True).view(np.int16)
    if truncated.min() == 0 or truncated.max() == 511:
        raise ValueError("Its colours lie far outside RGB.")
    places = cv2.merge(_place(*truncated))
    to_luma, *to_rgb = cv2.split(cv2.remap(_exchange(), places, None, cv2.INTER_NEAREST))
    luma = (truncated[1] + to_luma).clip(0, 255)
    return np.asarray(cv2.merge([(luma + chroma).clip(0, 255).astype(np.uint8) for chroma in to_rgb]), np.uint8)


def _with_spare_bit(codestream: bytes) -> bytearray:
    """Declare 9 bits for 8 in the header (ITU-T T.800, annex A), so that every sample comes out 128 higher."""
    edited, at = bytearray(codestream), 2
    while True:
        marker, length = struct.unpack_from(">HH", edited, at)
        body, at = at + 4, at + 2 + length
        if marker == _SIZES:
            depths, steps_across = slice(body + 36, at, 3), slice(body + 37, at, 3)
            if list(edited[depths]) != [7, 7, 7] or list(edited[steps_across]) != [1, 2, 2]:
                raise ValueError("It is not of 8 bits with halved chroma.")
            edited[depths] = [8, 8, 8]
        elif marker in (_QUANTISATION, _COMPONENT_QUANTISATION):
            style = body + (marker == _COMPONENT_QUANTISATION)
            if edited[style] & _STYLE_MASK:
                # Steps are stated as shares of the range, and their exponents and the guard bits add up to the planes.
                edited[style] -= _GUARD_BIT
                edited[style + 1 : at : 2] = [high + _EXPONENT_STEP for high in edited[style + 1 : at : 2]]
        elif marker == _TILE_PART:
            if not edited.startswith(_DATA_START, at):
                raise ValueError("It has a second header.")
            return edited


@cache
def _exchange() -> Samples:
    """Return at each `_place` what takes the truncated green to luma, and luma to JFIF's red, green and blue.

    No two chromas have the same place. Those beyond 8 bits are clipped, as they are without the spare bit.
    """
    cb, cr = np.mgrid[-256:256, -256:256].reshape(2, -1)
    red, green, blue = np.trunc([1.402 * cr, -(0.344 * cb + 0.714 * cr), 1.772 * cb]).astype(np.int16)
    cb, cr = cb.clip(-128, 127), cr.clip(-128, 127)
    in_fixed_point = np.round(-0.34414 * cb * 2**16) + np.round(-0.71414 * cr * 2**16)
    rounded = np.round(1.402 * cr), np.floor(in_fixed_point / 2**16 + 0.5), np.round(1.772 * cb)
    table, (x, y) = np.zeros((2 * _REACH, 2 * _REACH, 4), np.int16), _place(red, green, blue)
    table[y, x] = np.column_stack([-green - 128, *rounded])
    return table


def _place(red: Samples, green: Samples, blue: Samples) -> tuple[Samples, Samples]:
    """The differences between channels depend on the chroma alone."""
    return red - green + _REACH, blue - green + _REACH
