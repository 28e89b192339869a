"""Scored windows on a regular grid: their pictures, and how well they match a drawn region."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from wsi_assets.slides.mask import GLASS, HOLE, TISSUE, TissueMask
from wsi_assets.slides.slide import Box, Pixels

Values = NDArray[np.float32]
Coords = NDArray[np.int64]
SCALE = cv2.applyColorMap(np.arange(256, dtype=np.uint8), cv2.COLORMAP_VIRIDIS).reshape(256, 3)[:, ::-1]
"""Viridis grows lighter all the way, so it reads without colour vision."""
WORD_COLOURS = ((230, 159, 0), (86, 180, 233), (0, 158, 115), (240, 228, 66), (0, 114, 178), (213, 94, 0), (0, 0, 0))
"""Okabe and Ito's, for a slide's commonest words. Their pink would vanish on eosin."""
OTHER_WORDS = (170, 170, 170)
Binary = NDArray[np.bool_]
_ISLAND_PEAK = 0.95


@dataclass(frozen=True)
class Grid:
    """Windows, each with a value, or NaN if it is not scored. Lengths are level-0 pixels."""

    origin: tuple[float, float]
    step_px: float
    side_px: float
    values: Values

    @classmethod
    def around(cls, coords: Coords, *, side_px: float, step_px: float, margin_px: float) -> Self:
        """Return an unscored grid that lines up with these patches and reaches `margin_px` beyond them."""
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


@dataclass(frozen=True)
class Canvas:
    """A picture's pixels as points on the slide. It spans `box` exactly."""

    box: Box
    width: int
    height: int

    def centres(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return the level-0 x of each column and y of each row."""
        return (
            self.box.x + (np.arange(self.width) + 0.5) * self.box.width / self.width,
            self.box.y + (np.arange(self.height) + 0.5) * self.box.height / self.height,
        )

    def tissue(self, mask: TissueMask) -> NDArray[np.bool_]:
        return np.asarray(mask.on_grid(*self.centres()) == TISSUE)


def pixel_values(grids: Sequence[Grid], canvas: Canvas, mask: TissueMask, *, smooth: bool = False) -> Values:
    """Give each pixel of tissue the mean of the windows that cover it, and every other pixel NaN."""
    total, count = np.zeros((2, canvas.height, canvas.width), np.float32)
    for grid in grids:
        total += grid.covering(np.nan_to_num(grid.values), *canvas.centres())
        count += grid.covering(~np.isnan(grid.values), *canvas.centres())
    covered = (count > 0) & canvas.tissue(mask)
    values = np.divide(total, count, out=np.zeros_like(total), where=covered)
    if smooth:  # Dividing by the blurred cover keeps the glass from cooling the tissue's edge.
        side = 2 * int(grids[0].step_px * canvas.width / canvas.box.width) + 1
        blurred, cover = (cv2.GaussianBlur(layer, (side, side), 0) for layer in (values, covered.astype(np.float32)))
        np.divide(blurred, cover, out=values, where=covered)
    values[~covered] = np.nan
    return np.asarray(values, np.float32)


def passing(grids: Sequence[Grid], canvas: Canvas, mask: TissueMask, threshold: float) -> NDArray[np.bool_]:
    """Return the pixels where at least half of the covering windows reach the threshold."""
    votes = [replace(grid, values=np.heaviside(grid.values - np.float32(threshold), np.float32(1))) for grid in grids]
    return pixel_values(votes, canvas, mask) >= 0.5


def colour(values: Values, *, words: Sequence[int] | None = None) -> Pixels:
    """Return RGBA, clear where there is no value. With `words`, values name words, and these get colours."""
    palette = np.array(SCALE)
    if words:
        palette = np.full((int(np.nanmax(values, initial=max(words))) + 1, 3), OTHER_WORDS, np.uint8)
        palette[list(words)] = WORD_COLOURS[: len(words)]
    indices = np.round(np.nan_to_num(values) * (1 if words else 255)).clip(0, len(palette) - 1)
    rgba = np.insert(palette, 3, 255, axis=1).take(indices.astype(np.intp), axis=0)
    rgba[..., 3] *= ~np.isnan(values)
    return np.asarray(rgba, np.uint8)


def blend(tissue: Pixels, overlay: Pixels, opacity: float) -> Pixels:
    mixed = cv2.addWeighted(cv2.cvtColor(overlay, cv2.COLOR_RGBA2RGB), opacity, tissue, 1 - opacity, 0)
    return np.asarray(cv2.copyTo(mixed, overlay[..., 3], tissue.copy()), np.uint8)


def tidy(attended: Binary, values: Values, *, patch_px: float, subtyping: bool) -> Binary:
    """Close and open by half a patch. In detection, widen by an eighth, and drop islands with no high value."""
    side = 2 * int(patch_px / (4 if subtyping else 8)) + 1
    disc, marked = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (side, side)), attended.astype(np.uint8)
    if subtyping:
        return np.asarray(cv2.morphologyEx(cv2.morphologyEx(marked, cv2.MORPH_CLOSE, disc), cv2.MORPH_OPEN, disc) > 0)
    _, islands = cv2.connectedComponents(cv2.dilate(marked, disc))
    return np.isin(islands, np.unique(islands[attended & (values >= _ISLAND_PEAK)]))


def agreement(attended: Binary, drawn: Binary) -> dict[str, float | None]:
    """Compare two markings of the tissue's pixels, with no glass among them. A figure is None where it is undefined."""
    both, either = np.mean(attended & drawn), np.mean(attended | drawn)
    by_chance = attended.mean() * drawn.mean() + (1 - attended.mean()) * (1 - drawn.mean())
    return {
        "dice": float(2 * both / (both + either)) if either else None,
        "iou": float(both / either) if either else None,
        "kappa": float((np.mean(attended == drawn) - by_chance) / (1 - by_chance)) if by_chance < 1 else None,
        "attended_share": float(attended.mean()),
        "annotated_share": float(drawn.mean()),
    }
