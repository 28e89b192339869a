"""A weighted metric must equal the library's own on the rows repeated that often."""

from functools import partial

import numpy as np
import pytest
from lifelines import KaplanMeierFitter
from lifelines.datasets import load_rossi
from lifelines.utils import concordance_index
from scipy import stats
from sklearn import metrics

from wsi_assets.evaluation import weighted
from wsi_assets.evaluation.judging import Labelled, Sample, estimate, p_value
from wsi_assets.evaluation.ratios import Patients
from wsi_assets.evaluation.survival import survival_curve

AUPRC_OF_SECOND = partial(weighted.class_auprc, 1)
AUPRC_OF_SECOND.__name__ = "class_auprc"
OF_CLASSES = {
    AUPRC_OF_SECOND: lambda labels, shares: metrics.average_precision_score(labels == 1, shares[:, 1]),
    weighted.auc: lambda labels, shares: metrics.roc_auc_score(labels, shares, multi_class="ovr"),
    weighted.auprc: lambda labels, shares: metrics.average_precision_score(np.eye(4)[labels.astype(int)], shares),
    weighted.brier: metrics.brier_score_loss,
    weighted.balanced_accuracy: lambda labels, shares: metrics.balanced_accuracy_score(labels, shares.argmax(1)),
    weighted.weighted_kappa: lambda labels, shares: metrics.cohen_kappa_score(
        labels, shares.argmax(1), weights="quadratic"
    ),
    weighted.mean_steps_off: lambda labels, shares: metrics.mean_absolute_error(labels, shares.argmax(1)),
}
OF_NUMBERS = {
    weighted.pearson_r: lambda observed, predicted: stats.pearsonr(observed, predicted[:, 0]).statistic,
    weighted.spearman_r: lambda observed, predicted: stats.spearmanr(observed, predicted[:, 0]).statistic,
    weighted.mae: metrics.mean_absolute_error,
    weighted.r2: metrics.r2_score,
}
OF_SURVIVAL = {weighted.harrell_c: lambda own, risks: concordance_index(own[:, 0], -risks[:, 0], own[:, 1])}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("metric", [*OF_CLASSES, *OF_NUMBERS, *OF_SURVIVAL], ids=lambda metric: metric.__name__)
def test_weights_count_as_repeated_rows(metric, seed):
    rng = np.random.default_rng(seed)
    targets, predicted = rng.integers(0, 8, 60).astype(float), rng.integers(0, 9, (60, 1)).astype(float)  # Many ties.
    if metric in OF_CLASSES:
        targets, predicted = targets % 4, rng.dirichlet(np.ones(4), 20)[rng.integers(0, 20, 60)]
    if metric in OF_SURVIVAL:
        targets = np.stack([targets, rng.random(60) < 0.6], axis=1)
    weights = rng.integers(0, 4, (2, 60))
    library = (OF_CLASSES | OF_NUMBERS | OF_SURVIVAL)[metric]
    expected = [library(targets.repeat(own, axis=0), predicted.repeat(own, axis=0)) for own in weights]
    assert metric(targets, predicted, weights.astype(float)) == pytest.approx(expected)


def test_unos_c_undoes_the_censoring_that_flatters_harrells():
    rng = np.random.default_rng(0)
    risks = rng.normal(size=1500)
    deaths, lost = rng.exponential(np.exp(-risks)), rng.exponential(1, 1500)
    follow_up, once = np.stack([np.minimum(deaths, lost), deaths < lost], axis=1), np.ones((1, 1500))
    uno, harrell = (metric(follow_up, risks[:, None], once)[0] for metric in (weighted.uno_c, weighted.harrell_c))
    uncensored = concordance_index(deaths, -risks)
    assert abs(uno - uncensored) < min(0.01, abs(harrell - uncensored))


def test_rossis_curves_and_log_rank():
    rossi = load_rossi()
    groups = [own[["week", "arrest"]].to_numpy(float) for _, own in rossi.groupby("fin")]
    everyone = Patients(rossi[["week", "arrest"]].to_numpy(float), np.zeros(432))
    found = everyone.high_against_low(rossi["fin"].to_numpy() == 1)
    assert (found["log_rank"].value, found["log_rank_p"].value) == pytest.approx((3.838, 0.0501), abs=1e-3)
    fitted, steps = KaplanMeierFitter().fit(*groups[0].T), list(survival_curve(groups[0]))
    assert [step["survival"] for step in steps] == pytest.approx(fitted.survival_function_.iloc[1:, 0].tolist())
    assert [step["at_risk"] for step in steps] == fitted.event_table["at_risk"].iloc[1:].tolist()


def test_a_patients_slides_are_drawn_together():
    sample = Sample(Labelled(["b", "a", "b", "c"], np.zeros(4), np.zeros((4, 1))))
    weights = sample.resampled(lambda _targets, _predicted, weights: weights)
    assert (weights[0] == 1).all()
    assert (weights[:, 0] == weights[:, 2]).all()
    assert (weights[:, 1:].sum(axis=1) == 3).all()


def test_what_cannot_be_known_is_a_note():
    varied = np.linspace(0.4, 0.6, 1001)
    assert estimate(varied, patients=50)[1:3] == pytest.approx((0.405, 0.595), abs=1e-3)
    for values, patients in ((varied, 6), (np.ones(1001), 50)):
        assert (found := estimate(values, patients=patients)).low is None
        assert found.note
    constant = weighted.pearson_r(np.arange(7.0), np.full((7, 1), 0.1), np.ones((1, 7)))
    assert estimate(constant, patients=7).value is None
    assert p_value(varied - 0.405) == pytest.approx(0.05, abs=0.005)
