"""Read many patches at once: each run of neighbours as one region, from which every encoder gets its own view."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np

from wsi_assets.grouping import grouped
from wsi_assets.slides.patches import Indices, PatchBag, resized
from wsi_assets.slides.slide import Pixels, Slide

_STRIP_PATCHES = 32
_RUN_PX = 2048
_ABOUT_HALF = (1.75, 2.4)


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
        pixels = resized(stored, self.size_px)
        return self.recolour(pixels) if self.recolour else pixels


def in_strips(bag: PatchBag) -> Indices:
    """Order the patches down one strip of the slide after another.

    Two rows of patches share tiles, and a reader keeps those in between. A strip has few, however wide the slide.
    """
    return np.argsort(bag.coords[:, 0] // (_STRIP_PATCHES * bag.side_px), kind="stable")


def empty_patches(count: int, views: Sequence[View]) -> list[Pixels]:
    return [np.empty((count, view.size_px, view.size_px, 3), np.uint8) for view in views]


def read_patches(slide: Slide, bag: PatchBag, views: Sequence[View]) -> list[Pixels]:
    """Return the bag's patches in each view. Unless it is fast, they are exactly what `PatchBag.read` gives."""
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
