"""Ratios, probabilities of survival and their judging, against lifelines, scikit-survival and R."""

import numpy as np
import pytest
from lifelines import CoxPHFitter, KaplanMeierFitter
from lifelines.datasets import load_gbsg2, load_rossi
from lifelines.statistics import multivariate_logrank_test, proportional_hazard_test
from lifelines.utils import median_survival_times
from scipy.stats import chi2
from sklearn.linear_model import LogisticRegression

from wsi_assets.evaluation.judging import Labelled, Sample, judge
from wsi_assets.evaluation.ratios import Patients, interaction
from wsi_assets.evaluation.survival import (
    calibration_curve,
    decision_curve,
    horizon_estimates,
    median_follow_up,
    survival_curve,
)
from wsi_assets.evaluation.weighted import harrell_c
from wsi_assets.objectives.objective import HeldOut
from wsi_assets.objectives.survival import Survival
from wsi_assets.study.schema import ExperimentSettings

ROSSI = load_rossi().astype(float)
BREAST = load_gbsg2().assign(treated=lambda rows: 1.0 * (rows["horTh"] == "yes"), fold=lambda rows: rows.index % 3)
FOLLOW_UP = BREAST[["time", "cens"]].to_numpy(float)
FREE = np.exp(-0.25 * np.sqrt(BREAST["pnodes"].to_numpy()))
"""A fixed rule for being free of the event after `HORIZON` days, so that scikit-survival's figures can be stated."""
HORIZON = 1200.5


def cox(rows, formula, **options):
    return CoxPHFitter().fit(rows, "time", "cens", formula=formula, **options)


def test_rossis_hazard_ratios_are_those_that_r_publishes():
    fit = Patients(ROSSI[["week", "arrest"]].to_numpy(), np.zeros(432)).fit(ROSSI.iloc[:, 2:].to_numpy())
    assert (fit.patients, fit.events) == (432, 114)
    assert fit.ratios[0].estimate[:3] == pytest.approx((0.6843, 0.4702, 0.9957), abs=1e-4)
    assert fit.ratios[0].p_value == pytest.approx(0.0474, abs=1e-4)


def test_each_fold_has_its_own_baseline_and_proportional_hazards_are_tested_as_lifelines_does():
    terms = ["age", "pnodes", "progrec"]
    shifted = BREAST[terms].to_numpy(float) + 100 * BREAST[["fold"]].to_numpy()
    fit = Patients(FOLLOW_UP, BREAST["fold"].to_numpy()).fit(shifted)
    rows = BREAST[[*terms, "time", "cens", "fold"]]
    expected = CoxPHFitter().fit(rows, "time", "cens", strata="fold")
    assert np.array([ratio[:2] for ratio in fit.ratios]) == pytest.approx(
        expected.summary[["coef", "se(coef)"]].to_numpy(), rel=1e-3
    )
    tests = proportional_hazard_test(expected, rows, time_transform="km")
    assert [ratio.p_proportional for ratio in fit.ratios] == pytest.approx(tests.p_value, rel=0.02)
    alone = Patients(FOLLOW_UP, np.zeros(686)).fit(shifted[:, 2:])
    assert alone.p_proportional == pytest.approx(alone.ratios[0].p_proportional)


def test_strata_divide_each_fold_further():
    grades = BREAST["tgrade"].str.len().to_numpy()
    fit = Patients(FOLLOW_UP, BREAST["fold"].to_numpy()).fit(np.c_[BREAST["pnodes"], grades], within=grades)
    expected = cox(BREAST, "pnodes", strata=["fold", "tgrade"]).summary
    assert fit.ratios[0][:2] == pytest.approx(expected[["coef", "se(coef)"]].to_numpy()[0], rel=1e-3)
    assert "does not vary" in fit.ratios[1].note


