"""A cohort slide's heatmap is of the class that the tables give it."""

import json

import numpy as np

TESTED = "FROM predictions WHERE part = 'test' AND experiment = 'exp'"


def test_an_operating_point_decides_the_class_of_a_heatmap(slide_study, tmp_path):
    slide_study.append('operating_point = { sensitivity = 0.95 }\npositive = "sheets"\n')
    slide_study("run")
    called = dict(slide_study.sql(f"SELECT slide_id, predicted {TESTED}"))
    assert called == dict(slide_study.sql("SELECT slide_id, predicted FROM slide_predictions WHERE part = 'test'"))
    against_the_odds = [slide_id for (slide_id,) in slide_study.sql(f"SELECT slide_id {TESTED} AND confidence < 0.5")]

    slide_study("heatmap", against_the_odds[0], "--experiment", "exp", "--overlap", "0", "--out", tmp_path / "map")
    in_report = [(slide_study / path).parent for (path,) in slide_study.sql("SELECT path FROM heatmaps")]
    abouts = [json.loads((folder / "heatmap.json").read_text()) for folder in (tmp_path / "map", *in_report)]
    assert np.isin([about["name"] for about in abouts[1:]], against_the_odds).any()
    for about in abouts:
        assert about["predicted"] == about["class"] == called[about["name"]]
    assert "at its operating point" in (tmp_path / "map/index.html").read_text()
