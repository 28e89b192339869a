"""Scanners' formats as OpenSlide gives them, and a quicker way to the same pixels for the commonest."""

import os
import re
import struct
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import BinaryIO

import cv2
import imagecodecs
import numpy as np
import openslide
import simplejpeg
import tifffile
from numpy.typing import NDArray
from PIL import Image
from tifffile import COMPRESSION

from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.slides.arrays import DYES, not_brightfield
from wsi_assets.slides.resolution import described_scale, positive, tagged_or_described, two_resolutions
from wsi_assets.slides.slide import MALFORMED, Box, Pixels, Scale, StoredPyramid, from_tiles, unknown_kind, unreadable
from wsi_assets.slides.tiffs import file_scale, has_empty_tiles, is_whole_tiff, ndpi_filter

_NOT_DAMAGE = re.compile(
    r"JPEG ?XR|not supported|Unsupported (?!or missing)|Unrecognized (subblock dimension|image format)"
    r"|Bad direction attribute|Unexpected tile join|(Can't|Couldn't) find main image|Cannot handle ImageDepth"
    r"|Slide contains unexpected image|Attribute \w+ value|Expected one WSI image|Expected 3 image components"
    r"|Tile size mismatch|origin not divisible|must be (36|RGB)",
    re.IGNORECASE,
)
"""What OpenSlide says of a sound file that it has no code for."""
_SCALE_PROPERTIES = ("mpp-x", "mpp-y", "objective-power")
_NOMINAL_POWERS = {"aperio", "hamamatsu"}
_PLAINLY_TILED = {"aperio", "generic-tiff"}
_COMPARED_PX = 64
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


class OpenSlideFile(StoredPyramid):
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._slide = openslide.OpenSlide(path)
        except openslide.OpenSlideError as error:
            if isinstance(error, openslide.OpenSlideUnsupportedFormatError) and is_whole_tiff(path):
                raise unknown_kind("It is a TIFF of a layout that OpenSlide does not know") from error
            raise _refusal(error, "OpenSlide cannot open it") from error
        stated = self._slide.properties
        self._vendor = vendor = stated["openslide.vendor"]
        dye = ndpi_filter(path) if vendor == "hamamatsu" else stated.get("aperio.Dye", "")
        if DYES.search(dye) or "FLUORESCENCE" in stated.get("mirax.GENERAL.SLIDE_TYPE", ""):
            raise not_brightfield()
        canvas = Box(0, 0, *self._slide.dimensions)
        bounds = Box(*(int(stated.get(f"openslide.bounds-{name}", whole)) for name, whole in canvas._asdict().items()))
        x_mpp, y_mpp, power = (positive(stated.get(f"openslide.{key}")) for key in _SCALE_PROPERTIES)
        scale = Scale(x_mpp, y_mpp, power, is_nominal=vendor in _NOMINAL_POWERS)
        described = described_scale(stated.get("tiff.ImageDescription", ""), positive(stated.get("tiff.XResolution")))
        if vendor in _PLAINLY_TILED:
            scale = tagged_or_described(scale, described)
        super().__init__(bounds, self._slide.level_downsamples, scale)
        self.level_sizes = self._slide.level_dimensions
        # `color_profile` would raise for a damaged one, which is only a doubt.
        self.icc_profile = self._slide.read_region((0, 0), 0, (0, 0)).info.get("icc_profile")
        if vendor == "generic-tiff":
            self.doubts |= two_resolutions(("tags", scale.mpp), ("description", described.x_mpp))
        elif vendor == "aperio":
            self.doubts |= two_resolutions(("description", scale.mpp), ("tags", file_scale(path)[0].x_mpp))
        self._tiles = self._faithful_tiles() if vendor in _PLAINLY_TILED else None

    def read(self, x: int, y: int, *, level: int, width_px: int, height_px: int) -> Pixels:
        if self._tiles and level == 0:
            with suppress(ValueError):
                return self._tiles.read(x, y, width_px, height_px)
        return self._painted(x, y, level, width_px, height_px)

    def close(self) -> None:
        self._slide.close()
        super().close()

    def _faithful_tiles(self) -> "StoredTiles | None":
        """Take the quicker reader only where it is seen to give OpenSlide's pixels."""
        with suppress(*MALFORMED):
            tiles = StoredTiles(self.open_files.enter_context(self._path.open("rb")))
            corner, size = tiles.busiest_corner, (_COMPARED_PX, _COMPARED_PX)
            if np.array_equal(tiles.read(*corner, *size), self._painted(*corner, 0, *size)):
                return tiles
        return None

    def _painted(self, x: int, y: int, level: int, width_px: int, height_px: int) -> Pixels:
        try:
            region = self._slide.read_region((x, y), level, (width_px, height_px))
        except openslide.OpenSlideError as error:
            with suppress(openslide.OpenSlideError):  # A handle that has failed once fails for every other tile too.
                self._slide = openslide.OpenSlide(self._path)
            if self._vendor == "ventana" and has_empty_tiles(self._path):  # As a DP 200 writes them.
                raise unknown_kind("It is a Ventana scan with empty tiles") from error
            raise _refusal(error, f"It is damaged near ({x}, {y})") from error
        rgba = np.asarray(region)
        if rgba[..., 3].min() < 255:  # Dropping alpha would turn unscanned glass black.
            rgba = np.asarray(Image.alpha_composite(Image.new("RGBA", region.size, "white"), region))
        return np.asarray(cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB), np.uint8)


