"""Read the finest level of an Aperio or plain tiled TIFF straight from its tiles, decoding each of them once.

OpenSlide gives the same pixels. But it spends long on painting them, and on a wide slide it has forgotten a tile by the
time that the next row of patches needs the rest of it.
"""

import struct
import threading
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import product
from pathlib import Path
from typing import BinaryIO

import imagecodecs
import numpy as np
import simplejpeg
import tifffile

from wsi_assets.slides.aperio_ycbcr import decode_ycbcr
from wsi_assets.slides.damage import MALFORMED
from wsi_assets.slides.slide import Pixels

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
        decode, self._file = _decoder(page), path.open("rb")
        self._tile = _cached(
            _tile_reader(self._file, page, decode), _CACHE_BYTES // (3 * page.tilelength * page.tilewidth)
        )

    def read(self, x: int, y: int, width_px: int, height_px: int) -> Pixels:
        if min(x, y, self._width - x - width_px, self._height - y - height_px) < 0:
            raise ValueError("It overhangs the image.")
        region = np.empty((height_px, width_px, 3), np.uint8)
        tops = range(y - y % self._tile_height, y + height_px, self._tile_height)
        lefts = range(x - x % self._tile_width, x + width_px, self._tile_width)
        for top, left in product(tops, lefts):
            tile = self._tile(
                top // self._tile_height, left // self._tile_width, top + self._tile_height > y + height_px
            )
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


def _tile_reader(
    file: BinaryIO, page: tifffile.TiffPage, decode: Callable[[bytes], Pixels]
) -> Callable[[int, int], Pixels]:
    across, lock = page.chunked[1], threading.Lock()

    def read_tile(row: int, column: int) -> Pixels:
        try:
            with lock:
                file.seek(page.dataoffsets[row * across + column])
                stored = file.read(page.databytecounts[row * across + column])
            tile = decode(stored)
        except (*MALFORMED, imagecodecs.Jpeg2kError, NotImplementedError) as error:
            raise ValueError("It is missing or damaged.") from error
        if tile.shape != (page.tilelength, page.tilewidth, 3) or tile.dtype != np.uint8:
            raise ValueError("It is no whole tile.")
        return tile

    return read_tile


def _decoder(page: tifffile.TiffPage) -> Callable[[bytes], Pixels]:
    match page.compression:
        case tifffile.COMPRESSION.JPEG:
            colours = _STORED_AS_RGB if page.photometric == tifffile.PHOTOMETRIC.RGB else b""
            return partial(_decode_jpeg, colours + (page.jpegtables or b"")[2:-2])
        case tifffile.COMPRESSION.APERIO_JP2000_RGB:  # Pillow's decoder would hold up every other thread.
            return partial(_decode_jpeg_2000, imagecodecs.jpeg2k_decode, page)
        case tifffile.COMPRESSION.APERIO_JP2000_YCBC:
            return partial(_decode_jpeg_2000, decode_ycbcr, page)
    raise ValueError("Its tiles are neither JPEG nor JPEG 2000.")


def _decode_jpeg(header: bytes, stored: bytes) -> Pixels:
    if not stored.startswith(_JPEG_START):
        raise ValueError("It is no JPEG.")
    # Other decoders fill in what is damaged. A strict one raises.
    tile: Pixels = simplejpeg.decode_jpeg(_JPEG_START + header + stored[2:], strict=True)
    return tile


def _decode_jpeg_2000(decode: Callable[[bytes], Pixels], page: tifffile.TiffPage, stored: bytes) -> Pixels:
    """Always at full size. Leaving out the finest wavelets would be quicker from 40x, but gives other features."""
    if struct.unpack_from(">II", stored, _JPEG_2000_SIZE_AT) != (page.tilewidth, page.tilelength):
        raise ValueError("It states another size, and a damaged one could take all memory.")
    return decode(stored)
