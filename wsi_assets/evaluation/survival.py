"""Kaplan-Meier's estimates, and how well probabilities of survival hold, allowing for those who were censored.

A `follow_up` holds a time and an event flag for each patient.
"""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from wsi_assets.evaluation.judging import FEWEST_CASES, Z_95, Estimate, Labelled, Sample, for_groups, judge
from wsi_assets.evaluation.ratios import Patients
from wsi_assets.evaluation.weighted import Floats, auc, brier, kaplan_meier

_MOST_GROUPS, _FEWEST_IN_A_GROUP = 5, 30
_THRESHOLDS = np.arange(1, 100) / 100


def survival_at(follow_up: Floats, time: float, *, with_interval: bool = True) -> Estimate:
    curve = kaplan_meier(*follow_up.T)
    if follow_up[:, 0].max() < time and curve.evaluate(time) > 0:
        return Estimate(note="Nobody was followed so long.")
    low, high = (_at(own, time) for own in _band(curve)) if with_interval else (None, None)
    return Estimate(_at(curve, time), low, high)


def median_follow_up(follow_up: Floats) -> Estimate:
    """By the reverse Kaplan-Meier method, in which the event is what censors."""
    curve = kaplan_meier(follow_up[:, 0], 1 - follow_up[:, 1])
    reached = (own.quantiles[own.probabilities <= 0.5 + 1e-12].tolist() for own in (curve, *_band(curve)))
    median, low, high = (min(times, default=None) for times in reached)
    if median is None:
        return Estimate(note="Too few patients were censored to tell.")
    return Estimate(median, low, high) if low != high and None not in (low, high) else Estimate(median)


def survival_curve(follow_up: Floats) -> Iterator[dict[str, float | None]]:
    """Yield its steps. `at_risk` is counted just before a step."""
    curve, (times, events) = kaplan_meier(*follow_up.T), follow_up.T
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


def horizon_estimates(sample: Sample, horizon: float) -> dict[str, Estimate]:
    """The sample's rows are its patients, with their follow-up and their probability of being free of the event."""
    follow_up, free = sample.rows.targets, sample.rows.predicted[:, 0]
    if note := cannot_judge_at(follow_up, horizon):
        return dict.fromkeys(("auc", "brier"), Estimate(note=note))
    folds = [_known_at(fold, horizon) for fold in sample.folds]
    known = replace(sample, rows=_known_at(sample.rows, horizon), folds=[fold for fold in folds if fold.patients])
    return {
        # A fold that tests the deadlier sites has learnt a milder baseline, which would lower a pooled AUC.
        "auc": judge(known, auc, within_folds=True),
        "brier": judge(known, brier),
        "observed_survival": survival_at(follow_up, horizon),
        "predicted_survival": Estimate(float(free.mean())),
        "observed_to_expected": _observed_to_expected(sample, horizon),
        "calibration_slope": _calibration_slope(sample, horizon),
    }


def cannot_judge_at(follow_up: Floats, horizon: float) -> str | None:
    happened, is_free = _sides(follow_up, horizon)
    if min(happened.sum(), is_free.sum()) >= FEWEST_CASES:
        return None
    return f"Too few to judge by: {happened.sum()} had the event by then, and {is_free.sum()} were followed so long."


def calibration_curve(follow_up: Floats, free: Floats, horizon: float) -> Iterator[dict[str, float | None]]:
    """Yield the predicted and Kaplan-Meier's chance of the event, in groups that were followed to the horizon."""
    count = min(_MOST_GROUPS, len(free) // _FEWEST_IN_A_GROUP)
    cuts = np.quantile(free, np.arange(1, count) / count)  # Equal predictions stay together.
    group_of = np.searchsorted(cuts, free)
    for group in np.unique(group_of)[::-1] if count else ():
        own = group_of == group
        observed = survival_at(follow_up[own], horizon)
        if observed.value is not None:
            low, high = (None if end is None else 1 - end for end in (observed.high, observed.low))
            point = {"x": 1 - float(free[own].mean()), "y": 1 - observed.value, "low": low, "high": high}
            yield point | {"patients": int(own.sum())}


def decision_curve(follow_up: Floats, free: Floats, horizon: float) -> Iterator[dict[str, float | None]]:
    """Yield the net benefit of treating those whose chance of the event reaches each threshold (Vickers, 2008)."""
    for threshold in _THRESHOLDS.tolist():
        treated = 1 - free >= threshold
        spared = survival_at(follow_up[treated], horizon, with_interval=False).value if treated.any() else 1.0
        if spared is not None:
            benefit = float(treated.mean()) * (1 - spared - spared * threshold / (1 - threshold))
            yield {"x": threshold, "y": benefit, "patients": int(treated.sum())}


def _sides(follow_up: Floats, horizon: float) -> tuple[np.ndarray, np.ndarray]:
    """Return who had the event by the horizon, and who is known not to have."""
    happened = (follow_up[:, 0] <= horizon) & (follow_up[:, 1] == 1)
    return happened, (follow_up[:, 0] >= horizon) & ~happened


def _known_at(rows: Labelled, horizon: float) -> Labelled:
    """Keep those whose state is known, as two classes. Each is weighted by the inverse chance of its being known."""
    times, events = rows.targets.T
    happened, is_free = _sides(rows.targets, horizon)
    known, just_before = happened | is_free, np.nextafter(np.minimum(times, horizon), -np.inf)
    # At one time, events come before censoring. The weighted share of events is then Kaplan-Meier's.
    followed = kaplan_meier(np.where(events, np.nextafter(times, -np.inf), times), 1 - events)
    free = rows.predicted[known, 0]
    return Labelled(
        np.array(rows.patients)[known].tolist(),
        happened[known].astype(float),
        np.c_[free, 1 - free],
        weights=1 / followed.evaluate(just_before[known]),
    )


def _observed_to_expected(sample: Sample, horizon: float) -> Estimate:
    """Kaplan-Meier's interval is stretched, in logarithms, to that of a jackknife over any held-out sites."""
    follow_up, expected = sample.rows.targets, 1 - sample.rows.predicted[:, 0]
    if not expected.any():
        return Estimate(note="No event was expected.")
    observed = survival_at(follow_up, horizon)
    value, low, high = np.log((1 - np.array([observed.value, observed.high, observed.low])) / expected.mean())
    others = sample.without_each_group > 0
    without_each = [(1 - kaplan_meier(*follow_up[own].T).evaluate(horizon)) / expected[own].mean() for own in others]
    widening = for_groups(np.array(without_each) / np.exp(value), (high - low) / 2 / Z_95)
    return Estimate(*np.exp(value + widening * (np.array([value, low, high]) - value)).tolist())


def _calibration_slope(sample: Sample, horizon: float) -> Estimate:
    """Cox's coefficient of the predicted log cumulative hazard, with follow-up ended at the horizon."""
    follow_up, free = sample.rows.targets, sample.rows.predicted[:, 0]
    ended = np.c_[np.minimum(follow_up[:, 0], horizon), _sides(follow_up, horizon)[0]]
    log_hazards = np.log(-np.log(free.clip(1e-12, 1 - 1e-12)))
    (slope,) = Patients.of(ended, [0] * len(free), sample.rows.patients, sample.groups).fit(log_hazards[:, None]).ratios
    return slope.logged
