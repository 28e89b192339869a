import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression

from wsi_assets.objectives.calibration import ClassCalibration, calibration_error, log_loss
from wsi_assets.objectives.objective import HeldOut
from wsi_assets.scoring.trust import Novelty, Trust


def overconfident(seed, patients):
    """Labels drawn from true probabilities, and predictions three times too sharp."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 1.5, (patients, 3))
    return softmax(3 * logits, axis=1), (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


@pytest.mark.parametrize("coverage", [0.8, 0.9, 0.97])
def test_calibration_finds_the_temperature_and_sets_cover_new_patients(coverage):
    raw, labels = overconfident(0, 4000)
    calibration = ClassCalibration.fit(HeldOut(raw[:, None], labels), coverage=coverage)
    raw, labels = overconfident(1, 8000)
    calibrated = calibration.probabilities(raw[None])
    assert calibration.temperature == pytest.approx(3, rel=0.07)
    assert calibration_error(calibrated, labels) < 0.03 < 0.15 < calibration_error(raw, labels)
    assert calibration.in_set(calibrated)[np.arange(8000), labels].mean() == pytest.approx(coverage, abs=0.02)


@pytest.mark.parametrize("noise", [0.5, 2, 5])
@pytest.mark.parametrize("classes", [2, 3])
def test_calibration_from_single_folds_lowers_the_log_loss_of_their_overconfident_mean(noise, classes):
    rng = np.random.default_rng(0)
    truth = rng.normal(0, 1.5, (12_000, classes))
    labels = (truth + rng.gumbel(size=truth.shape)).argmax(axis=1)
    by_fold = softmax(3 * truth + rng.normal(0, noise, (5, *truth.shape)), axis=-1)
    own, new, new_labels = by_fold[:, :4000].swapaxes(0, 1), by_fold[:, 4000:], labels[4000:]
    calibration = ClassCalibration.fit(HeldOut(own[:, :1], labels[:4000], own[:400, :2], folds=5), coverage=0.9)
    found, pooled = calibration.probabilities(new), np.log(new).mean(axis=0)
    at_best = min(log_loss(softmax(pooled / one, axis=1), new_labels) for one in np.arange(2, 6, 0.1))
    assert log_loss(found, new_labels) < min(at_best + 0.01, log_loss(new.mean(axis=0), new_labels))
    assert 0.88 < calibration.in_set(found)[np.arange(8000), new_labels].mean() < 0.95


@pytest.mark.parametrize("noise", [0, 2])
def test_a_model_that_trained_on_balanced_classes_gets_their_prevalence_back_and_keeps_its_calls(noise):
    rng = np.random.default_rng(0)
    labels = (rng.random(8000) < 0.15).astype(int)
    odds = 2 * (rng.normal(labels) - 0.5) + rng.normal(0, noise, (5, 8000))
    by_fold = expit(np.stack([-odds, odds], axis=-1))
    own = by_fold[:, :4000].swapaxes(0, 1)
    calibration = ClassCalibration.fit(HeldOut(own[:, :1], labels[:4000], own[:, :2], folds=5), coverage=0.9)
    mean = odds.mean(axis=0)[:, None]
    at_best = LogisticRegression(C=np.inf).fit(mean[:4000], labels[:4000]).predict_proba(mean[4000:])
    assert calibration.probabilities(by_fold[:, 4000:]) == pytest.approx(at_best, abs=0.08 if noise else 0.003)
    columns, doubts = calibration.describe(np.array([[0.4, 0.6]]), "ab")
    assert (columns["predicted"], columns["confidence"] < 0.25) == ("b", True)
    assert "less probable" in doubts[0]


def test_a_model_of_format_1_keeps_its_calibration():
    stored = {"temperature": 2.0, "least_probability": 0.1, "coverage": 0.9, "patients": 50}
    found = ClassCalibration(**stored).probabilities(np.array([[0.99, 0.01], [0.81, 0.19]]))
    assert found == pytest.approx([0.75, 0.25])  # The mean is 9 to 1, and its square root 3 to 1.


def test_a_set_always_holds_the_predicted_class():
    assert ClassCalibration(least_probability=0.99).in_set(np.array([0.4, 0.6])).tolist() == [False, True]


def test_eight_patients_cannot_rule_a_class_out_or_make_the_model_certain():
    calibration = ClassCalibration.fit(HeldOut(np.array([[[0.999, 0.001]]] * 8), np.zeros(8)), coverage=0.9)
    calibrated = calibration.probabilities(np.array([[0.999, 0.001]]))
    assert calibrated[0] == pytest.approx(0.9, abs=0.01)  # Laplace's rule of succession.
    assert calibration.in_set(calibrated).all()


def test_novelty_marks_a_twentieth_of_new_slides_even_with_few_slides_in_many_dimensions():
    rng = np.random.default_rng(0)
    scale = np.linspace(0.3, 3, 150)
    novelty = Novelty.fit(rng.normal(size=(200, 150)) * scale, list(map(str, range(200))))
    new = rng.normal(size=(2000, 150)) * scale
    assert 0.01 < (novelty.of(new) > 1).mean() < 0.09
    assert (novelty.of(new + 2) > 1).mean() > 0.95


def test_novelty_marks_a_twentieth_of_new_sites_slides_where_sites_are_held_out():
    rng, site = np.random.default_rng(0), np.arange(1200) // 6
    means, patients = rng.normal(size=(1200, 24)) + 2 * rng.normal(size=(200, 24))[site], list(map(str, range(120)))
    sites = dict(zip(patients, map(str, site), strict=False))
    by_patient, by_site = (Novelty.fit(means[:120], patients, own).of(means[120:]) > 1 for own in ({}, sites))
    assert 0.005 < by_site.mean() < 0.15 < 0.4 < by_patient.mean()


def test_a_score_gives_each_reason_to_doubt_it(tmp_path):
    Trust(ClassCalibration(1, 0.2, patients=50), Novelty(np.zeros(2), np.eye(2)), few_patches=10).save(tmp_path)
    trust = Trust.load(tmp_path, "subtyping")
    sure = trust.score("ab", np.array([[0.1, 0.9], [0.1, 0.9]]), np.array([0.3, 0.4]), 10)
    assert (sure["prediction_set"], sure["novelty"], sure["doubtful"], sure["warning"]) == (["b"], 0.5, False, None)
    unsure = trust.score("ab", np.array([[0.1, 0.9], [0.5, 0.5]]), np.array([3.0, 4.0]), 9)
    assert (unsure["prediction_set"], unsure["disagreement"]) == (["b", "a"], pytest.approx(0.2))
    assert all(doubt in unsure["warning"] for doubt in ("plausible", "unlike", "too little tissue"))
