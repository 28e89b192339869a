"""Held-out synthetic sites of unequal size, each of which shifts its patients' scores."""

import numpy as np
from scipy.stats import norm

from wsi_assets.evaluation.judging import Labelled, Sample, judge
from wsi_assets.evaluation.weighted import auc

_GAP, _SHIFT, _PATIENTS = 1.5, 0.8, 400
TRUE_AUC = norm.cdf(_GAP / np.sqrt(2 * (1 + _SHIFT**2)))


def trial_of_sites(seed, sites, one_class_each):
    """Return whether an interval holds the AUC of all such sites, with the sites known and without."""
    rng = np.random.default_rng(seed)
    site = np.append(np.arange(sites), rng.choice(sites, _PATIENTS - sites, p=rng.dirichlet(np.ones(sites))))
    labels = site % 2 if one_class_each else rng.random(_PATIENTS) < rng.beta(2, 2, sites)[site]
    scores = _GAP * labels + rng.normal(0, _SHIFT, sites)[site] + rng.normal(size=_PATIENTS)
    rows = Labelled(list(map(str, range(_PATIENTS))), labels.astype(float), np.column_stack([-scores, scores]))
    known = dict(zip(rows.patients, map(str, site), strict=True))
    found = {name: judge(Sample(rows, groups=own), auc) for name, own in (("by site", known), ("by patient", {}))}
    return {name: one.low <= TRUE_AUC <= one.high for name, one in found.items()}
