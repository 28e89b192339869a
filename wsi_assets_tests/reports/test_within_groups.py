"""One study of two targets at six sites, in which `kind` predicts one of them and shows in the image."""

import re

import numpy as np
import polars as pl
import pytest
import torch
from scipy.stats import false_discovery_control
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, brier_score_loss, roc_auc_score

from wsi_assets.reports.pages import page_of
from wsi_assets_tests.support.outcomes import COHORT, bag_of, write_rows
from wsi_assets_tests.support.papers import read
from wsi_assets_tests.support.studies import StudyFolder

GENE = "genes__mutated"
SWEEP = """
[cohorts.unlabelled]
labels = "unlabelled.csv"
features = { stained = "bags", robust = "robust" }

[experiments.genes]
cohort = "main"
target = ["mutated", "coin"]
model = "mean_pool"
splits = { scheme = "kfold", folds = 2, group_by = "site", val = 0 }
"""


def make(folder):
    study, rng, rows = StudyFolder(folder), np.random.default_rng(0), []
    (study / "bags").mkdir()
    (study / "robust").mkdir()
    for at in range(123):
        site, kind = at // 20, at % 2  # The seventh has three patients.
        bag = bag_of(kind, at)
        torch.save(bag, study / f"robust/s{at}.pt")
        bag[:, 1 + site % 5] += 3
        torch.save(bag, study / f"bags/s{at}.pt")
        labels = {"mutated": int(rng.random() < 0.25 + 0.65 * kind), "coin": rng.integers(2)}
        rows.append({"case_id": f"p{at}", "slide_id": f"s{at}", "site": f"H{site}", "kind": "xy"[kind], **labels})
    write_rows(study / "labels.csv", rows)
    pl.DataFrame(rows)["case_id", "slide_id", "site"].write_csv(study / "unlabelled.csv")
    (study / "study.toml").write_text(COHORT + SWEEP)
    study("run")
    study.export_paper_without_drawing(study / "paper", "genes")
    return study


@pytest.fixture(scope="module")
def study(made_once):
    return made_once("within_groups", make)


@pytest.fixture(scope="module")
def tested(study):
    query = (
        "SELECT slide_id, probability, calibrated FROM probabilities WHERE (experiment, part, class) = (?, 'test', '1')"
    )
    found = pl.DataFrame(study.sql(query, GENE), ["slide_id", "raw", "calibrated"], orient="row")
    return found.join(pl.read_csv(study / "labels.csv"), "slide_id")


def auc_of(rows):
    return roc_auc_score(rows["mutated"], rows["raw"])


def test_each_site_has_its_result_and_a_paper_names_none_of_few_patients(study, tested):
    query = "SELECT site, value FROM site_metrics WHERE experiment = ? AND metric = ? AND patients = 20"
    sites = {site: own for (site,), own in tested.remove(site="H6").group_by("site")}
    assert dict(study.sql(query, GENE, "auc")) == pytest.approx({site: auc_of(own) for site, own in sites.items()})
    assert dict(study.sql(query, GENE, "brier"))["H0"] == pytest.approx(
        brier_score_loss(*sites["H0"]["mutated", "calibrated"])
    )
    assert "H6" in (study / "reports" / page_of("experiment", GENE)).read_text()
    assert [row["site"] for row in read(study / f"paper/experiments/{GENE}/tables/sites_test.csv")] == sorted(sites)


def test_the_site_signal_ranks_features_with_no_label_and_reaches_the_paper(study):
    ranked = "SELECT features, low, high FROM site_signal WHERE cohort = 'unlabelled' ORDER BY balanced_accuracy"
    robust, stained = study.sql(ranked)
    assert (robust[0], stained[0]) == ("robust", "stained")
    assert robust[1] < 1 / 6 < robust[2] < stained[1] < 5 / 6 < stained[2]  # Two of the six sites look alike.
    page = (study / "reports" / page_of("cohort", "unlabelled")).read_text()
    assert page.index("<td>robust<") < page.index("<td>stained<")
    assert "told 6 sites of main apart" in (study / f"paper/experiments/{GENE}/results.md").read_text()


