"""Encode overlapping windows by convolving each region once, and pooling the feature map under each window."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import product

import numpy as np
from numpy.typing import NDArray

from wsi_assets.encoders.encoder import REGION_PX, Encoder, Features
from wsi_assets.heatmaps.grid import Coords, Grid
from wsi_assets.slides.patch_bag import PatchBag
from wsi_assets.slides.slide import Slide

_MARGIN_CELLS = 8
"""How far a ResNet's cell sees. Cells nearer than this to a region's edge are dropped, so regions meet with no seam."""
_BAND_REGIONS = 16


def regions_cost(grid_cells: int, stride_px: int, input_px: int) -> float:
    """Return roughly what covering this many cells costs, in patches encoded."""
    return float(max(1, grid_cells / (REGION_PX // stride_px - 2 * _MARGIN_CELLS) ** 2) * (REGION_PX / input_px) ** 2)


def window_features(
    slide: Slide, grid: Grid, wanted: NDArray[np.bool_], encoder: Encoder, on_progress: Callable[[float], object]
) -> Iterator[tuple[Coords, Coords, Features]]:
    """Yield the rows, columns and features of the wanted windows. The grid's step is the network's stride."""
    span = round(grid.side_px / grid.step_px)
    region_cells = REGION_PX * span // encoder.blueprint.input_px
    core = region_cells - 2 * _MARGIN_CELLS

    @lru_cache(2 * _BAND_REGIONS + 3)
    def feature_map(row: int, column: int) -> Features:
        corner = np.add(grid.origin, (np.array([column, row]) * core - _MARGIN_CELLS) * grid.step_px)
        region = PatchBag(np.round(corner[None]).astype(np.int64), region_cells * grid.step_px, 0)
        cells = encoder(region.read(slide, 0, size_px=REGION_PX)[None])[0]
        return np.array(cells[_MARGIN_CELLS:-_MARGIN_CELLS, _MARGIN_CELLS:-_MARGIN_CELLS])

    blocks = product(*(range(-(-length // core)) for length in wanted.shape))
    total, done = np.count_nonzero(wanted), 0
    # Down one band of columns at a time, so that a region is still cached when the next row needs it.
    for row, column in sorted(blocks, key=lambda block: (block[1] // _BAND_REGIONS, block)):
        rows, columns = np.nonzero(wanted[row * core : (row + 1) * core, column * core : (column + 1) * core])
        if len(rows) == 0:
            continue
        height, width = rows.max() + span, columns.max() + span
        canvas = np.zeros((height + 1, width + 1, feature_map(row, column).shape[2]), np.float32)
        for top, left in product(range(0, height, core), range(0, width, core)):
            cells = feature_map(row + top // core, column + left // core)[: height - top, : width - left]
            canvas[1 + top : 1 + top + core, 1 + left : 1 + left + core] = cells
        yield row * core + rows, column * core + columns, _box_means(canvas, span)[rows, columns]
        on_progress((done := done + len(rows)) / total)


def _box_means(canvas: Features, span: int) -> Features:
    """Average over every square of `span` cells.

    The canvas starts with a row and a column of zeros, and is overwritten.
    """
    for _ in range(2):
        for line in range(1, len(canvas)):  # Several times faster than cumsum on an outer axis.
            canvas[line] += canvas[line - 1]
        canvas = (canvas[span:] - canvas[:-span]).swapaxes(0, 1)
    return canvas / np.float32(span**2)
