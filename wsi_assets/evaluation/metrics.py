"""Judge predicted classes on one test set: each class against the rest, with DeLong's interval for its AUC."""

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
    two_sided_p,
    with_interval,
)
from wsi_assets.evaluation.weighted import Floats, auc, class_auprc, unweighted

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
