"""Judge an encoder with no training: each patch takes the vote of its nearest training patches."""

from functools import partial

import numpy as np
import torch
from torch.nn.functional import normalize

from wsi_assets.evaluation.weighted import Floats, accuracy, balanced_accuracy, class_auc, class_auprc, unweighted

_NEIGHBOURS, _TEMPERATURE = 200, 0.07
_SIMILARITIES_AT_ONCE = 32 << 20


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
