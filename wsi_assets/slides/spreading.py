"""Samples of a slide's patches that cover its tissue evenly. A larger sample holds every smaller one."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from wsi_assets.slides.patch_bag import PatchBag

Indices = NDArray[np.intp]
_GOLDEN_RATIO = (1 + 5**0.5) / 2


def spread_sample(bag: PatchBag, most: int | None) -> PatchBag:
    """The patches keep their order."""
    return replace(bag, coords=bag.coords[np.sort(spread_order(bag)[:most])]) if most and most < len(bag) else bag


def spread_order(bag: PatchBag) -> Indices:
    """Order the patches so that any stretch of them covers the tissue evenly."""
    cells = np.round((bag.coords - bag.coords.min(axis=0)) / bag.side_px).astype(np.int64)
    along_z_curve = np.lexsort([cells[:, axis] >> bit & 1 for bit in range(20) for axis in (0, 1)])
    golden_steps = np.arange(len(bag)) * _GOLDEN_RATIO % 1
    return along_z_curve[golden_steps.argsort().argsort()]
