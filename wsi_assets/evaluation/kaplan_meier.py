"""Kaplan-Meier curves with their numbers at risk, and the median follow-up."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.stats import CensoredData, ecdf

from wsi_assets.evaluation.judging import Estimate
from wsi_assets.evaluation.weighted import Floats


def kaplan_meier(follow_up: Floats) -> Any:
    """Return SciPy's survival function, given a time and an event flag for each patient."""
    return ecdf(CensoredData.right_censored(follow_up[:, 0], follow_up[:, 1] == 0)).sf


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


def _band(curve: Any) -> tuple[Any, Any]:
    with warnings.catch_warnings(action="ignore"):  # It is NaN where the curve is at 1 or 0.
        band = curve.confidence_interval(method="log-log")
    return band.low, band.high


def _at(curve: Any, time: float) -> float | None:
    value = float(curve.evaluate(time))
    return value if np.isfinite(value) else None
