"""A slide's patches: laid over its tissue, stored as coordinates, sampled evenly, read, and judged for blur."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, Self

import cv2
import h5py
import numpy as np
from numpy.typing import NDArray

from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.grouping import grouped
from wsi_assets.recipes import Tiling
from wsi_assets.slides.mask import GLASS, HOLE, TISSUE, TissueMask
from wsi_assets.slides.presets import Segmentation
from wsi_assets.slides.slide import Box, Pixels, Slide, unsupported

_MAX_ENLARGEMENT = 2.5
_SAME_SCALE = 0.01
_STRIP_PATCHES, _RUN_PX = 32, 2048
_ABOUT_HALF = (1.75, 2.4)
_PROBES = {"four_pt": (0.25, 0.75), "four_pt_hard": (0.25, 0.75), "center": (0.5,), "basic": (0.0,)}
"""How far along each side a patch is tested for tissue."""
Indices = NDArray[np.intp]
_GOLDEN_RATIO = (1 + 5**0.5) / 2
_BELOW_MPP = ((0.16, 80), (0.2, 60), (0.3, 40), (0.6, 20), (1.2, 10), (2.4, 5))
_SPOTS, _SPOT_PX, _SPOT_MPP = 24, 128, 1.0
_LEAST_CONTRAST = 4
_BLURRED_BELOW = 0.25
"""Sharp tissue scores 0.4 to 0.7, and about 0.2 once blurred by 2 µm."""


@dataclass(frozen=True)
class PatchBag:
    coords: NDArray[np.int64]
    """Top-left corners in level-0 pixels, shaped [n, 2]."""
    side_px: float
    """A patch's side in level-0 pixels."""
    source_mpp: float
    overlap: float = 0.0

    @property
    def step_px(self) -> float:
        return self.side_px * (1 - self.overlap)

    def __len__(self) -> int:
        return len(self.coords)

    def select(self, indices: Indices) -> Self:
        return replace(self, coords=self.coords[indices])

    def read(self, slide: Slide, index: int, *, size_px: int) -> Pixels:
        """Read one patch from the nearest finer level, resampled to `size_px`."""
        stored = _as_stored(slide, self.select(np.array([index])), slide.level_for(self.side_px / size_px))
        return View(size_px, slide.recolour).of(next(stored))

    def write_into(self, file: h5py.File) -> None:
        """Add `coords`, with the attributes by which CLAM finds the same pixels."""
        file.create_dataset("coords", data=self.coords).attrs.update(
            patch_level=0,
            patch_size=round(self.side_px),
            patch_size_level0=round(self.side_px),
            side_px=self.side_px,
            source_mpp=self.source_mpp,
            **({"overlap_share": self.overlap} if self.overlap else {}),
        )

    @classmethod
    def load(cls, path: Path) -> Self:
        with open_hdf5(path) as file:
            coords, stated = file["coords"], file["coords"].attrs
            overlap = float(stated.get("overlap_share", 0))
            return cls(coords[()], float(stated["side_px"]), float(stated["source_mpp"]), overlap)


class View(NamedTuple):
    """How an encoder takes its patches."""

    size_px: int
    recolour: Callable[[Pixels], Pixels] | None = None
    is_fast: bool = False

    def of(self, stored: Pixels) -> Pixels:
        shrink = len(stored) / self.size_px
        if self.is_fast and shrink != 2 and _ABOUT_HALF[0] < shrink < _ABOUT_HALF[1]:
            # Averaging by area is several times quicker from exactly twice the size.
            stored = np.asarray(cv2.resize(stored, (2 * self.size_px,) * 2, interpolation=cv2.INTER_LINEAR), np.uint8)
        if shrink != 1:
            way = cv2.INTER_AREA if shrink > 1 else cv2.INTER_CUBIC
            stored = np.asarray(cv2.resize(stored, (self.size_px,) * 2, interpolation=way), np.uint8)
        return self.recolour(stored) if self.recolour else stored


