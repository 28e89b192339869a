"""A slide as square tiles, read on demand. Those of shrink 1 are its own pixels, and each level halves the last."""

import math
import weakref
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from wsi_assets.errors import StudyError, WsiAssetsError
from wsi_assets.slides.slide import Box, Pixels, Slide
from wsi_assets.stages.sources import SourceFile, staged

TILE_PX = 256
_OPEN_SLIDES, _KEPT_TILES = 3, 512
_MOST_SHRINK_IN_ONE_READ = 2.1


class Tile(NamedTuple):
    """One square of the pyramid. The grid starts at the level-0 origin, even where the scanned area does not."""

    level: int
    column: int
    row: int

    @property
    def shrink(self) -> int:
        return 1 << self.level

    @property
    def box(self) -> Box:
        side = TILE_PX * self.shrink
        return Box(self.column * side, self.row * side, side, side)

    def part_within(self, bounds: Box) -> tuple[slice, slice]:
        """Return its rows and columns that hold anything of the bounds."""

        def span(start: int, length: int, own: int) -> slice:
            first, last = (start - own) // self.shrink, math.ceil((start + length - own) / self.shrink)
            return slice(*np.clip((first, last), 0, TILE_PX).tolist())

        return span(bounds.y, bounds.height, self.box.y), span(bounds.x, bounds.width, self.box.x)


@dataclass(frozen=True)
class SlideLayer:
    file: SourceFile

    @property
    def version(self) -> str:
        return self.file.fingerprint

    def tile(self, tile: Tile) -> Pixels:
        return _tile(self.file, tile)


def coarsest_level(bounds: Box) -> int:
    """Return the level at which the slide is no larger than a tile."""
    return max(0, math.ceil(math.log2(max(bounds.width, bounds.height) / TILE_PX)))


class HeldSlide:
    """An open slide that closes once nothing refers to this. A reader may still hold it after it has left the cache."""

    def __init__(self, slide: Slide) -> None:
        self.slide = slide
        weakref.finalize(self, slide.close)


def require_as_last_read(file: SourceFile) -> None:
    try:
        file.require_unchanged()
    except WsiAssetsError:
        raise StudyError("Its file has changed since the study last read it. Run `wsi-assets run`.") from None


def opened(file: SourceFile) -> HeldSlide:
    """Return the open slide, after checking each time that its file is still there and has not been replaced."""
    if not file.is_reachable():
        raise WsiAssetsError(f"Its file, {file.address}, is unreachable.")
    require_as_last_read(file)
    return _held(file)


@lru_cache(_OPEN_SLIDES)
def _held(file: SourceFile) -> HeldSlide:
    with staged([file]):
        return HeldSlide(file.open())


@lru_cache(_KEPT_TILES)
def _tile(file: SourceFile, tile: Tile) -> Pixels:
    slide = (_kept_open := opened(file)).slide
    if tile.level > coarsest_level(slide.bounds):
        raise WsiAssetsError(f"The slide has no level {tile.level}.")
    pixels = np.full((TILE_PX, TILE_PX, 3), 255, np.uint8)
    if pixels[scanned := tile.part_within(slide.bounds)].size:
        pixels[scanned] = _read(file, slide, tile)[scanned]
    return pixels


def _read(file: SourceFile, slide: Slide, tile: Tile) -> Pixels:
    """Where the file has no level near enough, a tile is made of four finer ones, so that memory stays bounded."""
    level = slide.level_for(tile.shrink)
    if (ratio := tile.shrink / slide.downsamples[level]) > _MOST_SHRINK_IN_ONE_READ:
        finer = [[Tile(tile.level - 1, 2 * tile.column + x, 2 * tile.row + y) for x in (0, 1)] for y in (0, 1)]
        region = np.vstack([np.hstack([_tile(file, one) for one in row]) for row in finer])
    else:
        with staged([file]):
            side_px = round(TILE_PX * ratio)
            region = slide.read(tile.box.x, tile.box.y, level=level, width_px=side_px, height_px=side_px)
    return np.asarray(cv2.resize(region, (TILE_PX, TILE_PX), interpolation=cv2.INTER_AREA), np.uint8)
