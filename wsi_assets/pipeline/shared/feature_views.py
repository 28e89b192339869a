"""Where held-out slides lie among the features: the votes of their nearest training patches, and projections."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import polars as pl
import torch
from sklearn.decomposition import PCA
from torch.nn.functional import normalize

from wsi_assets.bags.files import read_bag
from wsi_assets.engine.database import Row
from wsi_assets.evaluation.weighted import Floats, accuracy, balanced_accuracy, class_auc, class_auprc, unweighted
from wsi_assets.grouping import grouped
from wsi_assets.models.aggregator import Aggregator
from wsi_assets.models.nagcn import sample_patches
from wsi_assets.objectives.objective import Objective
from wsi_assets.pipeline.experiment.scope import Example, SlideName

_NEIGHBOURS, _TEMPERATURE = 200, 0.07
_BANK_BYTES, _SIMILARITIES_AT_ONCE = 2 << 30, 32 << 20
_PATCH_SHARE, _FEWEST_PATCHES, _MOST_PATCHES = 0.02, 1000, 5000


class PatchBank:
    def __init__(self, patches: torch.Tensor, labels: torch.Tensor, classes: int) -> None:
        self._patches, self._labels, self._classes = normalize(patches, dim=1), labels, classes

    def votes(self, bag: torch.Tensor) -> Floats:
        """Return each patch's share of votes per class, shaped [patches, classes]."""
        shares, patches_at_once = [], max(1, _SIMILARITIES_AT_ONCE // len(self._labels))
        for queries in normalize(bag.to(self._patches), dim=1).split(patches_at_once):
            similarity, nearest = (queries @ self._patches.T).topk(min(_NEIGHBOURS, len(self._labels)))
            weights = (similarity / _TEMPERATURE).softmax(dim=1)
            by_class = weights.new_zeros(len(queries), self._classes)
            shares.append(by_class.scatter_add_(1, self._labels[nearest], weights))
        return torch.cat(shares).double().cpu().numpy()


def knn_metrics(labels: Floats, votes: Floats) -> dict[str, float | None]:
    rank = (np.argsort(-votes, axis=1, kind="stable") == labels[:, None]).argmax(axis=1)
    metrics = {
        "count": len(labels),
        "accuracy": unweighted(accuracy, labels, votes),
        "top2_accuracy": float(np.mean(rank < 2)),
        "top3_accuracy": float(np.mean(rank < 3)),
        "balanced_accuracy": unweighted(balanced_accuracy, labels, votes),
    }
    for name, metric in (("auprc", class_auprc), ("auc", class_auc)):
        by_class = [unweighted(partial(metric, int(label)), labels, votes) for label in np.unique(labels)]
        metrics[name] = None if None in by_class else float(np.mean(np.array(by_class)))
    return metrics


def knn_rows(
    examples: Sequence[Example], sizes: Mapping[SlideName, int], objective: Objective, device: str
) -> Iterator[tuple[Row, list[Row]]]:
    """Yield each row of `knn_metrics`, with its rows of `knn_confusion`. `sizes` has each usable slide's patches."""
    classes = objective.classes
    bank = _bank([one for one in examples if one.part == "train" and one.name in sizes], sizes, classes, device)
    held_out = (one for one in examples if one.label is not None and one.part != "train")
    for (cohort, part), group in grouped(((one.cohort, one.part), one) for one in held_out).items():
        votes = {one: bank.votes(read_bag(one.path)) for one in group if one.name in sizes}
        for level, labels, shares in _levels(votes, objective) if votes else ():
            where = {"cohort": cohort, "part": part, "level": level}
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


def _levels(votes: Mapping[Example, Floats], objective: Objective) -> Iterator[tuple[str, Any, Floats]]:
    """A slide or a patient is the mean of all its patches."""
    labels = objective.targets([slide.label for slide in votes]).astype(int)
    yield "patch", labels.repeat(list(map(len, votes.values()))), np.concatenate(list(votes.values()))
    yield "slide", labels, np.array([own.mean(axis=0) for own in votes.values()])
    patients = grouped((slide.case_id, slide) for slide in votes).values()
    names = [objective.patient_label([slide.label for slide in own]) for own in patients]
    pooled = [np.concatenate([votes[slide] for slide in own]).mean(axis=0) for own in patients]
    yield "patient", objective.targets(names).astype(int), np.array(pooled)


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
