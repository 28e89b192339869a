"""Judge held-out predictions, or compare two sets of them, with intervals that claim no more than the patients show.

Patients are resampled, or whole sites where many were held out, and the models are held fixed.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from statistics import NormalDist, fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsi_assets.errors import counted
from wsi_assets.evaluation import weighted
from wsi_assets.evaluation.weighted import Floats, Metric, auc, class_auprc, unweighted

RESAMPLES = 1000
FEWEST_PATIENTS, FEWEST_CASES, MANY_CASES = 10, 5, 30
"""Cases are the patients that a metric rests on: those of its rarest class, or those with the event."""
Z_95 = NormalDist().inv_cdf(0.975)
FEWEST_GROUPS, MANY_GROUPS = 5, 20
"""Held-out sites or other groups: enough to widen an interval by, and enough to resample."""
_NEAR, _FAR = Z_95 * 2**0.5, 4.0
"""Distances from chance, in standard errors."""
RATES = ("sensitivity", "specificity", "ppv", "npv")
FEWEST_TO_COMPARE = 10
_LEAST_P = 1e-10
"""No approximation holds further into the tail."""
TOO_RARE = "No interval: a class or the event is so rare that it rests on"
_OF_RISKS = (weighted.harrell_c, weighted.uno_c)
_OF_EACH_CLASS = (weighted.auc, weighted.class_auc, weighted.balanced_accuracy)
_CORRELATIONS = (weighted.pearson_r, weighted.spearman_r, weighted.weighted_kappa)
_RANGES: Mapping[object, tuple[float, float]] = {
    **dict.fromkeys((*_OF_RISKS, *_OF_EACH_CLASS, weighted.accuracy, weighted.auprc), (0, 1)),
    **dict.fromkeys(_CORRELATIONS, (-1, 1)),
    **dict.fromkeys((weighted.mae, weighted.mean_steps_off), (0, np.inf)),
    weighted.r2: (-np.inf, 1),
    weighted.brier: (0, 2),
}


class Estimate(NamedTuple):
    """The interval is a 95% one. `note` says why anything is None."""

    value: float | None = None
    low: float | None = None
    high: float | None = None
    note: str | None = None


_NO_AUC = Estimate(note="AUC is undefined: fewer than two classes are present.")
_UNDEFINED = Estimate(note="It is undefined: the labels or the predictions do not vary.")


@lru_cache(maxsize=16)
def resampling_weights(patients: int) -> NDArray[np.uint8]:
    """Return how often each patient is drawn in each resample. The first weighting is the sample itself."""
    draws = np.random.default_rng(0).multinomial(patients, np.full(patients, 1 / patients), RESAMPLES)
    return np.vstack([np.ones(patients, int), draws]).astype(np.uint8)


def estimate(values: Floats, *, patients: int, cases: int = MANY_CASES) -> Estimate:
    """Return the value and its interval, given a metric under each of `resampling_weights`."""
    value, resampled = float(values[0]), values[1:][np.isfinite(values[1:])]
    if not np.isfinite(value):
        return _UNDEFINED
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
    return Estimate(value, note=f"{TOO_RARE} {counted(cases, 'patient')}.")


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


def two_sided_p(errors: float) -> float:
    """Of a normal result that lies so many standard errors from its null value."""
    return math.erfc(abs(errors) / 2**0.5)


# How much wider an interval must be than resampling patients makes it. Each function returns a factor of 1 or more.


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


def rates(positive: NDArray[np.bool_], called: NDArray[np.bool_], patients: Sequence[str]) -> dict[str, Estimate]:
    """Return each of `RATES`. Wilson's interval holds near 100%, where resampling does not."""
    right, whose = positive == called, np.array(patients, str)
    among = {
        "is positive": positive,
        "is negative": ~positive,
        "is called positive": called,
        "is called negative": ~called,
    }
    return {
        name: proportion(right[rows], whose[rows]) if rows.any() else Estimate(note=f"It is undefined: none {lack}.")
        for name, (lack, rows) in zip(RATES, among.items(), strict=True)
    }


def proportion(hits: NDArray[np.bool_], patients: NDArray[np.str_]) -> Estimate:
    """Return the share of hits, with Wilson's interval. That widens as the slides of each patient agree more."""
    share = float(hits.mean())
    _, patient_of, slides = np.unique(patients, return_inverse=True, return_counts=True)
    by_patient = np.bincount(patient_of, hits - share)
    variance = float(by_patient @ by_patient) / len(hits) ** 2
    count = min(len(hits), share * (1 - share) / variance) if variance > 1e-12 else len(by_patient)
    # Few patients show poorly how far their slides agree. At worst they agree wholly.
    count = max(count / for_few_cases(len(slides)) ** 2, min(count, len(hits) ** 2 / float(slides @ slides)))
    return Estimate(share, *_wilson(share, count))


