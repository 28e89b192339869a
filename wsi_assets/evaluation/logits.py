"""Probabilities as logits, in which folds are averaged and thresholds are set."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from wsi_assets.evaluation.weighted import Floats


def logits(probabilities: Floats) -> Floats:
    """Return centred logits, since a logit is known only up to a constant. The last axis is that of the classes."""
    logs = np.log(np.maximum(np.asarray(probabilities, float), 1e-300))
    return np.asarray(logs - logs.mean(axis=-1, keepdims=True))


def log_odds(probabilities: Floats) -> Floats:
    """Return the log odds of the second of two classes. They stay exact where its probability has rounded to 1."""
    return 2 * logits(probabilities)[..., 1]


def margins(probabilities: Floats, thresholds: Floats | float) -> Floats:
    """Return by how much each row's log odds pass its fold's operating point."""
    return log_odds(probabilities) - thresholds


def calls_by_margin(mean_margins: Floats) -> NDArray[np.int64]:
    """Call the second class where a bag's margin, as the mean over its folds, is not below zero.

    The view `slide_predictions` states the same rule in SQL.
    """
    return np.asarray(mean_margins >= 0, np.int64)


def calls_of_folds(by_fold: Floats, thresholds: Sequence[float]) -> NDArray[np.int64]:
    """Call each bag from its probabilities [folds, ..., classes], given one threshold for each of those folds."""
    return calls_by_margin(margins(by_fold, float(np.mean(thresholds))).mean(axis=0))