def in_strips(bag: PatchBag) -> Indices:
    """Order the patches down one strip of the slide after another.

    Two rows of patches share tiles, and a reader keeps those in between. A strip has few, however wide the slide.
    """
    return np.argsort(bag.coords[:, 0] // (_STRIP_PATCHES * bag.side_px), kind="stable")


def empty_patches(count: int, views: Sequence[View]) -> list[Pixels]:
    return [np.empty((count, view.size_px, view.size_px, 3), np.uint8) for view in views]


def read_patches(slide: Slide, bag: PatchBag, views: Sequence[View]) -> list[Pixels]:
    """Return the bag's patches in each view. A run of neighbours is read as one region, which changes no pixel."""
    by_view = empty_patches(len(bag), views)
    levels = (slide.level_for(bag.side_px / view.size_px) for view in views)
    for level, own in grouped(zip(levels, zip(views, by_view, strict=True), strict=True)).items():
        for index, stored in enumerate(_as_stored(slide, bag, level)):
            for view, patches in own:
                patches[index] = view.of(stored)
    return by_view


def _as_stored(slide: Slide, bag: PatchBag, level: int) -> Iterator[Pixels]:
    downsample = slide.downsamples[level]
    read_px = round(bag.side_px / downsample)
    across, down = np.diff(bag.coords, axis=0).T
    # A region that starts between a level's pixels, or spans scenes of other scales, is resampled in its own way.
    is_on_pixels = across % downsample == 0 if len(slide.fields) == 1 else False
    goes_on = is_on_pixels & (down == 0) & (across > 0) & (across <= np.ceil(bag.side_px))
    most = max(1, _RUN_PX // read_px)
    for first, end in pairwise([0, *np.flatnonzero(~goes_on) + 1, len(bag)]):
        for start in range(first, end, most):
            run = bag.coords[start : min(start + most, end)]
            x, y = run[0].tolist()
            lefts = ((run[:, 0] - x) // downsample).astype(int).tolist()
            region = slide.read(x, y, level=level, width_px=lefts[-1] + read_px, height_px=read_px)
            yield from (region[:, left : left + read_px] for left in lefts)


@contextmanager
def open_hdf5(path: Path) -> Iterator[h5py.File]:
    """Read without HDF5's locks, which fail on some shares, and clash with a notebook that has the file open."""
    with path.open("rb") as stored, h5py.File(stored, "r") as file:
        yield file


def footprint_px(tiling: Tiling, source_mpp: float) -> float:
    """Return a patch's side in level-0 pixels."""
    if source_mpp > tiling.mpp * _MAX_ENLARGEMENT:
        raise unsupported(f"At {source_mpp:g} µm/px it is too coarse for patches at {tiling.mpp:g} µm/px.")
    ratio = tiling.mpp / source_mpp
    # Resampling 257 pixels to 256 would only blur them.
    return tiling.patch_px * (1.0 if abs(ratio - 1) <= _SAME_SCALE else ratio)


def cut_patches(mask: TissueMask, settings: Segmentation, *, side_px: float, overlap: float = 0.0) -> PatchBag:
    """Return the patches that lie on tissue, field by field and row by row."""
    by_field = [_corners_on_tissue(mask, field, settings, side_px, side_px * (1 - overlap)) for field in mask.fields]
    coords = np.round(np.concatenate(by_field)).astype(np.int64)
    if len(coords) == 0:
        raise UnusableSlideError(Status.NO_TISSUE, f"Its {mask.tissue_mm2:.3f} mm² of tissue cannot hold one patch.")
    return PatchBag(coords, side_px, mask.source_mpp, overlap)


def _corners_on_tissue(
    mask: TissueMask, field: Box, settings: Segmentation, side_px: float, step_px: float
) -> NDArray[np.float64]:
    # The grid starts at the tissue's corner, not the canvas's, so that a rescan gets much the same patches.
    left, top, width, height = cv2.boundingRect((mask.labels[mask.window(field)] == TISSUE).view(np.uint8))
    start, stop = field[:2] + np.array([(left, top), (left + width, top + height)]) * mask.scale
    xs, ys = (np.arange(np.floor(start[axis]), stop[axis], step_px) for axis in (0, 1))
    along = _PROBES[settings.inside]
    probes = [mask.on_grid(xs + x * side_px, ys + y * side_px) != GLASS for x in along for y in along]
    kept = np.all(probes, axis=0) if settings.inside == "four_pt_hard" else np.any(probes, axis=0)
    kept &= mask.on_grid(xs + side_px / 2, ys + side_px / 2) != HOLE
    if not settings.pad_edges:
        kept[:, np.round(xs + side_px) > field.x + field.width] = False
        kept[np.round(ys + side_px) > field.y + field.height] = False
    return np.asarray(np.stack(np.meshgrid(xs, ys), axis=-1)[kept])


def spread_sample(bag: PatchBag, most: int | None) -> PatchBag:
    """Return a sample that covers the tissue evenly, in the bag's order. A larger one holds every smaller one."""
    return bag.select(np.sort(spread_order(bag)[:most])) if most and most < len(bag) else bag


def spread_order(bag: PatchBag) -> Indices:
    """Order the patches so that any stretch of them covers the tissue evenly."""
    cells = np.round((bag.coords - bag.coords.min(axis=0)) / bag.side_px).astype(np.int64)
    along_z_curve = np.lexsort([cells[:, axis] >> bit & 1 for bit in range(20) for axis in (0, 1)])
    golden_steps = np.arange(len(bag)) * _GOLDEN_RATIO % 1
    return along_z_curve[golden_steps.argsort().argsort()]


def nominal_magnification(mpp: float) -> int:
    return next((power for limit, power in _BELOW_MPP if mpp < limit), max(1, round(10 / mpp)))


def add_magnifications(path: Path) -> None:
    """TRIDENT reads `patch_size` at the target magnification, and CLAM at level 0. So the target is level 0's own."""
    with h5py.File(path, "r+", locking=False) as file:
        if "coords" in file:  # A slide encoder's row has none.
            stated = file["coords"].attrs
            power = nominal_magnification(stated["source_mpp"])
            stated.update(level0_magnification=power, target_magnification=power)


def blurred_share(slide: Slide, mask: TissueMask) -> float | None:
    """Return None where the scan is too coarse to tell, or has nothing to focus on."""
    cells = np.flatnonzero(mask.labels == TISSUE)
    if mask.source_mpp > 1.25 * _SPOT_MPP or len(cells) == 0:
        return None
    count = min(_SPOTS, 1 + int(mask.tissue_mm2 / (_SPOT_PX * _SPOT_MPP / 1000) ** 2))
    rows, columns = np.unravel_index(np.random.default_rng(0).choice(cells, count), mask.labels.shape)
    side_px = _SPOT_PX * _SPOT_MPP / mask.source_mpp
    centres = (np.stack([columns, rows], axis=1) + 0.5) * mask.scale
    corners = np.clip(centres - side_px / 2, 0, np.maximum(np.subtract(mask.bounds[2:], side_px), 0)) + mask.bounds[:2]
    spots = PatchBag(corners.astype(np.int64), side_px, mask.source_mpp)
    scores = [_sharpness(spots.read(slide, index, size_px=_SPOT_PX)) for index in range(count)]
    judged = [score < _BLURRED_BELOW for score in scores if score is not None]
    return float(np.mean(judged)) if judged else None


def _sharpness(pixels: Pixels) -> float | None:
    """Return the share of edge strength that a slight blur takes away. What is blurred already loses little."""
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY).astype(np.float32)
    if grey.std() < _LEAST_CONTRAST:
        return None
    before, after = (np.abs(np.gradient(image)).mean() for image in (grey, cv2.GaussianBlur(grey, (0, 0), 1.5)))
    return float(1 - after / before)
