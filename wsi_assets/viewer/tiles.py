"""A slide, its mask and its heatmap as square tiles, read on demand."""

import math
import weakref
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

import cv2
import h5py
import numpy as np

from wsi_assets.drafts import Json
from wsi_assets.engine.artifacts import Artifact
from wsi_assets.engine.sources import SourceFile, staged
from wsi_assets.errors import StudyError, WsiAssetsError
from wsi_assets.heatmaps.painting import Canvas, Grid, colour, pixel_values
from wsi_assets.reports.wording import heatmap_note, read_heatmap
from wsi_assets.slides.mask import GLASS, HOLE, MASK_LEGEND, TISSUE, TissueMask
from wsi_assets.slides.slide import Box, Pixels, Slide

TILE_PX = 256
_OPEN_SLIDES, _KEPT_TILES = 3, 512
_MOST_SHRINK_IN_ONE_READ = 2.1
SCORES = "scores.h5"
_LINE_PX = 2
_MASK_COLOURS = np.array([(0, 0, 0, 0), (60, 70, 90, 45), *((*rgb, 255) for _, rgb in MASK_LEGEND)], np.uint8)
"""Of tissue, of what is left out, and of the tissue's edge along glass and along a hole."""
_HOTTEST, _APART_PATCHES = 20, 3


class Tile(NamedTuple):
    """One square of the pyramid. Level 0 is the slide's own pixels, and each level halves the last.

    The grid starts at the level-0 origin, even where the scanned area does not.
    """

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

    @lru_cache(_KEPT_TILES)  # noqa: B019 (a layer only names its file, so keeping it costs nothing)
    def tile(self, tile: Tile) -> Pixels:
        slide = cached_slide(self.file)
        if tile.level > coarsest_level(slide.bounds):
            raise WsiAssetsError(f"The slide has no level {tile.level}.")
        pixels = np.full((TILE_PX, TILE_PX, 3), 255, np.uint8)
        scanned = tile.part_within(slide.bounds)
        if pixels[scanned].size:
            pixels[scanned] = self._read(slide, tile)[scanned]
        return pixels

    def _read(self, slide: Slide, tile: Tile) -> Pixels:
        """Where the file has no level near enough, a tile is made of four finer ones, which bounds the memory."""
        level = slide.level_for(tile.shrink)
        ratio = tile.shrink / slide.downsamples[level]
        if ratio > _MOST_SHRINK_IN_ONE_READ:
            finer = [[Tile(tile.level - 1, 2 * tile.column + x, 2 * tile.row + y) for x in (0, 1)] for y in (0, 1)]
            region = np.vstack([np.hstack([self.tile(one) for one in row]) for row in finer])
        else:
            with staged([self.file]):
                side_px = round(TILE_PX * ratio)
                region = slide.read(tile.box.x, tile.box.y, level=level, width_px=side_px, height_px=side_px)
        return np.asarray(cv2.resize(region, (TILE_PX, TILE_PX), interpolation=cv2.INTER_AREA), np.uint8)


def coarsest_level(bounds: Box) -> int:
    """Return the level at which the slide is no larger than a tile."""
    return max(0, math.ceil(math.log2(max(bounds.width, bounds.height) / TILE_PX)))


def require_as_last_read(file: SourceFile) -> None:
    try:
        file.require_unchanged()
    except WsiAssetsError:
        raise StudyError("Its file has changed since the study last read it. Run `wsi-assets run`.") from None


def cached_slide(file: SourceFile) -> Slide:
    """Return the open slide, after checking each time that its file is still there and has not been replaced."""
    if not file.is_reachable():
        raise WsiAssetsError(f"Its file, {file.address}, is unreachable.")
    require_as_last_read(file)
    return _opened(file)


@lru_cache(_OPEN_SLIDES)
def _opened(file: SourceFile) -> Slide:
    """It closes once nothing refers to it, since a reader may still hold it after it has left the cache."""
    with staged([file]):
        slide = file.open()
    weakref.finalize(slide, slide.open_files.close)
    return slide


