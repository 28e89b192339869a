"""Metrics under many weightings of the same rows at once, which is all that a bootstrap needs.

Each takes targets [rows, ...], predictions [rows, outputs] and weights [weightings, rows]. It gives one value for each
weighting, and NaN where that is undefined.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Metric = Callable[[Floats, Floats, Floats], Floats]
_PAIRS_AT_ONCE = 8 << 20
_MOST_STEPS, _SETTLED = 30, 1e-5
_SUREST = 30.0
"""In log odds. A probability that has rounded to 0 or 1 must not decide a fit alone."""


def unweighted(metric: Metric, targets: Floats, predicted: Floats) -> float | None:
    """Return the metric of the rows as they are, or None where it is undefined."""
    value = metric(targets, predicted, np.ones((1, len(targets)))).item() if len(targets) else np.nan
    return value if np.isfinite(value) else None


def auc(labels: Floats, probabilities: Floats, weights: Floats) -> Floats:
    """The second of two classes, or the mean of each class present against the rest."""
    judged = [1] if probabilities.shape[1] == 2 else np.unique(labels).astype(int).tolist()
    return np.asarray(np.mean([class_auc(one, labels, probabilities, weights) for one in judged], axis=0))


def class_auc(index: int, labels: Floats, probabilities: Floats, weights: Floats) -> Floats:
    """One class against the rest."""
    own, scores = labels == index, probabilities[:, index]
    positives, negatives = weights[:, own], weights[:, ~own]
    wins = np.einsum("wr,wr->w", positives, _midranks(scores[~own], negatives, scores[own]))
    return ratio(wins, positives.sum(axis=1) * negatives.sum(axis=1))


def auprc(labels: Floats, probabilities: Floats, weights: Floats) -> Floats:
    """The average precision of the second of two classes, or its mean over the classes present."""
    judged = [1] if probabilities.shape[1] == 2 else np.unique(labels).astype(int).tolist()
    return np.asarray(np.mean([class_auprc(one, labels, probabilities, weights) for one in judged], axis=0))


def class_auprc(index: int, labels: Floats, probabilities: Floats, weights: Floats) -> Floats:
    """The average precision of one class against the rest."""
    own, doubts = labels == index, -probabilities[:, index]
    positives = weights[:, own]
    hits, calls = (_up_to(doubts[rows], weights[:, rows], doubts[own])[1] for rows in (own, slice(None)))
    return np.where(weights[:, ~own].any(axis=1), _mean(np.nan_to_num(ratio(hits, calls)), positives), np.nan)


def brier(labels: Floats, probabilities: Floats, weights: Floats) -> Floats:
    """The squared error of the second of two classes, or its sum over more."""
    errors = np.square(probabilities - np.eye(probabilities.shape[1])[labels.astype(int)])
    return _mean(errors[:, 1] if probabilities.shape[1] == 2 else errors.sum(axis=1), weights)


def calibration_slope(labels: Floats, probabilities: Floats, weights: Floats) -> Floats:
    """Of a logistic regression on the log odds of two classes. Below 1, the probabilities are too sure."""
    odds = log_odds(probabilities).clip(-_SUREST, _SUREST)
    return _refitted(labels, odds, np.array([np.ones_like(odds), odds]), weights)[:, 1] + 1


def calibration_intercept(labels: Floats, probabilities: Floats, weights: Floats) -> Floats:
    """With the slope held at 1. Above 0, the second class is commoner than was predicted."""
    odds = log_odds(probabilities).clip(-_SUREST, _SUREST)
    return _refitted(labels, odds, np.ones((1, len(odds))), weights)[:, 0]


def _refitted(labels: Floats, odds: Floats, terms: Floats, weights: Floats) -> Floats:
    """Return what each term [terms, rows] must add to the log odds, or NaN where they part the classes perfectly.

    This is Newton's method for all weightings at once. A library would take a second for each hundred of them.
    """
    from scipy.special import expit

    found, products = np.zeros((len(weights), len(terms))), (terms[:, None] * terms).reshape(-1, len(odds))
    moving, is_flat = np.arange(len(weights)), np.zeros(len(weights), bool)
    for _ in range(_MOST_STEPS):
        own, fitted = weights[moving], expit(odds + found[moving] @ terms)
        curvature = ((own * fitted * (1 - fitted)) @ products.T).reshape(-1, len(terms), len(terms))
        is_flat[moving] = np.linalg.eigvalsh(curvature)[:, 0] < 1e-6
        curvature[is_flat[moving]] = np.eye(len(terms))
        step = np.linalg.solve(curvature, ((own * (labels - fitted)) @ terms.T)[..., None])[..., 0]
        # A whole step overshoots where the probabilities are far too sure.
        found[moving] += step / np.maximum(1, np.abs(step @ terms).mean(axis=1, keepdims=True) / 2)
        moving = moving[(np.abs(step).max(axis=1) > _SETTLED) & ~is_flat[moving]]
        if not len(moving):
            break
    found[moving] = found[is_flat] = np.nan
    return found


def accuracy(labels: Floats, probabilities: Floats, weights: Floats) -> Floats:
    return _mean(probabilities.argmax(axis=1) == labels, weights)


def balanced_accuracy(labels: Floats, probabilities: Floats, weights: Floats) -> Floats:
    by_class = [accuracy(labels, probabilities, weights * (labels == one)) for one in np.unique(labels)]
    return np.asarray(np.mean(by_class, axis=0))


def weighted_kappa(labels: Floats, probabilities: Floats, weights: Floats) -> Floats:
    """Cohen's kappa with quadratic weights."""
    called = probabilities.argmax(axis=1)
    by_chance = _mean(labels**2 + called**2, weights) - 2 * _mean(labels, weights) * _mean(called, weights)
    return 1 - ratio(_mean((labels - called) ** 2, weights), by_chance)