def at_least_wilsons(found: Estimate, cases: int) -> Estimate:
    """Widen the interval of an AUC or the like that rests on few cases. They may all have been easy ones.

    By chance alone, an AUC varies as much as a share of three times its cases.
    """
    if cases >= MANY_CASES or found.value is None or found.low is None or found.high is None:
        return found
    low, high = _wilson(found.value, 3 * cases)
    return found._replace(low=min(low, found.low), high=max(high, found.high))


def _skewed(found: Estimate) -> Estimate:
    """Sites that happened to be easy also seem to differ little, so stretch the interval as log odds would."""
    if found.value is None or found.low is None or found.high is None or not 0 < found.value < 1:
        return found
    reach = min((found.high - found.low) / 2 / (found.value * (1 - found.value)), 30)
    low, high = (found.value / (found.value + (1 - found.value) * math.exp(side * reach)) for side in (1, -1))
    return found._replace(low=min(low, found.low), high=max(high, found.high))


def _wilson(share: float, count: float) -> tuple[float, float]:
    pull = Z_95**2 / count
    centre, reach = share + pull / 2, np.sqrt(pull * (share * (1 - share) + pull / 4))
    low, high = (centre - reach) / (1 + pull), (centre + reach) / (1 + pull)
    return float(np.clip(low, 0, share)), float(np.clip(high, share, 1))


class Labelled(NamedTuple):
    """Aligned rows, each of a slide or of a patient."""

    patients: Sequence[str]
    targets: Floats
    predicted: Floats
    calls: Floats | None = None
    """Each row's predicted class, where an operating point may have decided that."""
    weights: Floats | float = 1.0
    """For how many each row stands, where others were censored."""

    @property
    def called(self) -> np.ndarray:
        return self.predicted.argmax(axis=1) if self.calls is None else self.calls.astype(int)

    def read_by(self, metric: Metric) -> Floats:
        return np.eye(self.predicted.shape[1])[self.called] if metric in weighted.OF_CALLS else self.predicted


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
        count, group_of = self._grouping
        return np.asarray(group_of != np.arange(count if count >= FEWEST_GROUPS else 0)[:, None], float)

    @cached_property
    def _grouping(self) -> tuple[int, np.ndarray]:
        """How many groups were held out, and the number of each patient's."""
        names, group_of = np.unique([self.groups.get(one, one) for one in self.patients], return_inverse=True)
        return len(names) if self.groups else 0, group_of

    @cached_property
    def pooled(self) -> "Sample":
        """The same, to be judged as one test set and not within its folds."""
        return replace(self, folds=())

    def resampled(self, metric: Metric) -> Floats:
        """Return the metric, its value in each resample, and then without each group. Equal patients resample alike."""
        if metric not in self._kept:  # One sample serves many comparisons.
            count, group_of = self._grouping
            by_group = count >= MANY_GROUPS
            draws = resampling_weights(count)[:, group_of] if by_group else resampling_weights(len(self.patients))
            weights = np.vstack([draws, self.without_each_group])
            self._kept[metric] = self._weighted(metric, np.asfortranarray(weights))  # Metrics pick whole columns.
        return self._kept[metric]

    def value(self, metric: Metric) -> Floats:
        return self._weighted(metric, np.ones((1, len(self.patients))))

    def cases(self, metric: Metric) -> int:
        """Count the patients that the metric rests on. A fold with one class adds none."""
        overall = _cases(metric, self.rows)
        if not self.folds:
            return overall or len(self.patients)
        repeats = sum(len(set(fold.patients)) for fold in self.folds) / len(self.patients)
        return min(overall, round(sum(_cases(metric, fold) for fold in self.folds) / repeats))

    def _weighted(self, metric: Metric, weights: Floats) -> Floats:
        def of(rows: Labelled) -> Floats:
            own = weights[:, self.patients.searchsorted(rows.patients)] * rows.weights
            return metric(rows.targets, rows.read_by(metric), own)

        if not self.folds:
            return of(self.rows)
        by_fold = np.array([of(fold) for fold in self.folds])
        # A fold that loses its one large site has few pairs left, and those must not speak for all that it had.
        kept = np.array([weights[:, self.patients.searchsorted(fold.patients)].mean(axis=1) for fold in self.folds])
        pairs = np.array([_pairs(fold.targets) for fold in self.folds], float)[:, None] * kept**2 * np.isfinite(by_fold)
        return weighted.ratio(np.nansum(by_fold * pairs, axis=0), pairs.sum(axis=0))


