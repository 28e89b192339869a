"""Whether probabilities mean what they say. Each is a metric of `weighted`'s kind."""

import numpy as np

from wsi_assets.evaluation.weighted import Floats, log_odds

_MOST_STEPS, _SETTLED = 30, 1e-5
_SUREST = 30.0
"""In log odds. A probability that has rounded to 0 or 1 must not decide a fit alone."""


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
        step = (np.linalg.pinv(curvature) @ ((own * (labels - fitted)) @ terms.T)[..., None])[..., 0]
        # A whole step overshoots where the probabilities are far too sure.
        found[moving] += step / np.maximum(1, np.abs(step @ terms).mean(axis=1, keepdims=True) / 2)
        moving = moving[(np.abs(step).max(axis=1) > _SETTLED) & ~is_flat[moving]]
        if not len(moving):
            break
    found[moving] = found[is_flat] = np.nan
    return found
