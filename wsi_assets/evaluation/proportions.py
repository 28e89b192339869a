"""Sensitivity, specificity and predictive values. Wilson's interval holds near 100%, where resampling does not."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from wsi_assets.evaluation.bootstrap import MANY_CASES, Z_95, Estimate
from wsi_assets.evaluation.widening import for_few_cases

RATES = ("sensitivity", "specificity", "ppv", "npv")


def rates(positive: NDArray[np.bool_], called: NDArray[np.bool_], patients: Sequence[str]) -> dict[str, Estimate]:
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
    count = max(count / for_few_cases(len(slides)) ** 2, min(count, len(hits) ** 2 / (slides @ slides)))
    return Estimate(share, *_wilson(share, count))


def at_least_wilsons(found: Estimate, cases: int) -> Estimate:
    """Widen the interval of an AUC or the like that rests on few cases. They may all have been easy ones.

    By chance alone, an AUC varies as much as a share of three times its cases.
    """
    if cases >= MANY_CASES or found.value is None or found.low is None or found.high is None:
        return found
    low, high = _wilson(found.value, 3 * cases)
    return found._replace(low=min(low, found.low), high=max(high, found.high))


def _wilson(share: float, count: float) -> tuple[float, float]:
    pull = Z_95**2 / count
    centre, reach = share + pull / 2, np.sqrt(pull * (share * (1 - share) + pull / 4))
    low, high = (centre - reach) / (1 + pull), (centre + reach) / (1 + pull)
    return float(np.clip(low, 0, share)), float(np.clip(high, share, 1))
