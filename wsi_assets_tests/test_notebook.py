import shutil
from unittest.mock import Mock

import duckdb
import h5py
import numpy as np
import polars as pl
import pytest
import torch

import wsi_assets
from wsi_assets.operations import watching
from wsi_assets_tests.support.studies import draw_bag


def test_every_table_is_a_frame_with_the_rows_of_the_database(finished_slide_study):
    study = wsi_assets.open_study(str(finished_slide_study.folder))
    assert {"slides", "experiment_metrics"} < set(study.tables())
    for name in study.tables():
        assert len(study.sql(f"FROM {name}").to_pandas()) == finished_slide_study.value(f"SELECT count(*) FROM {name}")
    assert study.table("slides").equals(study.sql("FROM slides"))
    assert study.table("scores").schema["confidence"] == pl.Float64
    assert study.sql("SELECT status FROM slides WHERE slide_id = ?", "007").item() == "ok"
    assert study.sql("leaderboard")["experiment"].to_list() == ["exp"]
    with pytest.raises(wsi_assets.StudyError, match="Did you mean 'slides'"):
        study.table("slide")


def test_a_bag_is_the_stored_file_and_an_unusable_slide_says_why(finished_slide_study):
    study = wsi_assets.open_study(finished_slide_study.folder)
    path = study.sql("SELECT path FROM artifacts WHERE asset = 'features/tiny' AND subject = '007'").item()
    with h5py.File(study.folder / path) as file:
        assert np.array_equal((bag := study.bag("main", "007")).features, file["features"])
        assert np.array_equal(bag.coords, file["coords"])
    assert np.array_equal(study.bag("main", "007", "tiny").features, bag.features)
    with pytest.raises(wsi_assets.WsiAssetsError, match="It is blank"):
        study.bag("main", "blank")


def test_a_study_and_its_exported_model_give_the_same_scores(bag_study, tmp_path):
    study = wsi_assets.open_study(bag_study.folder)
    assert np.array_equal(study.bag("main", "s3").features, draw_bag(1, 3))
    torch.save(draw_bag(1, 999), new := tmp_path / "new.pt")
    (bad := tmp_path / "bad.pt").write_text("not a bag")
    bag_study("export", "--experiment", "exp", tmp_path / "model")
    scores = study.score(new, bad, experiment="exp")
    assert scores["scan_id", "status", "predicted"].rows() == [("new", "ok", "B"), ("bad", "unreadable", None)]
    assert scores.equals(wsi_assets.score(new, bad, model=tmp_path / "model"))


def test_a_notebook_runs_what_is_stale_and_raises_what_fails(bag_study):
    study = wsi_assets.open_study(bag_study.folder)
    bag_study.replace("max_epochs = 4", "max_epochs = 2")
    with duckdb.connect(study.folder / "results.duckdb", read_only=True) as own:
        study.run("exp")
        assert study.sql("SELECT max(epoch) FROM training_curves").item() == 1
        assert own.sql("SELECT max(epoch) FROM training_curves").fetchall() == [(3,)]
    with pytest.raises(wsi_assets.StudyError, match="Did you mean 'exp'"):
        study.run("expo")


def test_bags_share_one_plan_until_the_study_changes(slide_study, monkeypatch):
    study, planning = wsi_assets.open_study(slide_study.folder), Mock(wraps=watching.open_live_study)
    monkeypatch.setattr(watching, "open_live_study", planning)
    first, second = (study.bag("main", name).features for name in ("000", "001"))
    assert planning.call_count == 1

    (slide_study / "slides/000.tiff").write_bytes((slide_study / "slides/001.tiff").read_bytes())
    assert np.array_equal(study.bag("main", "000").features, second)
    assert not np.array_equal(first, second)

    shutil.copy(slide_study / "slides/001.tiff", slide_study / "slides/001.svs")
    with pytest.raises(wsi_assets.StudyError, match="Move or rename one"):
        study.bag("main", "001")
    (slide_study / "slides/001.svs").unlink()
    study.bag("main", "001")

    slide_study.replace("p1,001,sheets\n", "", "labels.csv")
    with pytest.raises(wsi_assets.StudyError, match="has no file for '001'"):
        study.bag("main", "001")
    slide_study.replace("input_px = 64", "input_px = 96")
    with pytest.raises(wsi_assets.StudyError, match="not encoded yet"):
        study.bag("main", "002")