def _refusal(error: openslide.OpenSlideError, fault: str) -> UnusableSlideError:
    if _NOT_DAMAGE.search(str(error)):
        return unknown_kind(f"It is of a kind that OpenSlide does not know ({error})")
    return unreadable(f"{fault}: {error}")


def if_supported(path: Path, open_files: ExitStack) -> StoredPyramid | None:
    """Return None for a sound file that another reader may know."""
    try:
        return open_files.enter_context(OpenSlideFile(path))
    except UnusableSlideError as error:
        if error.status != Status.UNSUPPORTED:
            raise
        return None


class StoredTiles:
    """The finest level of an Aperio or plain TIFF, straight from its tiles. ValueError leaves a thing to OpenSlide.

    That spends long on painting tiles, and on a wide slide has forgotten one before the next row of patches needs it.
    """

    def __init__(self, file: BinaryIO) -> None:
        with tifffile.TiffFile(file.name) as tiff:  # Given `file`, it would keep that open until garbage is collected.
            self._page = page = tiff.pages.first
        if not page.is_tiled or page.shape[2:] != (3,):
            raise ValueError("It is not made of colour tiles.")
        row, column = divmod(int(np.argmax(page.databytecounts)), page.chunked[1])
        self.busiest_corner = column * page.tilewidth, row * page.tilelength
        """Of the tile with the most detail."""
        self._waiting: Callable[[int], dict[int, Pixels]] = lru_cache(_WAITING_ROWS)(lambda _row: {})
        """By row and column, the tiles whose lower part is unread, until the next row of patches comes for them."""
        most_recent = _CACHE_BYTES // (3 * page.tilelength * page.tilewidth)
        self._recent = lru_cache(most_recent)(partial(_read_tile, file, page, self._waiting))

    def read(self, x: int, y: int, width_px: int, height_px: int) -> Pixels:
        page = self._page
        if min(x, y, page.imagewidth - x - width_px, page.imagelength - y - height_px) < 0:
            raise ValueError("It overhangs the image.")

        def tile_at(row: int, column: int) -> Pixels:
            tile = self._recent(row, column)
            if (row + 1) * page.tilelength > y + height_px:
                self._waiting(row)[column] = tile
            return tile

        return from_tiles(np.empty((height_px, width_px, 3), np.uint8), x, y, page.chunks[:2], tile_at)


def _read_tile(
    file: BinaryIO, page: tifffile.TiffPage, waiting: Callable[[int], dict[int, Pixels]], row: int, column: int
) -> Pixels:
    tile, index = waiting(row).pop(column, None), row * page.chunked[1] + column
    if tile is not None:
        return tile
    try:
        tile = _decode(os.pread(file.fileno(), page.databytecounts[index], page.dataoffsets[index]), page)
    except (*MALFORMED, imagecodecs.Jpeg2kError, NotImplementedError) as error:
        raise ValueError("It is missing or damaged.") from error
    if tile.shape != page.chunks or tile.dtype != np.uint8:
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
