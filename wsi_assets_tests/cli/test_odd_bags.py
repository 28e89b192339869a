"""Bags that must not count: those out of scale, those with no prediction, and those made otherwise for one label."""

import json

import h5py
import pytest
import torch
from lifelines.utils import concordance_index

from wsi_assets_tests.support.outcomes import (
    COHORT,
    REGRESSION,
    SURVIVAL,
    experiment,
    make_outcome_study,
    write_outcome_cohort,
)

FRAGILE = '''
import torch
import wsi_assets


@wsi_assets.register_model("fragile")
class Fragile(torch.nn.Module):
    """It divides zero by zero on a bag of 37 patches."""

    def __init__(self, width, outputs):
        super().__init__()
        self.linear = torch.nn.Linear(width, outputs)

    def forward(self, features, coords):
        return self.linear(features.mean(dim=0)) * (len(features) - 37) / (len(features) - 37)
'''
EXTERNAL = "".join(f'[cohorts.{name}]\nlabels = "{name}.csv"\nfeatures = "bags"\n' for name in ("other", "huge"))
UNUSABLE = "SELECT cohort, slide_id, status, reason FROM slides WHERE status <> 'ok'"


def rescale(study, slide_id, factor):
    torch.save(torch.load(path := study / f"bags/{slide_id}.pt") * factor, path)


def test_a_bag_out_of_scale_or_without_a_prediction_is_excluded_and_counted(tmp_path):
    tables = experiment("level", REGRESSION, 'external = ["huge"]', model="mean_pool", training="")
    for name, task in (("os", SURVIVAL), ("died", 'target = "died"\n')):
        tables += experiment(name, task, 'external = ["other"]', model="fragile", training="max_epochs = 2")
    study = make_outcome_study(tmp_path, EXTERNAL + tables, patients=60)
    study.replace(COHORT, f'plugins = ["mine.py"]\n{COHORT}')
    (study / "mine.py").write_text(FRAGILE)
    for slide_id, factor in {"s1a": 1e30, "s2a": 1e6, "s3a": 50, "s4a": 1e-6, "s6a": 1e-30, "s7a": 0}.items():
        rescale(study, slide_id, factor)
    for row in write_outcome_cohort(study, patients=4, first=701, sheet="huge.csv"):
        rescale(study, row["slide_id"], 1e6)
    write_outcome_cohort(study, patients=30, first=500, sheet="other.csv")
    for slide_id in ("s500b", "s501a"):  # The first has a sound fellow.
        torch.save(torch.randn(37, 6), study / f"bags/{slide_id}.pt")
    study("run")

    unusable = dict(study.sql("SELECT slide_id, reason FROM slides WHERE status <> 'ok' AND cohort = 'main'"))
    assert sorted(unusable) == ["s1a", "s2a", "s3a", "s4a", "s6a", "s7a"]
    assert "all zero" in unusable.pop("s7a")
    assert all("scale" in reason for reason in unusable.values())
    headline = "SELECT pooled, patients, excluded FROM headline_metrics WHERE (experiment, part) = (?, ?)"
    ((correlation, *counts),) = study.sql(headline, "level", "test")
    assert (correlation > 0.8, counts) == (True, [54, 6])
    assert study.sql(headline, "level", "external") == [(None, 0, 4)]

    risks = """SELECT any_value(observed), -avg(predicted), any_value(event) FROM outcome_predictions
        WHERE (experiment, part) = ('os', 'external') GROUP BY case_id"""
    c_index = concordance_index(*zip(*study.sql(risks), strict=True))
    assert study.sql(headline, "os", "external") == [(pytest.approx(c_index), 29, 2)]
    for table in ("predictions", "external_scores"):
        assert study.sql(f"FROM {table} WHERE slide_id IN ('s500b', 's501a')") == []
    assert study.sql("SELECT DISTINCT excluded FROM fold_metrics WHERE part = 'external'") == [(2,)]
    trusted = study.sql("SELECT experiment, slides, excluded FROM trust_metrics ORDER BY 1")
    assert trusted == [("died", 34, 2), ("level", 0, 4), ("os", 34, 2)]
    told = dict(study.sql("SELECT subject, message FROM warnings WHERE kind = 'no_prediction'"))
    assert "other/s501a (The model's prediction for it is not a number)" in told["os"]
    assert "huge/s701a (Its features' scale" in told["level"]
    left_out = {slide_id: why for cohort, slide_id, _, why in study.sql(UNUSABLE) if cohort != "main"}
    assert sorted(left_out) == ["s500b", "s501a", "s701a", "s702a", "s703a", "s704a"]
    assert left_out["s701a"].startswith("It is left out of level. Its features' scale")
    assert study.value("SELECT effect FROM warnings WHERE (subject, kind) = ('s701a', 'unusable')") == "exclude"

    study.append(experiment("sound", REGRESSION, 'external = ["other"]', model="mean_pool", training=""))
    study("run")
    assert study.sql("SELECT status, reason FROM slides WHERE slide_id = 's501a'") == [("ok", left_out["s501a"])]


@pytest.mark.parametrize(
    ("task", "column", "key", "kinds"),
    [
        ('target = "died"\n', "died", "arithmetic", ("float32", "int8v2")),
        (REGRESSION, "level", "max_patches", (50, 99)),
    ],
    ids=["classes", "number"],
)
def test_bags_made_in_two_ways_stop_the_run_if_that_follows_the_label(tmp_path, task, column, key, kinds):
    study = make_outcome_study(tmp_path, experiment("e", task, model="mean_pool", training=""), patients=40)
    middle = sum(row[column] for row in study.rows) / len(study.rows)
    for row in study.rows:
        path = study / f"bags/{row['slide_id']}.pt"
        with h5py.File(path.with_suffix(".h5"), "w") as file:
            file["features"] = torch.load(path).numpy()
            file.attrs["provenance"] = json.dumps({key: kinds[int(row[column] > middle)]})
        path.unlink()
    assert "follows the label" in study("run", code=2).err

    study.replace(task, 'target = "sex"\n')
    study("run")
    assert key in study.value("SELECT marks FROM headline_metrics WHERE part = 'test'")
