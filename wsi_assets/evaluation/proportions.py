"""Sensitivity, specificity and predictive values. Wilson's interval holds near 100%, where resampling does not."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from wsi_assets.evaluation.bootstrap import Z_95, Estimate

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
    by_patient = np.bincount(np.unique(patients, return_inverse=True)[1], hits - share)
    variance = float(by_patient @ by_patient) / len(hits) ** 2
    count = min(len(hits), share * (1 - share) / variance) if variance > 1e-12 else len(by_patient)
    pull = Z_95**2 / count
    centre, reach = share + pull / 2, np.sqrt(pull * (share * (1 - share) + pull / 4))
    low, high = (centre - reach) / (1 + pull), (centre + reach) / (1 + pull)
    return Estimate(share, float(np.clip(low, 0, share)), float(np.clip(high, share, 1)))