def mean_steps_off(labels: Floats, probabilities: Floats, weights: Floats) -> Floats:
    return _mean(np.abs(probabilities.argmax(axis=1) - labels), weights)


OF_CALLS = frozenset([accuracy, balanced_accuracy, weighted_kappa, mean_steps_off])
"""These read only which class is called, which an operating point changes."""


def pearson_r(observed: Floats, predicted: Floats, weights: Floats) -> Floats:
    return _correlation(observed, predicted[:, 0], weights)


def spearman_r(observed: Floats, predicted: Floats, weights: Floats) -> Floats:
    values = predicted[:, 0]
    return _correlation(_midranks(observed, weights, observed), _midranks(values, weights, values), weights)


def mae(observed: Floats, predicted: Floats, weights: Floats) -> Floats:
    return _mean(np.abs(predicted[:, 0] - observed), weights)


def r2(observed: Floats, predicted: Floats, weights: Floats) -> Floats:
    variance = _mean(_centred(observed, weights) ** 2, weights)
    return 1 - ratio(_mean((predicted[:, 0] - observed) ** 2, weights), variance)


def harrell_c(follow_up: Floats, risks: Floats, weights: Floats) -> Floats:
    """`follow_up` holds a time and an event flag in each row."""
    return _concordance(follow_up, risks[:, 0], weights, np.ones(len(risks)))


def uno_c(follow_up: Floats, risks: Floats, weights: Floats) -> Floats:
    """Weight each event by the inverse chance of still being followed. That is estimated once, for all weightings."""
    times, events = follow_up.T
    followed = kaplan_meier(times, 1 - events).evaluate(np.nextafter(times, -np.inf))
    return _concordance(follow_up, risks[:, 0], weights, followed**-2.0)


def kaplan_meier(times: Floats, events: Floats) -> Any:
    """Return SciPy's survival function."""
    from scipy.stats import CensoredData, ecdf  # Slow to import, and planning does not need it.

    return ecdf(CensoredData.right_censored(times, events == 0)).sf


def _concordance(follow_up: Floats, risks: Floats, weights: Floats, of_event: Floats) -> Floats:
    """A pair counts if one had the event while the other was still followed. Equal risks count half."""
    times, events = follow_up.T
    agreeing, comparable = np.zeros((2, len(weights)))
    with_event = np.flatnonzero(events)
    for some in np.array_split(with_event, 1 + len(with_event) * len(times) // _PAIRS_AT_ONCE):
        outlived = (times[:, None] > times[some]) | ((times[:, None] == times[some]) & (events[:, None] == 0))
        agreement = outlived * (1 + np.sign(risks[some] - risks[:, None])) / 2
        own = weights[:, some] * of_event[some]
        agreeing += (weights @ agreement * own).sum(axis=1)
        comparable += (weights @ outlived.astype(float) * own).sum(axis=1)
    return ratio(agreeing, comparable)


def _up_to(values: Floats, weights: Floats, limits: Floats) -> tuple[Floats, Floats]:
    """Return the weight of the values that lie below each limit, and of those that do not lie above it."""
    order = np.argsort(values)
    running = np.zeros((len(values) + 1, len(weights)))
    np.cumsum(weights.T[order], axis=0, out=running[1:])
    return running[values[order].searchsorted(limits, "left")].T, running[values[order].searchsorted(limits, "right")].T


def _midranks(values: Floats, weights: Floats, of: Floats) -> Floats:
    below, not_above = _up_to(values, weights, of)
    return (below + not_above) / 2


def _correlation(one: Floats, other: Floats, weights: Floats) -> Floats:
    one, other = _centred(one, weights), _centred(other, weights)
    return ratio(_mean(one * other, weights), np.sqrt(_mean(one**2, weights) * _mean(other**2, weights)))


def _centred(values: Floats, weights: Floats) -> Floats:
    """Subtract the mean. One row is subtracted first, so that equal values give exactly zero despite rounding."""
    each = np.broadcast_to(values, weights.shape)
    shifted = each - np.take_along_axis(each, weights.argmax(axis=1)[:, None], axis=1)
    return np.asarray(shifted - _mean(shifted, weights)[:, None])


def _mean(values: np.ndarray, weights: Floats) -> Floats:
    return ratio(np.einsum("...i,...i", weights, values), weights.sum(axis=1))


def ratio(above: Floats, below: Floats) -> Floats:
    return np.asarray(np.divide(above, below, out=np.full(above.shape, np.nan), where=below > 0))


def logits(probabilities: Floats) -> Floats:
    """Return centred logits, since a logit is known only up to a constant. The last axis is that of the classes."""
    logs = np.log(np.maximum(np.asarray(probabilities, float), 1e-300))
    return np.asarray(logs - logs.mean(axis=-1, keepdims=True))


def log_odds(probabilities: Floats) -> Floats:
    """Return the log odds of the second of two classes. They stay exact where its probability has rounded to 1."""
    return 2 * logits(probabilities)[..., 1]


def calls_by_margin(mean_margins: Floats) -> NDArray[np.int64]:
    """Call the second class where a bag's log odds, as the mean over its folds, reach their operating points."""
    return np.asarray(mean_margins >= 0, np.int64)


def calls_of_folds(by_fold: Floats, thresholds: Sequence[float]) -> NDArray[np.int64]:
    """Call each bag from its probabilities [folds, ..., classes], given one threshold for each of those folds."""
    return calls_by_margin((log_odds(by_fold) - np.mean(thresholds)).mean(axis=0))
