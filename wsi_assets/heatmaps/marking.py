"""Turn one file's drawn regions into the pixels that they mark."""

from collections.abc import Iterator, Sequence

import numpy as np
import shapely
from numpy.typing import NDArray

from wsi_assets.heatmaps.annotations import Region
from wsi_assets.heatmaps.drawn_classes import UNCLASSIFIED, ClassChoice
from wsi_assets.slides.slide import Box

_EVERY_CLASS = ClassChoice()
_NUDGE_PX = 1e-6
"""Drawn corners are whole pixels, so points often lie on an edge. Of two opposite edges, one must take them."""


class Marking:
    def __init__(self, regions: Sequence[Region], choice: ClassChoice = _EVERY_CLASS) -> None:
        named = [(group or UNCLASSIFIED, shape) for group, shape in regions]
        areas = [(name, shape) for name, shape in named if not shape.is_empty]
        holes = choice.cut_outs({name for name, _ in named})
        self.counted = [shape for name, shape in areas if name not in holes and choice.counts(name)]
        self.classes = sorted({name for name, _ in areas if choice.wanted or choice.counts(name)} - holes)
        """Where some are wanted, all that there were to choose from. Otherwise those that count."""
        self._cut_outs = [shape for name, shape in areas if name in holes]
        self._skips_shapes = any(shape.is_empty and (name in holes or choice.counts(name)) for name, shape in named)

    def pixels(self, xs: NDArray[np.float64], ys: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Mark the points inside any region that counts, less those in a cut-out."""
        xs, ys = xs + _NUDGE_PX, ys + _NUDGE_PX
        marked = np.zeros((len(ys), len(xs)), bool)
        for shapes, value in ((self.counted, True), (self._cut_outs, False)):
            for shape in shapes:
                left, top, right, bottom = shape.bounds
                rows, columns = slice(*np.searchsorted(ys, (top, bottom))), slice(*np.searchsorted(xs, (left, right)))
                shapely.prepare(shape)
                marked[rows, columns][shapely.contains_xy(shape, xs[columns], ys[rows, None])] = value
        return marked

    def doubts(self, bounds: Box) -> Iterator[tuple[str, str]]:
        """Yield a kind of warning and its message, which is the same for every slide."""
        if self._skips_shapes:
            yield "without_area", "Points, lines and detections are left out: only drawn areas count."
        scanned = shapely.box(bounds.x, bounds.y, bounds.x + bounds.width, bounds.y + bounds.height)
        if any(not scanned.intersects(shape) for shape in self.counted):
            yield "off_slide", "A drawn region lies off the slide. Was it drawn on another scan, or at another scale?"
