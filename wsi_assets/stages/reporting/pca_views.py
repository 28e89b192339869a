"""Project held-out slides, and a sample of their patches, as a model sees them."""

from collections.abc import Sequence

import numpy as np
import polars as pl
import torch
from sklearn.decomposition import PCA

from wsi_assets.bags.files import read_bag
from wsi_assets.models.aggregator import Aggregator
from wsi_assets.stages.experiment.scope import Example
from wsi_assets.store.tables import Row

_PATCH_SHARE, _FEWEST_PATCHES, _MOST_PATCHES = 0.02, 1000, 5000


def pca_views(examples: Sequence[Example], model: Aggregator, held_out: pl.DataFrame) -> dict[str, list[Row]]:
    """Return the rows of `pca_slides` and `pca_patches`. Each fold embeds differently, so `model` is the first's."""
    rng = np.random.default_rng(0)
    bags = {(example.cohort, example.slide_id): example.bag for example in examples}
    total = max(1, int(held_out["patches"].sum()))
    share = np.clip(_PATCH_SHARE, _FEWEST_PATCHES / total, _MOST_PATCHES / total)
    points: dict[str, list[tuple[Row, torch.Tensor]]] = {"pca_slides": [], "pca_patches": []}
    for row in held_out["cohort", "slide_id", "part", "label"].iter_rows(named=True):
        if bag := bags[row["cohort"], row["slide_id"]]:
            slide, patches, calls = model.embed(read_bag(bag.path))
            points["pca_slides"].append((row, slide))
            chosen = np.flatnonzero(rng.random(len(patches)) < share).tolist()
            points["pca_patches"] += [(row | {"patch": at, "called": calls[at]}, patches[at].clone()) for at in chosen]
    views = {}
    for name, own in points.items():
        if len(own) > 2:
            projected = PCA(2, random_state=0).fit_transform(torch.stack([vector for _, vector in own]).numpy())
            views[name] = [row | {"x": x, "y": y} for (row, _), (x, y) in zip(own, projected.tolist(), strict=True)]
    return views
