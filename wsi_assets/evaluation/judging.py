"""Judge held-out predictions, or compare two sets of them, with intervals that claim no more than the patients show."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from wsi_assets.evaluation import weighted, widening
from wsi_assets.evaluation.bootstrap import RESAMPLES, Estimate, estimate, p_value, resampling_weights, too_few_cases
from wsi_assets.evaluation.proportions import at_least_wilsons
from wsi_assets.evaluation.weighted import Floats, Metric

FEWEST_TO_COMPARE = 10
_NO_PAIRS = "It is undefined: no fold tests patients who differ in their outcome."
_OF_RISKS = (weighted.harrell_c, weighted.uno_c)
_OF_EACH_CLASS = (weighted.auc, weighted.class_auc, weighted.balanced_accuracy)
_CORRELATIONS = (weighted.pearson_r, weighted.spearman_r, weighted.weighted_kappa)
_RANGES: Mapping[object, tuple[float, float]] = {
    **dict.fromkeys((*_OF_RISKS, *_OF_EACH_CLASS, weighted.accuracy), (0, 1)),
    **dict.fromkeys(_CORRELATIONS, (-1, 1)),
    **dict.fromkeys((weighted.mae, weighted.mean_steps_off), (0, np.inf)),
    weighted.r2: (-np.inf, 1),
}


class Labelled(NamedTuple):
    """Aligned rows, each of a slide or of a patient."""

    patients: Sequence[str]
    targets: Floats
    predicted: Floats


@dataclass(frozen=True, eq=False)
class Sample:
    """Held-out predictions, with what makes them depend on each other."""

    rows: Labelled
    """Each slide or patient once."""
    folds: Sequence[Labelled] = ()
    """Each fold's own predictions, unless all folds tested the same patients."""
    groups: Mapping[str, str] = field(default_factory=dict)
    """Each patient's site or other group, where whole groups were held out."""
    _kept: dict[Metric, Floats] = field(default_factory=dict, init=False)

    @cached_property
    def patients(self) -> np.ndarray:
        return np.unique(self.rows.patients)

    @property
    def without_each_group(self) -> Floats:
        """Weightings of the patients. With too few groups there are none, and a result speaks only for those."""
        names, group_of = np.unique([self.groups.get(one, one) for one in self.patients], return_inverse=True)
        count = len(names) if self.groups and len(names) >= widening.FEWEST_GROUPS else 0
        return np.asarray(group_of != np.arange(count)[:, None], float)

    def resampled(self, metric: Metric, *, within_folds: bool) -> Floats:
        """Return the metric, its value in each resample, and then without each group. Equal patients resample alike."""
        weights = np.vstack([resampling_weights(self.patients.tolist()), self.without_each_group])
        return self._weighted(metric, weights, within_folds)

    def within_folds(self, metric: Metric) -> Floats:
        """Like `resampled`, and kept for the sample's many comparisons."""
        if metric not in self._kept:
            self._kept[metric] = self.resampled(metric, within_folds=True)
        return self._kept[metric]

    def value(self, metric: Metric, *, within_folds: bool) -> Floats:
        return self._weighted(metric, np.ones((1, len(self.patients))), within_folds)

    def cases(self, metric: Metric, *, within_folds: bool) -> int:
        """Count the patients that the metric rests on. A fold with one class adds none to a figure within folds."""
        overall = _cases(metric, self.rows)
        if not (within_folds and self.folds):
            return overall or len(self.patients)
        repeats = sum(len(set(fold.patients)) for fold in self.folds) / len(self.patients)
        return min(overall, round(sum(_cases(metric, fold) for fold in self.folds) / repeats))

    def _weighted(self, metric: Metric, weights: Floats, within_folds: bool) -> Floats:
        def of(rows: Labelled) -> Floats:
            return metric(rows.targets, rows.predicted, weights[:, self.patients.searchsorted(rows.patients)])

        if not (within_folds and self.folds):
            return of(self.rows)
        by_fold = np.array([of(fold) for fold in self.folds])
        pairs = np.array([_pairs(fold.targets) for fold in self.folds], float)[:, None] * np.isfinite(by_fold)
        return weighted.ratio(np.nansum(by_fold * pairs, axis=0), pairs.sum(axis=0))