def judge(sample: Sample, metric: Metric, *, with_interval: bool = True, within_folds: bool = False) -> Estimate:
    """Risks of different folds are on different scales, so they are always compared only within a fold."""
    kind, judged = getattr(metric, "func", metric), sample if within_folds or metric in _OF_RISKS else sample.pooled
    if not with_interval:
        value = judged.value(metric).item()
        return Estimate(value) if np.isfinite(value) else _UNDEFINED
    patients, cases = len(sample.patients), judged.cases(metric)
    if patients < FEWEST_PATIENTS or cases < FEWEST_CASES:  # They get no interval, so their value will do.
        return estimate(judged.value(metric), patients=patients, cases=cases)
    chance = _chance(kind, sample.rows) if sample.folds else None
    found = estimate(_widened(judged.resampled(metric), cases, chance), patients=patients, cases=cases)
    if kind in (*_OF_RISKS, *_OF_EACH_CLASS):
        found = at_least_wilsons(_skewed(found) if len(sample.without_each_group) else found, cases)
    if found.low is None or found.high is None:
        return found
    # A fold that tests more of one class has trained on less of it. That lowers a pooled figure, even below chance.
    unpooled = [] if chance is None else [chance, sample.value(metric)[0]]
    low, high = np.clip([found.low, np.nanmax([found.high, *unpooled])], *_RANGES.get(kind, (-np.inf, np.inf))).tolist()
    return found._replace(low=low, high=high)


def p_above_chance(sample: Sample, metric: Metric, found: Estimate) -> float | None:
    """Return the two-sided p-value that the interval implies, and 1 at or below chance.

    A share of the resamples could not be small enough to outlast a correction for many targets.
    """
    if found.value is None or (found.low is None and found.value < 1):
        return None
    chance, cases = _chance(metric, sample.rows), sample.pooled.cases(metric)
    if chance is None or cases < FEWEST_CASES:
        return None
    # Resamples of a nearly perfect result hardly vary, but by chance alone it would vary this much.
    by_chance = (1 - chance) / (3 * cases) ** 0.5
    error = max(by_chance, 0 if found.low is None else (found.value - found.low) / Z_95)
    return float(np.clip(math.erfc((found.value - chance) / error / 2**0.5), _LEAST_P, 1))


def difference(own: Sample, theirs: Sample, metric: Metric) -> tuple[Estimate, float | None]:
    """Return one's metric minus the other's, and the p-value. Both hold the same patients and groups.

    Each is judged within its folds, since pooling costs a weak model more than a noisy one.
    """
    differences = own.resampled(metric) - theirs.resampled(metric)
    if np.isnan(differences[0]):
        return Estimate(note="It is undefined: no fold tests patients who differ in their outcome."), None
    cases = min(side.cases(metric) for side in (own, theirs))
    if cases < FEWEST_TO_COMPARE:
        return too_few_cases(float(differences[0]), cases), None
    differences = _widened(differences, cases, 0 if own.folds or theirs.folds else None)
    found = estimate(differences, patients=len(own.patients))
    return found, None if found.low is None else p_value(differences)


def _widened(values: Floats, cases: int, chance: float | None) -> Floats:
    """Spread the resamples about the value. `chance` is given where folds trained on each other's test patients."""
    value, resampled, without_each = values[0], values[1 : 1 + RESAMPLES], values[1 + RESAMPLES :]
    finite = resampled[np.isfinite(resampled)]
    error = float(finite.std()) if finite.size else 0.0
    if not error:
        return values[: 1 + RESAMPLES]
    if np.isnan(without_each).any():  # One group holds a whole class, and so nothing shows how groups differ.
        return np.append(value, resampled * np.nan)
    factor = for_few_cases(cases)
    if chance is not None:
        factor *= for_shared_training((value - chance) / (error * factor))
    factor = max(factor, for_groups(without_each, error))
    return np.append(value, value + factor * (resampled - value))


def _cases(metric: Metric, rows: Labelled) -> int:
    """Count the patients with the event, or those of the rarest class, or those who lack the commonest value."""
    kind, targets = getattr(metric, "func", metric), rows.targets
    if kind in _OF_RISKS:
        return len({patient for patient, event in zip(rows.patients, targets[:, 1], strict=True) if event})
    if kind is weighted.class_auc:
        targets = targets == metric.args[0]  # type: ignore[attr-defined]
    counts = Counter(own for _, own in set(zip(rows.patients, targets.tolist(), strict=True))).values()
    return min(counts) if kind in (*_OF_EACH_CLASS, weighted.auprc) and len(counts) > 1 else sum(counts) - max(counts)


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
        called = np.bincount(rows.called, minlength=rows.predicted.shape[1])
        return float(called[rows.targets.astype(int)].mean() / len(rows.targets))
    if kind is weighted.balanced_accuracy:
        return 1 / len(np.unique(rows.targets))
    return 0.0 if kind in _CORRELATIONS else 0.5 if kind in (*_OF_RISKS, *_OF_EACH_CLASS) else None


