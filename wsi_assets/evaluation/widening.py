"""How much wider an interval must be than resampling patients makes it. Each function returns a factor of 1 or more."""

import numpy as np

from wsi_assets.evaluation.bootstrap import Z_95
from wsi_assets.evaluation.weighted import Floats

FEWEST_GROUPS = 5
_NEAR, _FAR = Z_95 * 2**0.5, 4.0
"""Distances from chance, in standard errors."""


def for_few_cases(cases: int) -> float:
    """The spread is itself estimated, from the cases of the rarest class or from the events. This is Student's t."""
    return _student(cases - 1) * (cases / (cases - 1)) ** 0.5 if cases > 1 else 1.0


def for_groups(without_each: Floats, error: float) -> float:
    """Patients of one held-out site err alike. This is the jackknife, given the result without each site in turn."""
    if (groups := len(without_each)) == 0 or not np.ptp(without_each):
        return 1.0
    squares = np.square(without_each - without_each.mean())
    freedom = min(groups - 1, 2 * squares.sum() ** 2 / (squares @ squares))  # Few, if a few large sites decide.
    return max(1.0, _student(freedom) * float(squares.sum() * (groups - 1) / groups) ** 0.5 / error)


def for_shared_training(errors_from_chance: float) -> float:
    """Folds train on each other's test patients, so a fluke of the cohort is both learnt and then found again.

    That doubles the variance of a model that learns only flukes. It fades as real signal takes over the training.
    """
    return float(np.interp(abs(errors_from_chance), [_NEAR, _FAR], [2, 1]) ** 0.5)


def _student(freedom: float) -> float:
    from scipy.special import stdtrit  # Slow to import, and planning does not need it.

    return float(stdtrit(freedom, 0.975)) / Z_95
