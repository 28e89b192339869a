"""Where held-out slides lie among the features: the votes of their nearest training patches, and projections."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import polars as pl
import torch
from sklearn.decomposition import PCA

from wsi_assets.bags.files import read_bag
from wsi_assets.cohorts.targets import patient_label
from wsi_assets.engine.database import Row
from wsi_assets.evaluation.knn import PatchBank, knn_metrics
from wsi_assets.evaluation.weighted import Floats
from wsi_assets.models.aggregator import Aggregator
from wsi_assets.models.nagcn import sample_patches
from wsi_assets.pipeline.experiment.scope import Example, SlideName, grouped

_BANK_BYTES = 2 << 30
_PATCH_SHARE, _FEWEST_PATCHES, _MOST_PATCHES = 0.02, 1000, 5000


def knn_rows(
    examples: Sequence[Example], sizes: Mapping[SlideName, int], classes: Sequence[str], subtyping: bool, device: str
) -> Iterator[tuple[Row, list[Row]]]:
    """Yield each row of `knn_metrics`, with its rows of `knn_confusion`. `sizes` has each usable slide's patches."""
    bank = _bank([one for one in examples if one.part == "train" and one.name in sizes], sizes, classes, device)
    held_out = (one for one in examples if one.label is not None and one.part != "train")
    for group in grouped(held_out, attrgetter("cohort", "part")):
        votes = {one: bank.votes(read_bag(one.path)) for one in group if one.name in sizes}
        for level, labels, shares in _levels(votes, classes, subtyping) if votes else ():
            where = {"cohort": group[0].cohort, "part": group[0].part, "level": level}
            confusion = [
                where | {"label": classes[label], "predicted": classes[predicted], "count": count}
                for (label, predicted), count in Counter(zip(labels, shares.argmax(axis=1), strict=True)).items()
            ]
            yield {**where, "excluded": len(group) - len(votes), **knn_metrics(labels, shares)}, confusion


def _bank(slides: Sequence[Example], sizes: Mapping[SlideName, int], classes: Sequence[str], device: str) -> PatchBank:
    patches, rng = [sizes[one.name] for one in slides], np.random.default_rng(0)
    sample = sample_patches(lambda index: read_bag(slides[index].path), patches, rng, max_bytes=_BANK_BYTES)
    labels = torch.tensor([classes.index(str(one.label)) for one in slides])[sample.origins[:, 0]]
    return PatchBank(sample.features.to(device), labels.to(device), len(classes))


def _levels(
    votes: Mapping[Example, Floats], classes: Sequence[str], subtyping: bool
) -> Iterator[tuple[str, Any, Floats]]:
    """A slide or a patient is the mean of all its patches."""
    labels = np.array([classes.index(str(slide.label)) for slide in votes])
    yield "patch", labels.repeat(list(map(len, votes.values()))), np.concatenate(list(votes.values()))
    yield "slide", labels, np.array([own.mean(axis=0) for own in votes.values()])
    patients = grouped(votes, attrgetter("case_id"))
    names = [patient_label([str(slide.label) for slide in own], classes, subtyping=subtyping) for own in patients]
    pooled = [np.concatenate([votes[slide] for slide in own]).mean(axis=0) for own in patients]
    yield "patient", np.array(list(map(classes.index, names))), np.array(pooled)


def pca_views(examples: Sequence[Example], model: Aggregator, held_out: pl.DataFrame) -> dict[str, list[Row]]:
    """Return the rows of `pca_slides` and `pca_patches`. Each fold embeds differently, so `model` is the first's."""
    rng = np.random.default_rng(0)
    by_name = {example.name: example for example in examples}
    total = max(1, int(held_out["patches"].sum()))
    share = np.clip(_PATCH_SHARE, _FEWEST_PATCHES / total, _MOST_PATCHES / total)
    points: dict[str, list[tuple[Row, torch.Tensor]]] = {"pca_slides": [], "pca_patches": []}
    for row in held_out["cohort", "slide_id", "part", "label"].iter_rows(named=True):
        slide, patches, calls = model.embed(read_bag(by_name[row["cohort"], row["slide_id"]].path))
        points["pca_slides"].append((row, slide))
        chosen = np.flatnonzero(rng.random(len(patches)) < share).tolist()
        points["pca_patches"] += [(row | {"patch": at, "called": calls[at]}, patches[at].clone()) for at in chosen]
    views = {}
    for name, own in points.items():
        if len(own) > 2:
            projected = PCA(2, random_state=0).fit_transform(torch.stack([vector for _, vector in own]).numpy())
            views[name] = [row | {"x": x, "y": y} for (row, _), (x, y) in zip(own, projected.tolist(), strict=True)]
    return views