def class_estimates(rows: Labelled, classes: Sequence[str]) -> dict[str, Estimate]:
    """Return each class's metrics, named as in `auc:NAME`, and the overall ones.

    Of two classes, those are the second's. Of more, they are means over the classes present.
    """
    by_class = [_against_the_rest(rows, index) for index in range(len(classes))]
    present = [own for own in by_class if own["support"].value]
    if len(classes) == 2:
        area, judged = by_class[1]["auc"], by_class[1:]
    else:
        area, judged = judge(Sample(rows), auc) if len(present) > 1 else _NO_AUC, present
    found = {"auc": area}
    for metric in ("auprc", "sensitivity", "specificity"):
        values = [value for own in judged if (value := own[metric].value) is not None]
        found[metric] = Estimate(fmean(values)) if values else Estimate(note=area.note)
    for name, own in zip(classes, by_class, strict=True):
        found |= {f"{metric}:{name}": estimate for metric, estimate in own.items()}
    return found


def _against_the_rest(rows: Labelled, index: int) -> dict[str, Estimate]:
    positive = rows.targets == index
    of_calls = rates(positive, rows.called == index, rows.patients)
    return {
        "support": Estimate(float(positive.sum())),
        "auc": delong(positive, rows.predicted[:, index], np.array(rows.patients, str)),
        "auprc": Estimate(unweighted(partial(class_auprc, index), rows.targets, rows.predicted)),
        "sensitivity": of_calls["sensitivity"],
        "specificity": of_calls["specificity"],
    }


def delong(positive: NDArray[np.bool_], scores: Floats, patients: NDArray[np.str_]) -> Estimate:
    """Where patients have several rows, this is Obuchowski's extension (Biometrics 1997), which lets them correlate."""
    if positive.all() or not positive.any():
        return _NO_AUC
    area, pulls = _area(positive, scores, patients)
    error, cases = _standard_error(pulls, positive, patients)
    low, high = np.clip([area - Z_95 * error, area + Z_95 * error], 0, 1).tolist()
    return at_least_wilsons(with_interval(area, low, high, patients=len(set(patients)), cases=cases), cases)


def paired_delong(
    positive: NDArray[np.bool_], scores: Floats, baseline: Floats, patients: NDArray[np.str_]
) -> tuple[Estimate, float | None]:
    """Return one AUC minus another on the same rows, and the two-sided p-value. Both classes must be present."""
    (area, pulls), (their_area, their_pulls) = _area(positive, scores, patients), _area(positive, baseline, patients)
    gain = area - their_area
    error, cases = _standard_error(pulls - their_pulls, positive, patients)
    if cases < FEWEST_TO_COMPARE:
        return too_few_cases(gain, cases), None
    found = with_interval(gain, gain - Z_95 * error, gain + Z_95 * error, patients=len(set(patients)), cases=cases)
    return found, None if found.low is None else two_sided_p(gain / error)


def _area(positive: NDArray[np.bool_], scores: Floats, patients: NDArray[np.str_]) -> tuple[float, Floats]:
    """Return the AUC, and how far each patient's positive rows and negative rows pull it, shaped [2, patients]."""
    names, patient_of = np.unique(patients, return_inverse=True)
    pulls = []
    for side, signed in ((positive, scores), (~positive, -scores)):
        others = np.sort(signed[~side])
        wins = (others.searchsorted(signed[side], "left") + others.searchsorted(signed[side], "right")) / 2
        won = wins / len(others)
        pulls.append(np.bincount(patient_of[side], (won - won.mean()) / len(won), len(names)))
    return float(wins.sum() / (len(wins) * len(others))), np.array(pulls)  # Either side gives the same area.


def _standard_error(pulls: Floats, positive: NDArray[np.bool_], patients: NDArray[np.str_]) -> tuple[float, int]:
    """Also count the patients of the rarer class. With one the error is NaN, and with few larger than DeLong's own."""
    counts = np.array([len(set(own)) for own in (patients[positive], patients[~positive], patients)])
    cases = int(counts.min())
    if cases < 2:
        return np.nan, cases
    one, other = pulls
    error = float(np.sqrt(max(0.0, counts / (counts - 1) @ [one @ one, other @ other, 2 * one @ other])))
    return error * for_few_cases(cases) if cases < MANY_CASES else error, cases
