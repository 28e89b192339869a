"""No claim beyond the data. `benchmarks/intervals.py` runs the same simulations many more times."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from wsi_assets.evaluation import weighted
from wsi_assets.evaluation.judging import Labelled, class_estimates, difference
from wsi_assets.pipeline.shared import metric_rows
from wsi_assets.pipeline.shared.predictions import sample_of
from wsi_assets_tests.support.outcomes import c_index_within_folds
from wsi_assets_tests.support.simulated_folds import TASKS, rows_of, trial_of_image
from wsi_assets_tests.support.simulated_predictions import shares, trial_of_auc


def pooled(task, folds, targets, predicted, groups=None):
    each = ((fold, np.flatnonzero(folds == fold)) for fold in set(folds))
    rows = pl.concat(rows_of(TASKS[task], fold, own, targets[own], predicted[own]) for fold, own in each)
    return sample_of(rows, TASKS[task], groups)


def estimates(task, sample):
    objective = TASKS[task]
    return metric_rows.estimates(sample, objective, {**objective.metrics, **objective.metrics_by_class})


def two_classes(log_odds):
    return expit(np.column_stack([-log_odds, log_odds]))


@pytest.mark.slow
@pytest.mark.parametrize(("task", "by_site"), [("survival", False), ("classes", True), ("number", False)])
def test_a_useless_image_earns_a_claim_at_most_one_time_in_twenty(task, by_site):
    assert max(shares(trial_of_image, task, 0, by_site, sets=20).values()) <= 0.05


@pytest.mark.parametrize("task", TASKS)
def test_a_useful_image_is_found(task):
    claims = trial_of_image(0, task, signal=1.5)
    assert claims["the image adds"]
    assert claims["the interval excludes chance"]


@pytest.mark.parametrize("task", TASKS)
def test_two_positives_among_430_give_no_interval_and_no_comparison(task):
    rng, rare = np.random.default_rng(0), np.arange(430) < (3 if task == "survival" else 2)
    score, folds = 4 * rare + rng.normal(size=(2, 430)), np.arange(430) % 5
    score[0, -1] = 9
    targets = np.column_stack([rng.random(430), rare]) if task == "survival" else rare.astype(float)
    predicted = {
        "classes": lambda own: two_classes(own - 2),
        "grades": lambda own: np.pad(two_classes(own - 2), ((0, 0), (0, 1))),
    }.get(task, lambda own: own[:, None])
    own, worse = (pooled(task, folds, targets, predicted(one)) for one in (score[0], score[1] - 3 * rare))
    found = estimates(task, own)
    assert {one.low for one in found.values()} == {None}
    assert "rare" in found[TASKS[task].metric].note
    gain, p_value = difference(own, worse, TASKS[task].metrics[TASKS[task].metric])
    assert (gain.value > 0, gain.low, p_value) == (True, None, None)


def test_a_fold_or_an_inbox_gives_a_rare_class_no_interval_or_a_wide_one():
    for positives, lowest in ((2, None), (6, 0.85)):
        scores = np.linspace(3, -3, 430)
        labels = np.array([0 < at <= positives for at in range(430)], float)
        found = class_estimates(Labelled(list(map(str, range(430))), labels, two_classes(scores)), "ab")
        for auc in (found["auc"], found["auc:a"], found["auc:b"]):
            assert auc.value > 0.99
            assert auc.low < lowest if lowest else auc.low is None


@pytest.mark.slow
def test_intervals_of_ten_positives_cover():
    found = shares(trial_of_auc, 0.9, 100, 10, sets=100)
    assert min(found["gives an interval"], found["bootstrap covers"], found["DeLong covers"]) >= 0.95
    assert max(found["bootstrap rejects"], found["DeLong rejects"]) <= 0.05


def test_risks_are_compared_only_within_a_fold():
    rng, folds = np.random.default_rng(0), np.arange(200) % 3
    risks, events = rng.normal(size=200), rng.random(200) < 0.6
    times = np.ceil(rng.exponential(5 * np.exp(-risks)))  # Many ties.
    expected = c_index_within_folds(zip(folds, times, risks, events, strict=True))
    follow_up, rescaled = np.column_stack([times, events]), risks * 10.0**-folds + folds
    own, other = (pooled("survival", folds, follow_up, one[:, None]) for one in (risks, rescaled))
    assert estimates("survival", own) == estimates("survival", other)
    assert estimates("survival", own)["c_index"].value == pytest.approx(expected)
    assert difference(own, other, weighted.harrell_c)[0].value == 0


def test_folds_with_skewed_classes_favour_no_model_and_put_none_below_chance():
    """Each fold's model leans to the classes that it trained on. A noisy one hides that, and a flat one cannot."""
    rng, folds = np.random.default_rng(0), np.arange(500) % 5
    labels = (rng.random(500) < np.array([0, 0.2, 0.5, 0.8, 0.9])[folds]).astype(float)
    lean = np.array([labels[folds != fold].mean() - 0.5 for fold in folds])
    noise = rng.normal(size=500)
    flat, noisy = (pooled("classes", folds, labels, two_classes(lean + size * noise)) for size in (0.01, 5))
    found = estimates("classes", flat)["auc"]
    assert found.value == pytest.approx(roc_auc_score(labels, lean + 0.01 * noise))
    assert found.value < 0.2
    assert found.high >= 0.5
    assert difference(noisy, flat, weighted.auc)[0].value == 0
    apart = pooled("classes", labels.astype(int), labels, two_classes(noise))
    assert "no fold" in difference(apart, apart, weighted.auc)[0].note


@pytest.mark.slow
def test_a_model_that_reads_only_the_site_is_not_shown_to_beat_chance():
    sites, claims = np.arange(100) % 20, 0
    groups = {f"p{at:03}": str(own) for at, own in enumerate(sites)}
    for rng in map(np.random.default_rng, range(100)):
        sample = pooled("classes", sites % 5, sites % 2.0, two_classes(rng.normal(size=20)[sites]), groups)
        claims += metric_rows.estimates(sample, TASKS["classes"], {"auc": weighted.auc})["auc"].low > 0.5
    assert claims <= 5
