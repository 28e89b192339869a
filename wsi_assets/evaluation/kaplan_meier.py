"""Kaplan-Meier curves with their numbers at risk, and the log-rank test."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy.stats import CensoredData, ecdf, logrank, norm

from wsi_assets.evaluation.judging import FEWEST_CASES, FEWEST_TO_COMPARE, Sample, for_groups, for_shared_training
from wsi_assets.evaluation.weighted import Floats


def survival_curve(follow_up: Floats) -> Iterator[dict[str, float]]:
    """Yield its steps, given a time and an event flag for each patient. `at_risk` is counted just before a step."""
    curve, (times, events) = ecdf(_censored(follow_up)).sf, follow_up.T
    for time in np.unique(times).tolist():
        now = events[times == time]
        counts = {"at_risk": int((times >= time).sum()), "events": int(now.sum()), "censored": int((now == 0).sum())}
        yield {"time": time, **counts, "survival": float(curve.evaluate(time))}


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
    allowed = plain / for_groups(np.nan_to_num(without_each), 1)
    allowed /= for_shared_training(allowed) if sample.folds else 1
    return (plain**2, 2 * float(norm.sf(abs(allowed)))) if np.isfinite(plain) else None


def _censored(follow_up: Floats) -> CensoredData:
    return CensoredData.right_censored(follow_up[:, 0], follow_up[:, 1] == 0)
