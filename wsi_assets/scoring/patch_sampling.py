"""Encode a growing, evenly spread sample of a slide's patches, until more would not change the class."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from wsi_assets.encoders.encoder import Features
from wsi_assets.slides.patch_bag import PatchBag

Indices = NDArray[np.intp]

_FIRST_SAMPLE, _PARTS = 512, 8
_GOLDEN_RATIO = (1 + 5**0.5) / 2


def sample_until_stable(
    bag: PatchBag, encode: Callable[[Indices], Features], classify: Callable[[Features], int]
) -> tuple[Indices, Features]:
    """Double the sample until each eighth of it, on its own, gives the class of the whole. Return it in bag order."""
    order = spread_order(bag)
    features = encode(order[:_FIRST_SAMPLE])
    while len(features) < len(bag):
        whole = classify(features)
        if all(classify(part) == whole for part in np.split(features, _PARTS)):
            break
        features = np.concatenate([features, encode(order[len(features) : 2 * len(features)])])
    in_bag_order = np.argsort(order[: len(features)])
    return order[in_bag_order], features[in_bag_order]


def spread_order(bag: PatchBag) -> Indices:
    """Order the patches so that any stretch of them covers the tissue evenly."""
    cells = np.round((bag.coords - bag.coords.min(axis=0)) / bag.side_px).astype(np.int64)
    along_z_curve = np.lexsort([cells[:, axis] >> bit & 1 for bit in range(20) for axis in (0, 1)])
    golden_steps = np.arange(len(bag)) * _GOLDEN_RATIO % 1
    return along_z_curve[golden_steps.argsort().argsort()]
