import numpy as np
import pytest
from scipy.special import expit, logit, ndtr

from wsi_assets.objectives.calibration import ClassCalibration, choose_threshold
from wsi_assets.recipes import OperatingPoint


def of_log_odds(log_odds):
    return np.stack([expit(-np.asarray(log_odds)), expit(log_odds)], axis=-1)


@pytest.mark.parametrize("aim", ["sensitivity", "specificity"])
@pytest.mark.parametrize("each", [20, 100])
def test_new_patients_reach_the_aim_on_average(aim, each):
    rng, positive, point = np.random.default_rng(0), np.arange(2 * each) < each, OperatingPoint(**{aim: 0.95})
    draws = (of_log_odds(rng.normal(size=2 * each) + 2 * positive) for _ in range(500))
    thresholds = np.array([choose_threshold(point, probabilities, positive) for probabilities in draws])
    assert 0.945 < ndtr(2 - thresholds if aim == "sensitivity" else thresholds).mean() < 0.97


def test_classes_that_are_far_apart_get_a_threshold_between_them():
    found = choose_threshold(OperatingPoint(sensitivity=1), of_log_odds([-30, -20, 60, 70]), np.arange(4) > 1)
    assert found == pytest.approx(20)


def test_each_fold_is_shifted_by_its_own_threshold_before_the_mean():
    calibration = ClassCalibration(patients=50, averages_logits=True, thresholds=logit([0.001, 0.5]).tolist())
    # Their mean, 0.175, is below the mean threshold. In log odds the first is 4 above its own, the second 0.8 below.
    columns, doubts = calibration.describe(np.array([[0.95, 0.05], [0.7, 0.3]]), ["normal", "tumor"])
    assert (columns["predicted"], columns["prediction_set"]) == ("tumor", ["tumor", "normal"])
    assert columns["confidence"] == columns["probabilities"]["tumor"] < 0.5
    assert "operating point" in doubts[0]
    assert calibration.call(np.array([[0.9999, 0.0001], [0.4, 0.6]])) == 0