def judge(sample: Sample, metric: Metric, *, with_interval: bool = True) -> Estimate:
    """Risks of different folds are on different scales, so they are compared only within a fold."""
    kind, within = getattr(metric, "func", metric), metric in _OF_RISKS
    values = (sample.resampled if with_interval else sample.value)(metric, within_folds=within)
    if not with_interval or np.isnan(values[0]):
        return estimate(values[:1], patients=len(sample.patients))
    cases, chance = sample.cases(metric, within_folds=within), _chance(kind, sample.rows) if sample.folds else None
    found = estimate(_widened(values, cases, chance), patients=len(sample.patients), cases=cases)
    found = at_least_wilsons(found, cases) if kind in (*_OF_RISKS, *_OF_EACH_CLASS) else found
    if found.low is None or found.high is None:
        return found
    # A fold that tests more of one class has trained on less of it. That lowers a pooled figure, even below chance.
    unpooled = [] if chance is None else [chance, sample.value(metric, within_folds=True)[0]]
    low, high = np.clip([found.low, np.nanmax([found.high, *unpooled])], *_RANGES[kind]).tolist()
    return found._replace(low=low, high=high)


def difference(own: Sample, theirs: Sample, metric: Metric) -> tuple[Estimate, float | None]:
    """Return one's metric minus the other's, and the p-value. Both hold the same patients and groups.

    Each is judged within its folds, since pooling costs a weak model more than a noisy one.
    """
    if np.isnan((differences := own.within_folds(metric) - theirs.within_folds(metric))[0]):
        return Estimate(note=_NO_PAIRS), None
    cases = min(side.cases(metric, within_folds=True) for side in (own, theirs))
    if cases < FEWEST_TO_COMPARE:
        return too_few_cases(float(differences[0]), cases), None
    differences = _widened(differences, cases, 0 if own.folds or theirs.folds else None)
    found = estimate(differences, patients=len(own.patients))
    return found, None if found.low is None else p_value(differences)


def _widened(values: Floats, cases: int, chance: float | None) -> Floats:
    """Spread the resamples about the value. `chance` is given where folds trained on each other's test patients."""
    value, resampled, without_each = values[0], values[1 : 1 + RESAMPLES], values[1 + RESAMPLES :]
    if not (finite := resampled[np.isfinite(resampled)]).size or not (error := float(finite.std())):
        return values[: 1 + RESAMPLES]
    if np.isnan(without_each).any():  # One group holds a whole class, and so nothing shows how groups differ.
        return np.append(value, resampled * np.nan)
    factor = widening.for_few_cases(cases)
    if chance is not None:
        factor *= widening.for_shared_training((value - chance) / (error * factor))
    factor = max(factor, widening.for_groups(without_each, error))
    return np.append(value, value + factor * (resampled - value))


def _cases(metric: Metric, rows: Labelled) -> int:
    """Count the patients with the event, or those of the rarest class, or those who lack the commonest value."""
    kind, targets = getattr(metric, "func", metric), rows.targets
    if kind in _OF_RISKS:
        return len({patient for patient, event in zip(rows.patients, targets[:, 1], strict=True) if event})
    if kind is weighted.class_auc:
        targets = targets == metric.args[0]  # type: ignore[attr-defined]
    _, counts = np.unique(
        [own for _, own in set(zip(rows.patients, targets.tolist(), strict=True))], return_counts=True
    )
    return int(counts.min() if kind in _OF_EACH_CLASS and len(counts) > 1 else counts.sum() - counts.max())


def _pairs(targets: Floats) -> int:
    """Count the pairs of rows whose outcomes are known to differ."""
    if targets.ndim == 1:
        return int(len(targets) ** 2 - np.square(np.unique(targets, return_counts=True)[1]).sum()) // 2
    times, died = targets[:, 0], targets[:, 1] == 1
    outlived = len(times) - np.sort(times[died]).searchsorted(times[died], "right")
    return int((outlived - np.sort(times[~died]).searchsorted(times[died], "left")).sum())


def _chance(kind: object, rows: Labelled) -> float | None:
    """Return what the metric would be if the predictions had nothing to do with the labels."""
    if kind is weighted.accuracy:
        called = np.bincount(rows.predicted.argmax(axis=1), minlength=rows.predicted.shape[1])
        return float(called[rows.targets.astype(int)].mean() / len(rows.targets))
    if kind is weighted.balanced_accuracy:
        return 1 / len(np.unique(rows.targets))
    return 0.0 if kind in _CORRELATIONS else 0.5 if kind in (*_OF_RISKS, *_OF_EACH_CLASS) else None
