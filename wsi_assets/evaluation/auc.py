"""The area under the ROC curve, with 95% intervals."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr
from scipy.stats import rankdata

from wsi_assets.evaluation.bootstrap import MANY_CASES, Z_95, Estimate, too_few_cases, with_interval
from wsi_assets.evaluation.judging import FEWEST_TO_COMPARE, Labelled, Sample, judge
from wsi_assets.evaluation.proportions import at_least_wilsons
from wsi_assets.evaluation.weighted import Floats, auc
from wsi_assets.evaluation.widening import for_few_cases


class _Shares(NamedTuple):
    """An AUC, and how far each patient's positive and negative rows pull it. DeLong's variance comes from those."""

    area: float
    of_positives: Floats
    of_negatives: Floats


def delong(positive: NDArray[np.bool_], scores: Floats, patients: NDArray[np.str_]) -> Estimate:
    """Where patients have several rows, this is Obuchowski's extension (Biometrics 1997), which lets them correlate."""
    if positive.all() or not positive.any():
        return Estimate(note="AUC is undefined: fewer than two classes are present.")
    shares, cases = _shares(positive, scores, patients), _cases(positive, patients)
    reach = Z_95 * _standard_error(shares, positive, patients)
    low, high = np.clip([shares.area - reach, shares.area + reach], 0, 1).tolist()
    return at_least_wilsons(with_interval(shares.area, low, high, patients=len(set(patients)), cases=cases), cases)


def paired_delong(
    positive: NDArray[np.bool_], scores: Floats, baseline: Floats, patients: NDArray[np.str_]
) -> tuple[Estimate, float | None]:
    """Return one AUC minus another on the same rows, and the two-sided p-value. Both classes must be present."""
    own, theirs = (_shares(positive, side, patients) for side in (scores, baseline))
    gain = _Shares(
        own.area - theirs.area, own.of_positives - theirs.of_positives, own.of_negatives - theirs.of_negatives
    )
    if (cases := _cases(positive, patients)) < FEWEST_TO_COMPARE:
        return too_few_cases(gain.area, cases), None
    reach = Z_95 * (error := _standard_error(gain, positive, patients))
    found = with_interval(gain.area, gain.area - reach, gain.area + reach, patients=len(set(patients)), cases=cases)
    return found, None if found.low is None else 2 * float(ndtr(-abs(gain.area) / error))


def macro_auc(labels: NDArray[np.int64], probabilities: Floats, patients: NDArray[np.str_]) -> Estimate:
    """Average one-against-rest AUCs over the classes present. The interval resamples patients."""
    if len(np.unique(labels)) < 2:
        return Estimate(note="AUC is undefined: fewer than two classes are present.")
    return judge(Sample(Labelled(patients.tolist(), labels.astype(float), probabilities)), auc)


def _cases(positive: NDArray[np.bool_], patients: NDArray[np.str_]) -> int:
    return min(len(set(patients[positive])), len(set(patients[~positive])))


def _shares(positive: NDArray[np.bool_], scores: Floats, patients: NDArray[np.str_]) -> _Shares:
    """Mid-ranks give each row's share of the pairs that it wins, without forming the pairs."""
    names, patient_of = np.unique(patients, return_inverse=True)
    ranks = rankdata(scores)
    negatives_below = (ranks[positive] - rankdata(scores[positive])) / (~positive).sum()
    positives_above = 1 - (ranks[~positive] - rankdata(scores[~positive])) / positive.sum()
    area = float(negatives_below.mean())
    of_positives, of_negatives = (
        np.bincount(patient_of[side], (won - area) / len(won), len(names)).astype(float)
        for side, won in ((positive, negatives_below), (~positive, positives_above))
    )
    return _Shares(area, of_positives, of_negatives)


def _standard_error(shares: _Shares, positive: NDArray[np.bool_], patients: NDArray[np.str_]) -> float:
    """Return NaN if either class has a single patient. With few, it is larger than DeLong's own."""
    counts = np.array([len(set(own)) for own in (patients[positive], patients[~positive], patients)])
    if counts.min() < 2:
        return np.nan
    _, one, other = shares
    error = float(np.sqrt(max(0.0, counts / (counts - 1) @ [one @ one, other @ other, 2 * one @ other])))
    return error * for_few_cases(int(counts.min())) if counts.min() < MANY_CASES else error
