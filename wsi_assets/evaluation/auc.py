"""The area under the ROC curve, with 95% intervals."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri
from scipy.stats import rankdata

Floats = NDArray[np.float64]
_Z_95 = float(ndtri(0.975))
_RESAMPLES = 1000


class Auc(NamedTuple):
    """Each is None where it is undefined."""

    auc: float | None = None
    auc_low: float | None = None
    auc_high: float | None = None


def delong(positive: NDArray[np.bool_], scores: Floats) -> Auc:
    """Return the AUC and DeLong's interval, computed from mid-ranks rather than from all pairs."""
    positives, negatives = int(positive.sum()), int((~positive).sum())
    if positives == 0 or negatives == 0:
        return Auc()
    ranks = rankdata(scores)
    negatives_below = (ranks[positive] - rankdata(scores[positive])) / negatives
    positives_below = (ranks[~positive] - rankdata(scores[~positive])) / positives
    auc = float(negatives_below.mean())
    if positives == 1 or negatives == 1:
        return Auc(auc)
    variance = negatives_below.var(ddof=1) / positives + positives_below.var(ddof=1) / negatives
    reach = _Z_95 * float(np.sqrt(variance))
    return Auc(auc, max(0.0, auc - reach), min(1.0, auc + reach))


def macro_auc(labels: NDArray[np.int64], probabilities: Floats, patients: NDArray[np.str_]) -> Auc:
    """Average one-against-rest AUCs over the classes present. The interval resamples patients."""
    present = np.unique(labels)
    if len(present) < 2:
        return Auc()
    names, patient_of = np.unique(patients, return_inverse=True)
    draws = np.random.default_rng(0).multinomial(len(names), np.full(len(names), 1 / len(names)), _RESAMPLES)
    weights = np.vstack([np.ones(len(labels)), draws[:, patient_of]])  # Row 0 is the sample itself.
    aucs = np.mean([_weighted_aucs(labels == label, probabilities[:, label], weights) for label in present], axis=0)
    resampled = aucs[1:][np.isfinite(aucs[1:])]  # A resample that lost a class has no macro AUC.
    if len(resampled) < _RESAMPLES / 2:
        return Auc(float(aucs[0]))
    low, high = np.quantile(resampled, [0.025, 0.975])
    return Auc(float(aucs[0]), float(low), float(high))


def _weighted_aucs(positive: NDArray[np.bool_], scores: Floats, weights: Floats) -> Floats:
    order = np.argsort(scores)
    _, ties = np.unique(scores[order], return_index=True)
    positives = np.add.reduceat((weights * positive)[:, order], ties, axis=1)
    negatives = np.add.reduceat((weights * ~positive)[:, order], ties, axis=1)
    wins = (positives * (negatives.cumsum(axis=1) - negatives / 2)).sum(axis=1)
    with np.errstate(invalid="ignore"):
        return np.asarray(wins / (positives.sum(axis=1) * negatives.sum(axis=1)))