def test_odds_ratios_are_scikit_learns_and_woolfs():
    arrested, inputs, folds = ROSSI["arrest"].to_numpy(), ROSSI[["fin", "age"]].to_numpy(), np.arange(432) % 2
    expected = LogisticRegression(C=np.inf, tol=1e-10, solver="newton-cholesky").fit(np.c_[inputs, folds], arrested)
    assert [one.log for one in Patients(arrested, folds).fit(inputs).ratios] == pytest.approx(expected.coef_[0, :2])
    cells = ROSSI.groupby(["fin", "arrest"]).size().to_numpy()
    (alone,) = Patients(arrested, 0 * folds).fit(inputs[:, :1]).ratios
    assert alone[:2] == pytest.approx((np.log(cells) @ [1, -1, -1, 1], np.sqrt((1 / cells).sum())))


def test_the_test_of_interaction_is_walds():
    patients, treated = Patients(FOLLOW_UP, np.zeros(686)), BREAST[["treated"]].to_numpy()
    grades = [(BREAST["tgrade"] == grade).to_numpy() for grade in ("I", "II", "III")]
    rows = BREAST.assign(second=BREAST["treated"] * grades[1], third=BREAST["treated"] * grades[2])
    joint = cox(rows, "treated + second + third", strata="tgrade")
    logs, covariance = joint.params_.to_numpy()[1:], joint.variance_matrix_.to_numpy()[1:, 1:]
    found = interaction([patients.where(own).fit(treated[own]).ratios[0] for own in grades])
    assert found == pytest.approx(chi2.sf(logs @ np.linalg.solve(covariance, logs), 2), rel=1e-3)


def test_a_term_that_cannot_be_estimated_has_a_note_and_spoils_no_other():
    spared = (BREAST["cens"] == 0) & (BREAST.index % 20 == 0)
    nodes = BREAST["pnodes"].where(BREAST.index % 7 > 0)
    fit = Patients(FOLLOW_UP, np.zeros(686)).fit(np.c_[nodes, spared, 2 * nodes, np.ones(686)])
    assert [ratio.estimate.value is None for ratio in fit.ratios] == [False, True, True, True]
    assert fit.patients == nodes.count()
    expected = cox(BREAST[nodes.notna() & ~spared], "pnodes").summary
    assert fit.ratios[0][:2] == pytest.approx(expected[["coef", "se(coef)"]].to_numpy()[0], rel=1e-3)
    assert "Too few events" in Patients(FOLLOW_UP[:12], np.zeros(12)).fit(np.arange(12.0)[:, None]).ratios[0].note


@pytest.mark.filterwarnings("error")
def test_a_score_that_parts_the_classes_has_a_note_and_prints_no_warning():
    scores = np.linspace(-1, 1, 200)
    (ratio,) = Patients(1.0 * (scores > 0), np.zeros(200)).fit(scores[:, None]).ratios
    assert "no finite estimate" in ratio.note


def test_intervals_allow_for_held_out_sites_and_for_shared_training():
    rng = np.random.default_rng(0)
    sites = np.repeat(np.arange(40), 10)
    marker = rng.normal(size=40)[sites]
    follow_up = np.c_[rng.exponential(np.exp(rng.normal(size=40)[sites])), np.ones(400)]
    rows = BREAST[:400].assign(time=follow_up[:, 0], cens=1, marker=marker, site=sites)
    (by_site,) = Patients(follow_up, np.zeros(400), sites).fit(marker[:, None]).ratios
    robust = cox(rows[["time", "cens", "marker", "site"]], "marker", cluster_col="site").standard_errors_.item()
    assert robust <= by_site.error < 1.25 * robust  # Student's t makes the rest.
    in_folds, noise = Patients(follow_up, sites % 2), rng.normal(size=(400, 1))
    plain, predicted = (in_folds.fit(noise, predicted=count).ratios[0].error for count in (0, 1))
    assert predicted == pytest.approx(2**0.5 * plain)


