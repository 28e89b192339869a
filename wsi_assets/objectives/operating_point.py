"""The threshold between two classes that reaches a sensitivity or a specificity."""

import math

import numpy as np
from numpy.typing import NDArray

from wsi_assets.evaluation.logits import log_odds
from wsi_assets.evaluation.weighted import Floats
from wsi_assets.recipes import OperatingPoint

FEWEST_FOR_A_THRESHOLD = 20
"""With fewer patients of the class that sets it, 95% cannot even be aimed at."""


def choose_threshold(point: OperatingPoint, probabilities: Floats, positive: NDArray[np.bool_]) -> float:
    """Return the log odds from which a bag is called positive, given validation bags."""
    if point.sensitivity:
        return _keeping(point.sensitivity, log_odds(probabilities), positive)
    return -_keeping(point.target, -log_odds(probabilities), ~positive)


def _keeping(share: float, scores: Floats, wanted: NDArray[np.bool_]) -> float:
    """Return a threshold that a new `wanted` bag passes with probability `share`.

    Such a bag is as likely to fall into any of the n + 1 gaps between n others, so the share is taken of the gaps.
    """
    ranked = np.sort(scores[wanted])[::-1]
    last_kept = ranked[min(len(ranked), math.ceil(share * (len(ranked) + 1) - 1e-9)) - 1]
    below = scores[scores < last_kept]
    return float((last_kept + below.max()) / 2 if len(below) else last_kept - 1e-6)
