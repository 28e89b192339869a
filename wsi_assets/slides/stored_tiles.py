"""Read the finest level of an Aperio or plain tiled TIFF straight from its tiles, decoding each of them once.

OpenSlide gives the same pixels. But it spends long on painting them, and on a wide slide it has forgotten a tile by the
time that the next row of patches needs the rest of it.
"""

import os
import struct
from collections.abc import Callable
from functools import cache, lru_cache, partial
from itertools import product
from pathlib import Path
from typing import BinaryIO

import cv2
import imagecodecs
import numpy as np
import simplejpeg
import tifffile
from numpy.typing import NDArray
from tifffile import COMPRESSION

from wsi_assets.slides.slide import MALFORMED, Pixels

_Int16s = NDArray[np.int16]
_SIZES, _QUANTISATION, _COMPONENT_QUANTISATION, _TILE_PART = 0xFF51, 0xFF5C, 0xFF5D, 0xFF90
_DATA_START = b"\xff\x93"
_GUARD_BIT, _STYLE_MASK, _EXPONENT_STEP = 0x20, 0x1F, 0x08
_REACH = 728
"""More than any 9-bit chroma puts between two channels."""
_CACHE_BYTES = 32 << 20
_WAITING_ROWS = 8
_JPEG_2000_SIZE_AT = 8
_JPEG_START = b"\xff\xd8"
_STORED_AS_RGB = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"
"""Aperio says so only in the TIFF's tags, and a JPEG decoder would assume YCbCr."""


class StoredTiles:
    """Opening and reading raise ValueError for whatever should be left to OpenSlide."""

    def __init__(self, path: Path) -> None:
        with tifffile.TiffFile(path) as tiff:
            page = tiff.pages.first
        if not page.is_tiled or page.shape[2:] != (3,):
            raise ValueError("It is not made of colour tiles.")
        self._height, self._width = page.shape[:2]
        self._tile_height, self._tile_width = page.tilelength, page.tilewidth
        row, column = divmod(int(np.argmax(page.databytecounts)), page.chunked[1])
        self.busiest_corner = column * page.tilewidth, row * page.tilelength
        """Of the tile with the most detail."""
        self._file = path.open("rb")
        most_recent = _CACHE_BYTES // (3 * page.tilelength * page.tilewidth)
        self._tile = _cached(partial(_read_tile, self._file, page), most_recent)

    def read(self, x: int, y: int, width_px: int, height_px: int) -> Pixels:
        if min(x, y, self._width - x - width_px, self._height - y - height_px) < 0:
            raise ValueError("It overhangs the image.")
        region = np.empty((height_px, width_px, 3), np.uint8)
        tops = range(y - y % self._tile_height, y + height_px, self._tile_height)
        lefts = range(x - x % self._tile_width, x + width_px, self._tile_width)
        for top, left in product(tops, lefts):
            goes_on_below = top + self._tile_height > y + height_px
            tile = self._tile(top // self._tile_height, left // self._tile_width, goes_on_below)
            seen = tile[max(y - top, 0) : y + height_px - top, max(x - left, 0) : x + width_px - left]
            region[max(top - y, 0) :, max(left - x, 0) :][: seen.shape[0], : seen.shape[1]] = seen
        return region

    def close(self) -> None:
        self._file.close()


def _cached(read_tile: Callable[[int, int], Pixels], most_recent: int) -> Callable[[int, int, bool], Pixels]:
    """Keep recent tiles, and those whose lower part is unread until the next row of patches comes for them."""
    waiting: Callable[[int], dict[int, Pixels]] = lru_cache(_WAITING_ROWS)(lambda _row: {})

    @lru_cache(most_recent)
    def recent(row: int, column: int) -> Pixels:
        kept = waiting(row).pop(column, None)
        return read_tile(row, column) if kept is None else kept

    def tile_at(row: int, column: int, goes_on_below: bool) -> Pixels:
        tile = recent(row, column)
        if goes_on_below:
            waiting(row)[column] = tile
        return tile

    return tile_at


def _read_tile(file: BinaryIO, page: tifffile.TiffPage, row: int, column: int) -> Pixels:
    index = row * page.chunked[1] + column
    try:
        tile = _decode(os.pread(file.fileno(), page.databytecounts[index], page.dataoffsets[index]), page)
    except (*MALFORMED, imagecodecs.Jpeg2kError, NotImplementedError) as error:
        raise ValueError("It is missing or damaged.") from error
    if tile.shape != (page.tilelength, page.tilewidth, 3) or tile.dtype != np.uint8:
        raise ValueError("It is no whole tile.")
    return tile


def _decode(stored: bytes, page: tifffile.TiffPage) -> Pixels:
    """Always at full size. Leaving out the finest wavelets would be quicker from 40x, but gives other features."""
    if page.compression == COMPRESSION.JPEG and stored.startswith(_JPEG_START):
        colours = _STORED_AS_RGB if page.photometric == tifffile.PHOTOMETRIC.RGB else b""
        whole = _JPEG_START + colours + (page.jpegtables or b"")[2:-2] + stored[2:]
        return np.asarray(simplejpeg.decode_jpeg(whole, strict=True))  # Other decoders fill in what is damaged.
    if page.compression not in (COMPRESSION.APERIO_JP2000_RGB, COMPRESSION.APERIO_JP2000_YCBC):
        raise ValueError("It is neither JPEG nor JPEG 2000.")
    if struct.unpack_from(">II", stored, _JPEG_2000_SIZE_AT) != (page.tilewidth, page.tilelength):
        raise ValueError("It states another size, and a damaged one could take all memory.")
    if page.compression == COMPRESSION.APERIO_JP2000_YCBC:
        return _decode_ycbcr(stored)
    return imagecodecs.jpeg2k_decode(stored)  # Pillow's decoder would hold up every other thread.


def _decode_ycbcr(codestream: bytes) -> Pixels:
    """Decode Aperio's JPEG 2000 in YCbCr with halved chroma (compression 33003), or raise ValueError for another kind.

    imagecodecs turns it into RGB unasked, and truncates where OpenSlide rounds. Features would show that. So it is
    decoded with a spare bit, lest any colour be clipped, and a table then exchanges one conversion for the other.
    """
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
def _exchange() -> _Int16s:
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


def _place(red: _Int16s, green: _Int16s, blue: _Int16s) -> tuple[_Int16s, _Int16s]:
    """The differences between channels depend on the chroma alone."""
    return red - green + _REACH, blue - green + _REACH
