import duckdb
import numpy as np
import pytest
from scipy.stats import false_discovery_control, norm

from wsi_assets.cohorts.splits import inner_folds
from wsi_assets.engine.queries import schema_scripts
from wsi_assets.evaluation.judging import Labelled, Sample, judge, p_above_chance
from wsi_assets.evaluation.site_signal import site_signal
from wsi_assets.evaluation.weighted import auc
from wsi_assets.pipeline.plan.design_doubts import explain
from wsi_assets_tests.support.designs import planned
from wsi_assets_tests.support.simulated_sites import trial_of_sites


def scored(labels, scores):
    return Labelled([f"p{at:03}" for at in range(len(labels))], labels * 1.0, np.column_stack([-scores, scores]))


def test_from_twenty_sites_on_copies_of_their_patients_add_no_evidence():
    rng = np.random.default_rng(0)
    labels, scores = np.arange(20) % 2, rng.normal(size=20)

    def resampled(sites, copies):
        rows = scored(labels[:sites].repeat(copies), scores[:sites].repeat(copies))
        return Sample(rows, groups={one: f"{at // copies:02}" for at, one in enumerate(rows.patients)}).resampled(auc)

    assert resampled(20, 5) == pytest.approx(resampled(20, 1), nan_ok=True)
    assert resampled(19, 5) != pytest.approx(resampled(19, 1), nan_ok=True)


@pytest.mark.slow
def test_intervals_hold_the_auc_of_all_sites_where_resampling_patients_does_not():
    by_site, by_patient = np.mean([list(trial_of_sites(seed, 20, True).values()) for seed in range(30)], axis=0)
    assert by_patient < 0.6 < 0.9 <= by_site


@pytest.mark.parametrize("sites", [3, 12])
def test_cross_fitting_holds_whole_sites_out(sites):
    strata = {f"p{at}": "ab"[at // sites % 2] for at in range(120)}
    site_of = {patient: f"s{at % sites}" for at, patient in enumerate(strata)}
    folds = inner_folds(strata, site_of)
    assert folds.keys() == strata.keys()
    assert len({(site_of[patient], fold) for patient, fold in folds.items()}) == sites
    assert len(set(folds.values())) == min(sites, 4)


@pytest.mark.parametrize(("condition", "sites"), [("site < 'h6'", 12), ("side = 'left'", 0)])
def test_a_fixed_test_set_of_whole_sites_is_judged_as_sites(tmp_path, condition, sites):
    columns = {"site": lambda at: f"h{at // 10:x}", "side": lambda at: "left" if at % 10 < 4 else "right"}
    plan = planned(tmp_path, columns, f'splits = {{ test_where = "{condition}", folds = 1 }}')
    assert len(set(plan.experiment("exp").groups.values())) == sites


def test_the_site_signal_is_the_best_that_a_linear_rule_can_do_and_ignores_a_patients_second_slide():
    rng, site = np.random.default_rng(0), np.arange(200) % 2
    origins, noise = [(f"p{at}", f"s{own}") for at, own in enumerate(site)], rng.normal(size=(200, 5))
    (shifted,) = site_signal(noise + np.outer(site, [2, 0, 0, 0, 0]), origins)
    assert (shifted["balanced_accuracy"], shifted["auc"]) == pytest.approx(norm.cdf([1, 2**0.5]), abs=0.05)
    (twice,) = site_signal(np.tile(rng.normal(size=(60, 80)), (2, 1)), origins[:60] * 2)
    assert twice["low"] < twice["chance"] == 0.5 < twice["high"]
    assert twice["patients"] == 60
    assert site_signal(noise[:19], origins[:19]) == []


def test_the_p_value_agrees_with_the_interval_and_holds_its_level():
    rng, labels, p_values = np.random.default_rng(0), np.arange(80) < 12, []
    for gap in (*[0] * 60, 1, 1.5, 9):
        sample = Sample(scored(labels, rng.normal(gap * labels)))
        found = judge(sample, auc)
        p_values.append(p_above_chance(sample, auc, found))
        assert p_values[-1] >= 0.05 or found.value == 1 or found.low > 0.5
    assert np.mean(np.array(p_values[:60]) < 0.05) <= 0.05
    assert p_values[-1] < 1e-6


def test_q_values_are_scipys_with_ties_and_without_what_was_not_tested():
    p_values = [0.01, 0.04, 0.04, None, 0.045, 1, 1, 0.3]
    with duckdb.connect() as database:
        database.execute("\n".join(schema_scripts()))
        for at, p_value in enumerate(p_values):
            database.execute(
                """INSERT INTO experiments BY NAME
                SELECT ? AS experiment, 's' AS sweep, 'auc' AS metric, 'slide' AS unit,
                    [] AS classes, [] AS covariates, '{}' AS settings, 1 AS label_fraction, 0 AS left_out,
                    false AS seen_patients, '' AS cohort, '' AS target, '' AS model, '' AS task, '' AS split_scheme,
                    '' AS recipe""",
                [str(at)],
            )
            database.execute(
                """INSERT INTO all_metrics BY NAME
                SELECT ? AS experiment, ? AS chance_p, 'pooled' AS kind, '' AS cohort,
                    'test' AS part, 'slide' AS level, 'auc' AS metric, 9 AS judged, 9 AS patients,
                    false AS seen_patients, '' AS key""",
                [str(at), p_value],
            )
        found = [q for (q,) in database.sql("SELECT q_value FROM panel_metrics ORDER BY experiment").fetchall()]
    assert found.pop(3) is None
    assert found == pytest.approx(false_discovery_control([p for p in p_values if p]))


def test_a_confounder_predicts_the_label_and_leaves_patients_to_tell_apart(tmp_path):
    def mostly(at):
        return at % 2 if at % 5 else 1 - at % 2

    columns = {
        "histology": lambda at: ("adeno", "squamous")[mostly(at)],
        "herkunft": lambda at: ("Nord", "Süd")[mostly(at)],
        "age": lambda at: 40 + 30 * (mostly(at) and at > 20) + at / 10,
        "twin": lambda at: "xy"[at % 2],
        "noise": lambda at: at // 2 % 3,
        "remark": "text {}".format,
        "dirty": lambda at: at or "?!",
        "empty": lambda at: "",
    }
    plan = planned(tmp_path, columns)
    assert {groups.column for groups in plan.experiment("exp").confounders} == {"histology", "herkunft", "age"}
    told = {one.column: explain(one) for one in plan.shortcuts("exp")}
    assert "within its values" in told["herkunft"]
    assert "only an external cohort" in told["twin"]
