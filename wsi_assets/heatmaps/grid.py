"""Windows on a regular grid, each with a value. A fine map has millions, so none has a record of its own."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from wsi_assets.slides.mask import GLASS, HOLE, TissueMask
from wsi_assets.slides.slide import Box

Values = NDArray[np.float32]
Coords = NDArray[np.int64]


@dataclass(frozen=True)
class Grid:
    """Lengths are level-0 pixels. A window that is not scored holds NaN."""

    origin: tuple[float, float]
    step_px: float
    side_px: float
    values: Values

    @classmethod
    def around(cls, coords: Coords, *, side_px: float, step_px: float) -> Self:
        """Return an unscored grid that lines up with these patches and reaches one patch beyond them."""
        return cls._reaching(side_px, coords, side_px, step_px)

    @classmethod
    def under(cls, coords: Coords, *, side_px: float, step_px: float) -> Self:
        """Return an unscored grid that has a window at each of these patches, which lie whole steps apart."""
        return cls._reaching(step_px, coords, side_px, step_px)

    @classmethod
    def _reaching(cls, margin_px: float, coords: Coords, side_px: float, step_px: float) -> Self:
        left, top = (coords.min(axis=0) - margin_px).tolist()
        columns, rows = np.round((np.ptp(coords, axis=0) + 2 * margin_px) / step_px).astype(int) + 1
        return cls((left, top), step_px, side_px, np.full((rows, columns), np.nan, np.float32))

    def corners(self, axis: int) -> NDArray[np.float64]:
        """Return where the windows start along x (0) or y (1)."""
        return self.origin[axis] + self.step_px * np.arange(self.values.shape[1 - axis], dtype=float)

    def cells_of(self, coords: Coords) -> tuple[Coords, Coords]:
        columns, rows = np.round((coords - self.origin) / self.step_px).astype(np.int64).T
        return rows, columns

    def apart(self) -> Self:
        """Shrink each window to its middle, so that none overlaps another. Visual words cannot be averaged."""
        margin = (self.side_px - self.step_px) / 2
        return replace(self, origin=(self.origin[0] + margin, self.origin[1] + margin), side_px=self.step_px)

    def every(self, nth: int) -> Self:
        return replace(self, step_px=self.step_px * nth, values=self.values[::nth, ::nth])

    def on_tissue(self, mask: TissueMask, *, overlap: float, within: Box | None) -> NDArray[np.bool_]:
        """Mark the windows that have tissue at four points around their centre. More overlap puts those further out."""
        reach = self.side_px / 2 * (0.375 if overlap < 0.25 else 0.625 if overlap >= 0.9375 else 0.5)
        xs, ys = (self.corners(axis) + self.side_px / 2 for axis in (0, 1))
        wanted = mask.on_grid(xs, ys) != HOLE
        for across, down in ((-reach, -reach), (reach, -reach), (-reach, reach), (reach, reach)):
            wanted &= mask.on_grid(xs + across, ys + down) != GLASS
        if within:
            half = self.side_px / 2
            wanted &= (xs > within.x - half) & (xs < within.x + within.width + half)
            wanted &= ((ys > within.y - half) & (ys < within.y + within.height + half))[:, None]
        return np.asarray(wanted)

    def covering(self, values: np.ndarray, xs: NDArray[np.float64], ys: NDArray[np.float64]) -> Values:
        """For each point of a picture, add up `values` over the windows that cover it."""
        for axis, points in ((1, ys), (0, xs)):
            starts = self.corners(axis)
            first, last = (np.searchsorted(starts, edge, side="right") for edge in (points - self.side_px, points))
            summed = np.empty((len(points), values.shape[1]), np.float32)
            for at in range(0, values.shape[1], 512):  # In strips, since the running sums need 64 bits.
                totals = np.pad(np.cumsum(values[:, at : at + 512], axis=0, dtype=float), ((1, 0), (0, 0)))
                summed[:, at : at + 512] = totals[last] - totals[first]
            values = summed.T
        return values


def percentiles(scores: np.ndarray, reference: np.ndarray) -> Values:
    """Return each score's standing among the reference scores, from 0 to 1. Ties share their mean rank."""
    ordered = np.sort(reference)
    below, up_to = (np.searchsorted(ordered, scores, side=side) for side in ("left", "right"))
    standing = (below + up_to + (up_to > below)) / (2 * len(ordered))
    return np.where(np.isnan(scores), np.nan, standing).astype(np.float32)
