"""Intervals and paired tests from resampling patients. The models are held fixed."""

from collections.abc import Sequence
from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from wsi_assets.evaluation.weighted import Floats
from wsi_assets.plurals import counted

RESAMPLES = 1000
FEWEST_PATIENTS, FEWEST_CASES, MANY_CASES = 10, 5, 30
"""Cases are the patients that a metric rests on: those of its rarest class, or those with the event."""
Z_95 = NormalDist().inv_cdf(0.975)


class Estimate(NamedTuple):
    """The interval is a 95% one. `note` says why anything is None."""

    value: float | None = None
    low: float | None = None
    high: float | None = None
    note: str | None = None


def resampling_weights(patients: Sequence[str]) -> Floats:
    """Return how often each row is drawn, given its patient. The first weighting is the sample itself."""
    names, patient_of = np.unique(patients, return_inverse=True)
    return _draws(len(names))[:, patient_of]


def estimate(values: Floats, *, patients: int, cases: int = MANY_CASES) -> Estimate:
    """Return the value and its interval.

    `values` holds a metric under each of `resampling_weights`, or just the first.
    """
    if not np.isfinite(value := float(values[0])):
        return Estimate(note="It is undefined: the labels or the predictions do not vary.")
    if len(values) == 1:
        return Estimate(value)
    resampled = values[1:][np.isfinite(values[1:])]
    low, high = np.quantile(resampled, [0.025, 0.975]).tolist() if len(resampled) >= RESAMPLES / 2 else (np.nan, np.nan)
    return with_interval(value, low, high, patients=patients, cases=cases)


def with_interval(value: float, low: float, high: float, *, patients: int, cases: int) -> Estimate:
    """Give a note in place of an interval that would mislead."""
    if patients < FEWEST_PATIENTS:
        return Estimate(value, note=f"Too few patients for an interval: {patients}.")
    if cases < FEWEST_CASES:
        return too_few_cases(value, cases)
    if np.isnan(low):
        return Estimate(value, note="No interval: a class or the event is too rare among these patients or sites.")
    if np.isclose(low, high, rtol=1e-9, atol=1e-15):
        return Estimate(value, note=f"No interval: resampling these {patients} patients does not change it.")
    return Estimate(value, low, high)


def too_few_cases(value: float, cases: int) -> Estimate:
    return Estimate(
        value, note=f"No interval: a class or the event is so rare that it rests on {counted(cases, 'patient')}."
    )


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjust them so that the chance of any false finding in the family is no more than the level chosen."""
    order = np.argsort(p_values)
    stepped = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1))
    return [float(min(1.0, one)) for one in stepped[order.argsort()]]


def p_value(differences: Floats) -> float:
    """Two-sided, from a paired difference under each of `resampling_weights`."""
    resampled = differences[1:][np.isfinite(differences[1:])]
    beyond_zero = min(int((resampled <= 0).sum()), int((resampled >= 0).sum()))
    return min(1.0, 2 * (beyond_zero + 1) / (len(resampled) + 1))


@lru_cache(maxsize=2)
def _draws(patients: int) -> Floats:
    draws = np.random.default_rng(0).multinomial(patients, np.full(patients, 1 / patients), RESAMPLES)
    return np.vstack([np.ones(patients), draws])
