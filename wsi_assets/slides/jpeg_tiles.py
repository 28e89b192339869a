"""Read the finest level of an Aperio or plain tiled TIFF straight from its JPEG tiles.

OpenSlide gives the same pixels, but spends several times longer on painting them than on decoding them.
"""

import threading
from collections.abc import Callable
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import BinaryIO

import numpy as np
import simplejpeg
import tifffile

from wsi_assets.slides.slide import Pixels

_CACHE_BYTES = 32 << 20
_START = b"\xff\xd8"
_STORED_AS_RGB = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"
"""Aperio says so only in the TIFF's tags, and a JPEG decoder would assume YCbCr."""


class JpegTiles:
    """Opening and reading raise ValueError for whatever should be left to OpenSlide."""

    def __init__(self, path: Path) -> None:
        with tifffile.TiffFile(path) as tiff:
            page = tiff.pages.first
        if not page.is_tiled or page.compression != tifffile.COMPRESSION.JPEG or page.shape[2:] != (3,):
            raise ValueError("It is not made of JPEG tiles.")
        self._height, self._width = page.shape[:2]
        self._tile_height, self._tile_width = page.tilelength, page.tilewidth
        self._across = -(-self._width // page.tilewidth)
        row, column = divmod(int(np.argmax(page.databytecounts)), self._across)
        self.busiest_corner = column * page.tilewidth, row * page.tilelength
        """Of the tile with the most detail."""
        self._file = path.open("rb")
        self._tile = _cached_decoder(self._file, page)

    def read(self, x: int, y: int, width_px: int, height_px: int) -> Pixels:
        if min(x, y, self._width - x - width_px, self._height - y - height_px) < 0:
            raise ValueError("It overhangs the image.")
        region = np.empty((height_px, width_px, 3), np.uint8)
        tops = range(y - y % self._tile_height, y + height_px, self._tile_height)
        lefts = range(x - x % self._tile_width, x + width_px, self._tile_width)
        for top, left in product(tops, lefts):
            tile = self._tile(top // self._tile_height * self._across + left // self._tile_width)
            seen = tile[max(y - top, 0) : y + height_px - top, max(x - left, 0) : x + width_px - left]
            region[max(top - y, 0) :, max(left - x, 0) :][: seen.shape[0], : seen.shape[1]] = seen
        return region

    def close(self) -> None:
        self._file.close()


def _cached_decoder(file: BinaryIO, page: tifffile.TiffPage) -> Callable[[int], Pixels]:
    colours = _STORED_AS_RGB if page.photometric == tifffile.PHOTOMETRIC.RGB else b""
    header, lock = _START + colours + (page.jpegtables or b"")[2:-2], threading.Lock()

    @lru_cache(_CACHE_BYTES // (3 * page.tilelength * page.tilewidth))
    def decode(index: int) -> Pixels:
        with lock:
            file.seek(page.dataoffsets[index])
            stored = file.read(page.databytecounts[index])
        # Other decoders fill in what is damaged. A strict one raises.
        tile: Pixels = simplejpeg.decode_jpeg(header + stored[2:], strict=True)
        if not stored.startswith(_START) or tile.shape != (page.tilelength, page.tilewidth, 3):
            raise ValueError("It is no whole tile.")
        return tile

    return decode
