"""Judge predicted classes on one test set: each class against the rest, with DeLong's interval for its AUC."""

import math
from collections.abc import Sequence
from functools import partial
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from wsi_assets.evaluation.judging import (
    FEWEST_TO_COMPARE,
    MANY_CASES,
    Z_95,
    Estimate,
    Labelled,
    Sample,
    at_least_wilsons,
    for_few_cases,
    judge,
    rates,
    too_few_cases,
    with_interval,
)
from wsi_assets.evaluation.weighted import Floats, auc, class_auc, class_auprc, unweighted

_NO_AUC = Estimate(note="AUC is undefined: fewer than two classes are present.")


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
    area, cases = _area(positive, scores), _cases(positive, patients)
    reach = Z_95 * _standard_error(_pulls(positive, scores, patients), positive, patients)
    low, high = np.clip([area - reach, area + reach], 0, 1).tolist()
    return at_least_wilsons(with_interval(area, low, high, patients=len(set(patients)), cases=cases), cases)


def paired_delong(
    positive: NDArray[np.bool_], scores: Floats, baseline: Floats, patients: NDArray[np.str_]
) -> tuple[Estimate, float | None]:
    """Return one AUC minus another on the same rows, and the two-sided p-value. Both classes must be present."""
    gain, cases = _area(positive, scores) - _area(positive, baseline), _cases(positive, patients)
    if cases < FEWEST_TO_COMPARE:
        return too_few_cases(gain, cases), None
    pulls = _pulls(positive, scores, patients) - _pulls(positive, baseline, patients)
    error = _standard_error(pulls, positive, patients)
    found = with_interval(gain, gain - Z_95 * error, gain + Z_95 * error, patients=len(set(patients)), cases=cases)
    return found, None if found.low is None else math.erfc(abs(gain) / error / math.sqrt(2))


def _area(positive: NDArray[np.bool_], scores: Floats) -> float:
    return class_auc(0, (~positive).astype(float), scores[:, None], np.ones((1, len(scores)))).item()


def _cases(positive: NDArray[np.bool_], patients: NDArray[np.str_]) -> int:
    return min(len(set(patients[positive])), len(set(patients[~positive])))


def _pulls(positive: NDArray[np.bool_], scores: Floats, patients: NDArray[np.str_]) -> Floats:
    """Return how far each patient's positive rows pull the AUC, and their negative ones, shaped [2, patients]."""
    names, patient_of = np.unique(patients, return_inverse=True)
    pulls = []
    for side, signed in ((positive, scores), (~positive, -scores)):
        others = np.sort(signed[~side])
        won = (others.searchsorted(signed[side], "left") + others.searchsorted(signed[side], "right")) / 2 / len(others)
        pulls.append(np.bincount(patient_of[side], (won - won.mean()) / len(won), len(names)))
    return np.array(pulls)


def _standard_error(pulls: Floats, positive: NDArray[np.bool_], patients: NDArray[np.str_]) -> float:
    """Return NaN if either class has a single patient. With few, it is larger than DeLong's own."""
    counts = np.array([len(set(own)) for own in (patients[positive], patients[~positive], patients)])
    if counts.min() < 2:
        return np.nan
    one, other = pulls
    error = float(np.sqrt(max(0.0, counts / (counts - 1) @ [one @ one, other @ other, 2 * one @ other])))
    return error * for_few_cases(int(counts.min())) if counts.min() < MANY_CASES else error
