"""Kaplan-Meier curves with their numbers at risk, the median follow-up, and the log-rank test."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.stats import CensoredData, ecdf, logrank, norm

from wsi_assets.evaluation.judging import (
    FEWEST_CASES,
    FEWEST_TO_COMPARE,
    Estimate,
    Sample,
    for_groups,
    for_shared_training,
)
from wsi_assets.evaluation.weighted import Floats


def kaplan_meier(follow_up: Floats) -> Any:
    """Return SciPy's survival function, given a time and an event flag for each patient."""
    return ecdf(_censored(follow_up)).sf


def survival_at(follow_up: Floats, time: float) -> Estimate:
    curve = kaplan_meier(follow_up)
    if follow_up[:, 0].max() < time and curve.evaluate(time) > 0:
        return Estimate(note="Nobody was followed so long.")
    value, low, high = (_at(own, time) for own in (curve, *_band(curve)))
    return Estimate(value, low, high)


def median_follow_up(follow_up: Floats) -> Estimate:
    """By the reverse Kaplan-Meier method, in which the event is what censors."""
    curve = kaplan_meier(np.c_[follow_up[:, 0], 1 - follow_up[:, 1]])
    reached = (own.quantiles[own.probabilities <= 0.5 + 1e-12].tolist() for own in (curve, *_band(curve)))
    median, low, high = (min(times, default=None) for times in reached)
    if median is None:
        return Estimate(note="Too few patients were censored to tell.")
    return Estimate(median, low, high) if low != high and None not in (low, high) else Estimate(median)


def survival_curve(follow_up: Floats) -> Iterator[dict[str, float | None]]:
    """Yield its steps. `at_risk` is counted just before a step."""
    curve, (times, events) = kaplan_meier(follow_up), follow_up.T
    curves = dict(zip(("survival", "low", "high"), (curve, *_band(curve)), strict=True))
    for time in np.unique(times).tolist():
        now = events[times == time]
        counts = {"at_risk": int((times >= time).sum()), "events": int(now.sum()), "censored": int((now == 0).sum())}
        yield {"time": time, **counts} | {name: _at(own, time) for name, own in curves.items()}


def log_rank(sample: Sample, is_high: NDArray[np.bool_]) -> tuple[float, float] | None:
    """Return the chi-squared statistic and its p-value, which allows for the sample's folds and groups.

    The sample's rows are its patients, in order. There is no test of too few events, or of too small a group.
    """
    follow_up = sample.rows.targets

    def z(kept: NDArray[np.bool_]) -> float:
        sides = [follow_up[kept & side] for side in (is_high, ~is_high)]
        with np.errstate(invalid="ignore", divide="ignore"):
            return float(logrank(*map(_censored, sides)).statistic) if all(map(len, sides)) else 0.0

    if follow_up[:, 1].sum() < FEWEST_TO_COMPARE or min(is_high.sum(), (~is_high).sum()) < FEWEST_CASES:
        return None
    plain, without_each = z(np.ones_like(is_high)), np.array([z(kept > 0) for kept in sample.without_each_group])
    # The statistic grows with the root of the events, so it falls without a large group even if all groups agree.
    without_each *= np.sqrt(follow_up[:, 1].sum() / np.maximum(sample.without_each_group @ follow_up[:, 1], 1))
    allowed = plain / for_groups(np.nan_to_num(without_each), 1)
    allowed /= for_shared_training(allowed) if sample.folds else 1
    return (plain**2, 2 * float(norm.sf(abs(allowed)))) if np.isfinite(plain) else None


def _band(curve: Any) -> tuple[Any, Any]:
    with warnings.catch_warnings(action="ignore"):  # It is NaN where the curve is at 1 or 0.
        band = curve.confidence_interval(method="log-log")
    return band.low, band.high


def _at(curve: Any, time: float) -> float | None:
    value = float(curve.evaluate(time))
    return value if np.isfinite(value) else None


def _censored(follow_up: Floats) -> CensoredData:
    return CensoredData.right_censored(follow_up[:, 0], follow_up[:, 1] == 0)
