"""Where held-out slides lie among the features: the votes of their nearest training patches, and projections."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
import torch
from sklearn.decomposition import PCA

from wsi_assets.bags.files import read_bag
from wsi_assets.cohorts.targets import patient_label
from wsi_assets.engine.database import Row
from wsi_assets.engine.sources import reading_bags
from wsi_assets.evaluation.knn import PatchBank, knn_metrics
from wsi_assets.evaluation.weighted import Floats
from wsi_assets.models.aggregator import Aggregator
from wsi_assets.models.nagcn import sample_patches
from wsi_assets.pipeline.experiment.scope import Example

_BANK_BYTES = 2 << 30
_PATCH_SHARE, _FEWEST_PATCHES, _MOST_PATCHES = 0.02, 1000, 5000


def knn_rows(
    examples: Sequence[Example],
    sizes: Mapping[tuple[str, str], int],
    classes: Sequence[str],
    *,
    subtyping: bool,
    device: str,
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each row with its table. `sizes` has the patches of each usable slide, by cohort and id."""
    held_out = defaultdict(list)
    for example in examples:
        if example.label is not None and example.part != "train":
            held_out[example.cohort, str(example.part)].append(example)
    training = [one for one in examples if one.part == "train" and (one.cohort, one.slide_id) in sizes]
    bank = _bank(training, [sizes[one.cohort, one.slide_id] for one in training], classes, device)
    for (cohort, part), group in held_out.items():
        queries = [one for one in group if (cohort, one.slide_id) in sizes]
        if not queries:
            continue
        for level, labels, votes in _levels(queries, [bank.votes(_read(one)) for one in queries], classes, subtyping):
            where = {"cohort": cohort, "part": part, "level": level}
            yield "knn_metrics", {**where, "excluded": len(group) - len(queries), **knn_metrics(labels, votes)}
            for (label, predicted), count in Counter(zip(labels, votes.argmax(axis=1), strict=True)).items():
                yield (
                    "knn_confusion",
                    {**where, "label": classes[label], "predicted": classes[predicted], "count": count},
                )


def _read(example: Example) -> torch.Tensor:
    assert example.bag is not None
    with reading_bags():
        return read_bag(example.bag.path)


def _bank(training: Sequence[Example], sizes: Sequence[int], classes: Sequence[str], device: str) -> PatchBank:
    sample = sample_patches(
        lambda index: _read(training[index]), sizes, np.random.default_rng(0), max_bytes=_BANK_BYTES
    )
    labels = torch.tensor([classes.index(str(example.label)) for example in training])[sample.origins[:, 0]]
    return PatchBank(sample.features.to(device), labels.to(device), len(classes))


def _levels(
    slides: Sequence[Example], votes: Sequence[Floats], classes: Sequence[str], subtyping: bool
) -> Iterator[tuple[str, Any, Floats]]:
    """A slide or a patient is the mean of all its patches."""
    labels = np.array([classes.index(str(slide.label)) for slide in slides])
    yield "patch", labels.repeat(list(map(len, votes))), np.concatenate(votes)
    yield "slide", labels, np.array([own.mean(axis=0) for own in votes])
    slides_of = defaultdict(list)
    for index, slide in enumerate(slides):
        slides_of[slide.case_id].append(index)
    patient_labels = [
        patient_label([str(slides[index].label) for index in own], classes, subtyping=subtyping)
        for own in slides_of.values()
    ]
    pooled = [np.concatenate([votes[index] for index in own]).mean(axis=0) for own in slides_of.values()]
    yield "patient", np.array([classes.index(label) for label in patient_labels]), np.array(pooled)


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
