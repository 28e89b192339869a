"""Calibrated probabilities of held-out patients, and the metrics that judge them."""

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from scipy.special import expit, logit
from sklearn.metrics import average_precision_score, brier_score_loss

from wsi_assets.evaluation.weighted import calibration_intercept, calibration_slope
from wsi_assets.pipeline.shared.metric_rows import of_probabilities
from wsi_assets.pipeline.shared.predictions import probabilities_of, with_calibrated
from wsi_assets_tests.support.simulated_folds import TASKS, rows_of

TWO = TASKS["classes"]


def two_classes(log_odds):
    return expit(np.column_stack([-log_odds, log_odds]))


def by_statsmodels(labels, log_odds):
    slope = sm.Logit(labels, sm.add_constant(log_odds)).fit(disp=False).params[1]
    return slope, sm.GLM(labels, np.ones(len(labels)), sm.families.Binomial(), offset=log_odds).fit().params[0]


def calibrated(labels, predicted, folds, objective=TWO):
    each = ((fold, np.flatnonzero(folds == fold)) for fold in set(folds))
    rows = pl.concat(rows_of(objective, fold, own, labels[own], predicted[own]) for fold, own in each)
    return with_calibrated(rows, objective)


@pytest.fixture(scope="module")
def balanced():
    """Four in five are positive, and the model takes them to be half, and is twice too sure."""
    rng = np.random.default_rng(0)
    labels = (rng.random(600) < 0.8).astype(float)
    return labels, two_classes(2 * (rng.normal(labels) - 0.5)), np.arange(600) % 5


@pytest.mark.parametrize(("sharpness", "shift"), [(1, 0), (6, -4), (0.2, 2), (-1, 0)])
def test_slope_and_intercept_are_those_of_statsmodels(sharpness, shift):
    rng = np.random.default_rng(0)
    truth, weights = rng.normal(size=200), rng.integers(0, 4, (3, 200))
    labels, odds = (rng.random(200) < expit(truth)).astype(float), sharpness * truth + shift
    found = [own(labels, two_classes(odds), weights * 1.0) for own in (calibration_slope, calibration_intercept)]
    expected = [by_statsmodels(labels.repeat(own), odds.repeat(own)) for own in weights]
    assert np.transpose(found) == pytest.approx(np.array(expected), abs=1e-5)


def test_classes_that_are_parted_perfectly_have_no_slope():
    labels = np.arange(40) % 2.0
    rows = calibrated(labels, two_classes(4 * labels - 2 + np.arange(40) / 40), np.arange(40) % 5)
    slope = of_probabilities(rows, TWO, {}, in_full=True)["calibration_slope"]
    assert (slope.value, "perfectly" in slope.note) == (None, True)


def test_balanced_outputs_lose_to_the_prevalence_and_calibrated_ones_beat_it(balanced):
    rows = calibrated(*balanced)
    labels, raw = (rows["label"] == "b").to_numpy() * 1.0, probabilities_of(rows, 2)[:, 1]
    own = rows["calibrated"].list.get(1).to_numpy()
    slope, intercept = by_statsmodels(labels, logit(own))
    expected = {
        "auprc": average_precision_score(labels, raw),
        "brier": brier_score_loss(labels, own),
        "brier_of_prevalence": labels.var(),
        "calibration_slope": slope,
        "calibration_intercept": intercept,
    }
    found = of_probabilities(rows, TWO, {}, in_full=True)
    assert {name: one.value for name, one in found.items()} == pytest.approx(expected, abs=1e-5)
    assert expected["brier"] < labels.var() < brier_score_loss(labels, raw)
    assert found["calibration_slope"].low < 1 < found["calibration_slope"].high
    assert own.mean() == pytest.approx(labels.mean(), abs=0.01)


def test_a_folds_own_labels_have_no_say_in_its_calibration(balanced):
    labels, predicted, folds = balanced
    before, after = (calibrated(own, predicted, folds) for own in (labels, np.where(folds == 0, 1 - labels, labels)))
    is_same = [before.filter(fold=fold)["calibrated"].equals(after.filter(fold=fold)["calibrated"]) for fold in (0, 1)]
    assert is_same == [True, False]


def test_a_single_test_set_is_calibrated_on_validation_or_not_at_all(balanced):
    labels, predicted, _ = balanced
    alone = calibrated(labels, predicted, np.zeros(600))
    assert "Too few" in of_probabilities(alone, TWO, {}, in_full=True)["brier"].note
    parted = with_calibrated(alone.with_columns(part=pl.Series(["val", "test"] * 300)), TWO)
    assert parted.filter(part="test")["calibrated"].list.get(1).mean() == pytest.approx(0.8, abs=0.05)


def test_each_of_three_classes_is_judged_against_the_rest():
    rng = np.random.default_rng(0)
    predicted = rng.dirichlet(np.ones(3), 150)
    labels = (np.log(predicted) + rng.gumbel(size=(150, 3))).argmax(axis=1) * 1.0
    rows = calibrated(labels, predicted, np.arange(150) % 3, TASKS["grades"])
    found, own = of_probabilities(rows, TASKS["grades"], {}, in_full=True), np.array(rows["calibrated"].to_list())
    assert found["brier"].value == pytest.approx(brier_score_loss(rows["label"], own))
    expected = by_statsmodels((rows["label"] == "1").to_numpy() * 1.0, logit(own[:, 0]))
    assert (found["calibration_slope:1"].value, found["calibration_intercept:1"].value) == pytest.approx(
        expected, abs=1e-5
    )
