"""Encode a growing, evenly spread sample of a slide's patches, until more would not change the class."""

from collections.abc import Callable

import numpy as np

from wsi_assets.encoders.encoder import Features
from wsi_assets.slides.patches import Indices, PatchBag, spread_order

_FIRST_SAMPLE, _PARTS = 512, 8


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