def test_large_sites_that_agree_leave_a_strong_result_significant():
    """Each fold is one large site, and one of three patients who tell nothing."""
    rng, ids = np.random.default_rng(0), np.array([f"{at:03}" for at in range(500)])
    folds, is_small, risks = np.arange(500) // 100, np.arange(500) % 100 < 3, rng.normal(size=(500, 1))
    follow_up = np.c_[rng.exponential(np.exp(np.where(is_small, 1, -1) * risks[:, 0])), np.ones(500)]
    by_fold = [Labelled(ids[own].tolist(), follow_up[own], risks[own]) for own in folds == np.arange(5)[:, None]]
    sites = dict(zip(ids.tolist(), map(str, 2 * folds + is_small), strict=True))
    sample = Sample(Labelled(ids.tolist(), follow_up, risks), by_fold, sites)
    found = judge(sample, harrell_c)
    assert found.high - found.low < 0.12  # Patients alone would give about 0.05.
    assert Patients.of(follow_up, folds, ids, sites).high_against_low(risks[:, 0] > 0)["log_rank_p"].value < 1e-6


def test_the_log_rank_test_is_within_folds_and_agrees_with_the_hazard_ratio():
    """The deadliest fold calls the fewest patients high, so the pooled groups hardly differ."""
    rng, folds = np.random.default_rng(0), np.arange(600) // 200
    is_high = rng.random(600) < np.array([0.75, 0.5, 0.25])[folds]
    follow_up = np.c_[np.ceil(rng.exponential(90 / np.exp(0.7 * is_high + folds))), rng.random(600) < 0.7]
    found = Patients(follow_up, folds, np.arange(600) // 50).high_against_low(is_high)
    wald = np.log(found["hazard_ratio"].value) / np.log(found["hazard_ratio"].high / found["hazard_ratio"].value) * 1.96
    assert chi2.isf(found["log_rank_p"].value, 1) ** 0.5 == pytest.approx(wald, rel=0.05)
    pooled = multivariate_logrank_test(follow_up[:, 0], is_high, follow_up[:, 1])
    assert found["log_rank_p"].value < 0.001 < 0.05 < pooled.p_value
    spared = Patients(np.c_[follow_up[:, 0], is_high], folds).high_against_low(is_high)
    assert spared["hazard_ratio"].value is None
    assert spared["log_rank_p"].value < 0.001
    assert "log_rank" not in Patients(follow_up, folds).high_against_low(folds == 1)


def test_calibration_at_a_horizon_is_less_sure_where_held_out_sites_differ():
    rng, ids, sites = np.random.default_rng(0), [f"{at:03}" for at in range(600)], np.arange(600) // 60
    risks = rng.normal(size=600)
    hazards = np.exp(risks * rng.uniform(0, 2, 10)[sites] + rng.normal(size=10)[sites])
    follow_up, expected = np.c_[rng.exponential(1 / hazards), np.ones(600)], 1 - np.exp(-np.exp(risks) / 2)
    rows = Labelled(ids, follow_up, 1 - expected[:, None])
    plain, by_site = (horizon_estimates(Sample(rows, groups=g), 0.5) for g in ({}, dict(zip(ids, sites, strict=True))))
    for name in ("observed_to_expected", "calibration_slope"):
        assert by_site[name].value == pytest.approx(plain[name].value)
        assert by_site[name].high - by_site[name].low > 2 * (plain[name].high - plain[name].low)


def test_follow_up_and_the_curves_band_are_lifelines():
    reverse = KaplanMeierFitter().fit(BREAST["time"], 1 - BREAST["cens"])
    ends = median_survival_times(reverse.confidence_interval_).to_numpy()[0]
    assert median_follow_up(FOLLOW_UP)[:3] == (reverse.median_survival_time_, *ends)
    step = list(survival_curve(FOLLOW_UP))[300]
    band = KaplanMeierFitter().fit(*FOLLOW_UP.T).confidence_interval_.loc[step["time"]]
    assert [step["low"], step["high"]] == pytest.approx(band.tolist())


def test_probabilities_of_survival_are_those_of_lifelines_baseline_hazard():
    rows = BREAST.assign(risk=(BREAST["pnodes"] - 5) / BREAST["pnodes"].std())
    held_out = HeldOut(rows[["risk"]].to_numpy()[:, None], FOLLOW_UP, horizons=[HORIZON, 9000])
    groups = Survival().calibrate(held_out, coverage=0.9)
    fitted = CoxPHFitter(penalizer=1 / 686).fit(rows, "time", "cens", formula="risk")
    expected = fitted.predict_survival_function(rows[:1]).loc[:HORIZON].iloc[-1].item()
    assert groups.survival(rows["risk"][0]) == {"1200.5": pytest.approx(expected, abs=1e-4)}  # Nobody reached 9000.
    contrary = Survival().calibrate(held_out._replace(tested=-held_out.tested), coverage=0.9)
    assert contrary.survival(-2) == contrary.survival(2)


def test_the_figures_at_a_horizon_are_scikit_survivals_and_lifelines():
    found = horizon_estimates(Sample(Labelled([f"{at:03}" for at in range(686)], FOLLOW_UP, FREE[:, None])), HORIZON)
    # By cumulative_dynamic_auc and brier_score of scikit-survival 0.28, which weighs an event after its tied censoring.
    assert (found["auc"].value, found["brier"].value) == pytest.approx((0.68252, 0.21207), abs=2e-4)
    assert all(one.low < one.value < one.high for name, one in found.items() if name != "predicted_survival")
    ended = BREAST.assign(time=BREAST["time"].clip(upper=HORIZON), cens=BREAST["cens"] * (BREAST["time"] <= HORIZON))
    slope = cox(ended.assign(hazard=np.log(-np.log(FREE))), "hazard").summary
    assert found["calibration_slope"][:3] == pytest.approx(
        slope[["coef", "coef lower 95%", "coef upper 95%"]].to_numpy()[0], rel=1e-3
    )

    def happened(chosen):
        return 1 - KaplanMeierFitter().fit(*FOLLOW_UP[chosen].T).predict(HORIZON)

    points = list(calibration_curve(FOLLOW_UP, FREE, HORIZON))
    assert sum(point["patients"] for point in points) == 686
    assert points[-1]["y"] == pytest.approx(happened(np.quantile(FREE, 0.2) >= FREE))
    (benefit,) = (point["y"] for point in decision_curve(FOLLOW_UP, FREE, HORIZON) if point["x"] == 0.4)
    treated = FREE <= 0.6
    assert benefit == pytest.approx(treated.mean() * (happened(treated) - (1 - happened(treated)) * 0.4 / 0.6))


def test_a_folds_baseline_does_not_move_the_time_dependent_auc():
    def area(power):
        ids, folds = np.array([f"{at:03}" for at in range(686)]), BREAST["fold"].to_numpy()
        free = (FREE ** (power**folds))[:, None]
        by_fold = [Labelled(ids[own].tolist(), FOLLOW_UP[own], free[own]) for own in folds == np.arange(3)[:, None]]
        return horizon_estimates(Sample(Labelled(ids.tolist(), FOLLOW_UP, free), by_fold), HORIZON)["auc"].value

    assert area(3) == pytest.approx(area(1))


def test_those_whose_follow_up_ends_at_the_horizon_count_as_free():
    rows = Labelled([f"{at:03}" for at in range(432)], ROSSI[["week", "arrest"]].to_numpy(), np.full((432, 1), 0.7))
    assert horizon_estimates(Sample(rows), 52)["brier"].value == pytest.approx((114 * 0.7**2 + 318 * 0.3**2) / 432)
    assert "Too few" in horizon_estimates(Sample(rows), 53)["brier"].note


@pytest.mark.parametrize(
    ("time", "unit"),
    [
        (["days_to_death", "days_to_last_follow_up"], "days"),
        ("OS_MONTHS", "months"),
        ("OS.time", None),
        ("os_5_years", None),
        (["os_days", "last_contact"], None),
    ],
)
def test_the_unit_of_time_is_known_only_where_every_column_names_it(time, unit):
    assert ExperimentSettings(cohort="main", task="survival", time=time, event="died").known_time_unit == unit