@dataclass(frozen=True)
class MaskLayer:
    path: Path
    version: str

    @property
    @lru_cache(2)  # noqa: B019 (many layers are kept, and only these masks)
    def mask(self) -> TissueMask:
        return TissueMask.load(self.path)

    def tile(self, tile: Tile) -> Pixels:
        """Outline the tissue on its inner side, and veil what is left out."""
        margin, side_px = _LINE_PX * tile.shrink, TILE_PX + 2 * _LINE_PX
        box = Box(tile.box.x - margin, tile.box.y - margin, side_px * tile.shrink, side_px * tile.shrink)
        labels = self.mask.on_grid(*Canvas(box, side_px, side_px).centres())
        brush, inner = np.ones((2 * _LINE_PX + 1,) * 2, np.uint8), np.s_[_LINE_PX:-_LINE_PX, _LINE_PX:-_LINE_PX]
        shown, is_tissue = np.zeros((TILE_PX, TILE_PX), np.uint8), labels[inner] == TISSUE
        scanned = tile.part_within(self.mask.bounds)
        shown[scanned] = ~is_tissue[scanned]
        for index, beyond in enumerate((GLASS, HOLE), start=2):
            shown[is_tissue & (cv2.dilate((labels == beyond).view(np.uint8), brush)[inner] > 0)] = index
        return _MASK_COLOURS.take(shown, axis=0)

    def centre(self) -> list[float] | None:
        """Return the tissue's centre of mass, by which two scans are laid side by side."""
        moments = cv2.moments((self.mask.labels == TISSUE).view(np.uint8), binaryImage=True)
        if not moments["m00"]:
            return None
        cell = np.array([moments["m10"], moments["m01"]]) / moments["m00"] + 0.5
        return list((cell * self.mask.scale + self.mask.bounds[:2]).tolist())


@dataclass(frozen=True)
class HeatLayer:
    heatmap: Artifact
    within: MaskLayer | None
    """None for a bag made elsewhere, whose own patches say where the tissue is."""

    @property
    def version(self) -> str:
        return self.heatmap.key

    @cached_property
    def about(self) -> Json:
        return read_heatmap(self.heatmap.folder)

    def tile(self, tile: Tile) -> Pixels:
        whole = TissueMask(np.full((1, 1), TISSUE, np.uint8), tile.box, (), 0)
        grids, canvas = [_near(grid, tile.box) for grid in self._grids], Canvas(tile.box, TILE_PX, TILE_PX)
        values = pixel_values(
            [grid for grid in grids if grid.values.size], canvas, self.within.mask if self.within else whole
        )
        return colour(values, words=self._words)

    def as_json(self) -> Json:
        legend = {name: self.about[name] for name in ("kind", "class", "colours")}
        return {"version": self.version, **legend, "note": heatmap_note(self.about), "hottest": self._hottest()}

    def _hottest(self) -> list[Json]:
        """Return the best patch of each of the hottest regions, hottest first."""
        if self._words:
            return []
        with h5py.File(self.heatmap.folder / SCORES, locking=False) as file:
            coords, values = file["coords"][:], file["attention_scores"][:, 0]
        side_px, left, regions = self.about["patch_side_px"], np.argsort(-values, kind="stable"), list[Json]()
        while len(left) and len(regions) < _HOTTEST:
            x, y = coords[left[0]].tolist()
            regions.append({"x": x, "y": y, "side_px": side_px, "value": float(values[left[0]])})
            left = left[np.abs(coords[left] - (x, y)).max(axis=1) > (_APART_PATCHES - 0.5) * side_px]
        return regions

    @cached_property
    def _grids(self) -> list[Grid]:
        with h5py.File(self.heatmap.folder / SCORES, locking=False) as file:
            stored = [(own.attrs, own[:]) for own in file["windows"].values()]
            return [Grid(tuple(own["origin"]), own["step_px"], own["side_px"], values) for own, values in stored]

    @property
    def _words(self) -> list[int] | None:
        legend = self.about["colours"] if self.about["kind"] == "word" else ()
        return [int(name.removeprefix("word ")) for name, _ in legend if name.startswith("word ")] or None


def _near(grid: Grid, box: Box) -> Grid:
    """Keep the windows that can reach the box, so that a tile costs the same on any slide."""
    first = np.maximum(np.floor((np.subtract(box[:2], grid.origin) - grid.side_px) / grid.step_px), 0).astype(int)
    last = np.maximum(np.ceil((np.add(box[:2], box[2:]) - grid.origin) / grid.step_px), 0).astype(int)
    left, top = (grid.origin + first * grid.step_px).tolist()
    return replace(grid, origin=(left, top), values=grid.values[first[1] : last[1], first[0] : last[0]])
