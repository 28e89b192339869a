"""The one interface through which scans and photographs are read."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]


class Box(NamedTuple):
    """A rectangle in level-0 pixels."""

    x: int
    y: int
    width: int
    height: int


class Slide(ABC):
    """An image pyramid that several threads may read at once."""

    bounds: Box
    """The area that was imaged."""
    fields: tuple[Box, ...]
    """Areas that were imaged apart from each other: one for a scan, one per photograph."""
    downsamples: tuple[float, ...]
    stated_mpp: float | None

    @abstractmethod
    def read(self, x: int, y: int, *, level: int, width_px: int, height_px: int) -> Pixels:
        """Return RGB pixels of `level` from the level-0 point (x, y). What was not imaged is white."""

    @abstractmethod
    def close(self) -> None: ...

    def level_for(self, downsample: float) -> int:
        """Return the coarsest level that is at least as fine as asked."""
        # Real ratios are a hair off, as in 4.0003.
        fine_enough = [level for level, own in enumerate(self.downsamples) if own <= downsample * 1.02]
        return max(fine_enough, default=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
