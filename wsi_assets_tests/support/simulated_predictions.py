"""Predictions whose true AUC or C-index is known, of patients with one to four slides each."""

import numpy as np
from scipy.special import expit, ndtr, ndtri

from wsi_assets.evaluation import weighted
from wsi_assets.evaluation.judging import Labelled, Sample, delong, difference, judge, paired_delong, rates

PATIENTS = 200
SHARED = 0.7
"""The share of a slide's noise that is its patient's."""


def _noise(rng, owner):
    shared = rng.normal(size=owner.max() + 1)[owner]
    return SHARED**0.5 * shared + (1 - SHARED) ** 0.5 * rng.normal(size=len(owner))


def _two_models(rng, owner):
    """Their errors are alike in size, and correlated."""
    common = _noise(rng, owner)
    return [(common + _noise(rng, owner)) / 2**0.5 for _ in range(2)]


def _follow_up(rng, patients):
    severity = rng.normal(size=patients)
    death, lost = rng.exponential(np.exp(-severity)), rng.exponential(2, patients)
    return severity, np.column_stack([np.minimum(death, lost), death < lost])


def true_c_index():
    """From four million independent pairs."""
    rng, pairs = np.random.default_rng(0), 4_000_000
    (one, first), (other, second) = _follow_up(rng, pairs), _follow_up(rng, pairs)
    comparable = (first[:, 0] < second[:, 0]) & (first[:, 1] == 1)
    return float((one + rng.normal(size=pairs) > other + rng.normal(size=pairs))[comparable].mean())


def _covers(estimate, truth):
    """Giving no interval claims nothing."""
    return estimate.low is None or estimate.low <= truth <= estimate.high


def _rejects(found):
    return found[1] is not None and found[1] < 0.05


def trial_of_auc(seed, auc, patients=PATIENTS, positives=80):
    """Return whether each interval covers the truth, and whether each test rejects a true null."""
    rng = np.random.default_rng(seed)
    owner = np.repeat(np.arange(patients), rng.integers(1, 5, patients))
    positive, names, gap = owner < positives, owner.astype(str), ndtri(auc) * 2**0.5
    scores = [gap * positive + noise for noise in _two_models(rng, owner)]
    rows = [
        Sample(Labelled(names.tolist(), positive.astype(float), expit(np.column_stack([-own, own])))) for own in scores
    ]
    called = scores[0] > gap / 2
    return {
        "bootstrap covers": _covers(found := judge(rows[0], weighted.auc), auc),
        "gives an interval": found.low is not None,
        "DeLong covers": _covers(delong(positive, scores[0], names), auc),
        "sensitivity covers": _covers(rates(positive, called, names.tolist())["sensitivity"], ndtr(gap / 2)),
        "bootstrap rejects": _rejects(difference(*rows, weighted.auc)),
        "DeLong rejects": _rejects(paired_delong(positive, *scores, names)),
    }


def trial_of_c_index(seed, c_index):
    rng = np.random.default_rng(seed)
    owner = np.repeat(np.arange(PATIENTS), rng.integers(1, 5, PATIENTS))
    severity, follow_up = _follow_up(rng, PATIENTS)
    risks = [(severity[owner] + noise)[:, None] for noise in _two_models(rng, owner)]
    rows = [Sample(Labelled(owner.astype(str).tolist(), follow_up[owner], own)) for own in risks]
    return {
        "bootstrap covers": _covers(judge(rows[0], weighted.harrell_c), c_index),
        "bootstrap rejects": _rejects(difference(*rows, weighted.harrell_c)),
    }


def shares(trial, *settings, sets):
    results = [trial(seed, *settings) for seed in range(sets)]
    return {name: float(np.mean([one[name] for one in results])) for name in results[0]}
