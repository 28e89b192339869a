import numpy as np
import polars as pl
import pytest
from scipy.stats import binomtest

from wsi_assets.evaluation.judging import delong, holm, paired_delong, proportion, rates
from wsi_assets_tests.support.simulated_predictions import shares, trial_of_auc


@pytest.mark.slow
def test_intervals_cover_and_tests_hold_their_level_where_patients_have_several_slides():
    for name, share in shares(trial_of_auc, 0.8, sets=100).items():
        assert share <= 0.11 if name.endswith("rejects") else share >= 0.89, name


@pytest.mark.real_data
def test_the_paired_test_equals_proc_on_asah(data):
    table = pl.read_csv(data / "tables/aSAH.csv")
    poor, patients = (table["outcome"] == "Poor").to_numpy(), np.arange(len(table)).astype(str)
    gain, p_value = paired_delong(poor, table["s100b"].to_numpy(), table["wfns"].to_numpy(), patients)
    assert gain.value / ((gain.high - gain.value) / 1.959964) == pytest.approx(-2.209, abs=5e-4)
    assert p_value == pytest.approx(0.0272, abs=5e-5)


def test_copies_of_a_slide_do_not_narrow_an_interval():
    rng = np.random.default_rng(0)
    positive, patients = np.arange(40) % 2 == 0, np.arange(40).astype(str)
    scores = positive + rng.normal(size=40)
    thrice = [np.repeat(one, 3) for one in (positive, scores, patients)]
    assert delong(*thrice)[:3] == pytest.approx(delong(positive, scores, patients)[:3])
    assert proportion(thrice[1] > 0, thrice[2])[:3] == pytest.approx(proportion(scores > 0, patients)[:3])


@pytest.mark.parametrize("patients", [6, 40])
def test_a_perfect_auc_has_a_note_in_place_of_an_interval(patients):
    positive = np.arange(patients) % 2 == 0
    found = delong(positive, positive.astype(float), np.arange(patients).astype(str))
    assert found[:3] == (1, None, None)
    assert str(patients) in found.note


@pytest.mark.parametrize(("hits", "count"), [(0, 5), (19, 20), (40, 40), (33, 71)])
def test_a_proportion_has_wilsons_interval(hits, count):
    expected = binomtest(hits, count).proportion_ci(method="wilson")
    found = proportion(np.arange(count) < hits, np.arange(count).astype(str))
    assert found[:3] == pytest.approx((hits / count, *expected), abs=1e-9)


def test_rates_come_from_the_two_by_two_table():
    positive, called = np.repeat([[1, 1], [1, 0], [0, 1], [0, 0]], [8, 2, 6, 24], axis=0).T.astype(bool)
    found = rates(positive, called, list(map(str, range(40))))
    expected = {"sensitivity": 8 / 10, "specificity": 24 / 30, "ppv": 8 / 14, "npv": 24 / 26}
    assert {name: own.value for name, own in found.items()} == pytest.approx(expected)
    assert rates(positive, called & False, list(map(str, range(40))))["ppv"].value is None


def test_holm_steps_down():
    assert holm([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])