def test_a_model_that_sees_only_the_confounder_is_shown_to_have_nothing_within_it(study, tested):
    query = """SELECT within, value, low, alone FROM confounder_metrics WHERE "column" = 'kind' AND experiment = ?"""
    found = {within: rest for within, *rest in study.sql(query, GENE)}
    kinds = [tested.filter(kind=kind) for kind in "xy"]
    pairs = [own["mutated"].sum() * (1 - own["mutated"]).sum() for own in kinds]
    expected = [*map(auc_of, kinds), np.average([*map(auc_of, kinds)], weights=pairs)]
    assert [found[within][0] for within in ("x", "y", None)] == pytest.approx(expected)
    assert found[None][2] == pytest.approx(roc_auc_score(tested["mutated"], tested["kind"] == "y"))
    assert found[None][1] < 0.5 < study.value("SELECT low FROM panel_metrics WHERE experiment = ?", GENE)
    assert not study.sql(query, "genes__coin")
    text = (study / f"paper/experiments/{GENE}/results.md").read_text()
    assert f"Between patients with the same kind, the model's AUC was {expected[2]:.3f}" in text
    assert ") for x and " in (study / "reports" / page_of("experiment", GENE)).read_text()
    assert ") for x and " not in text


def test_the_images_odds_ratio_is_scikit_learns_and_is_gone_within_the_confounder(study):
    query = """SELECT slide_id, fold, (odds - avg(odds) FILTER (part = 'train') OVER own)
            / stddev_pop(odds) FILTER (part = 'train') OVER own
        FROM (SELECT *, ln(probability / (1 - probability)) AS odds FROM probabilities)
        WHERE (experiment, class) = (?, '1') WINDOW own AS (PARTITION BY fold) QUALIFY part = 'test'"""
    rows = pl.DataFrame(study.sql(query, GENE), ["slide_id", "fold", "image"], orient="row")
    rows = rows.join(pl.read_csv(study / "labels.csv"), "slide_id").with_columns(kind=pl.col("kind") == "y")
    model = LogisticRegression(C=np.inf, tol=1e-10, solver="newton-cholesky")
    ratios = "SELECT ratio, low FROM effect_ratios WHERE experiment = ? ORDER BY position"
    alone, within = study.sql(ratios, GENE)
    for (ratio, _), terms in ((alone, ["image", "fold"]), (within, ["image", "fold", "kind"])):
        assert ratio == pytest.approx(np.exp(model.fit(rows[terms].to_numpy(), rows["mutated"]).coef_[0, 0]), rel=1e-3)
    assert within[1] < 1 < alone[1]
    text = (study / f"paper/experiments/{GENE}/results.md").read_text()
    assert f"Stratified by kind, the image's ratio was {within[0]:.2f}" in text


def test_a_panel_has_one_row_for_each_target(study, tested):
    gene, coin = rows = read(study / "paper/tables/panel.csv")
    assert (gene["member"], coin["member"], int(gene["positives"])) == ("mutated", "coin", tested["mutated"].sum())
    assert float(gene["AUC"]) == pytest.approx(auc_of(tested))
    assert float(gene["average precision"]) == pytest.approx(average_precision_score(*tested["mutated", "raw"]))
    p_values, q_values = ([float(row[name]) for row in rows] for name in "pq")
    assert q_values == pytest.approx(false_discovery_control(p_values))
    for text in (study / "paper/results.md", study / "reports" / page_of("sweep", "genes")):
        assert re.search(r"1 of 2 tested members beat chance[^:]*: mutated\.", text.read_text())
        assert "The column kind predicted mutated too." in text.read_text()
    assert "Benjamini" in (study / "paper/references.bib").read_text()


def test_the_calibration_plot_shows_the_calibrated_probabilities(study, tested):
    bins = np.array(
        [list(row.values()) for row in read(study / f"paper/experiments/{GENE}/figures/calibration_test.csv")]
    )
    claimed, _, counts = bins[:, :3].astype(float).T
    assert np.average(claimed, weights=counts) == pytest.approx(tested["calibrated"].mean())
