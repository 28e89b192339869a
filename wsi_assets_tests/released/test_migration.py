"""Upgrading a study, at its edges."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from unittest.mock import patch

import pytest

from wsi_assets.operations.opening import open_live_study
from wsi_assets_tests.released.test_promises import RESULTS, encode_only, unpacked
from wsi_assets_tests.support.killing import killed_ever_later


@pytest.fixture
def study(tmp_path):
    return unpacked(1, tmp_path)


def test_a_migration_that_is_killed_again_and_again_ends_with_the_same_results(study):
    results = [study.sql(query) for query in RESULTS]
    assert len(list(killed_ever_later(lambda: open_live_study(study.folder), "rename", "replace", stride=3))) >= 8
    assert [study.sql(query) for query in RESULTS] == results
    assert study.value("SELECT count(*) FROM audit_log WHERE action = 'migrate'") == 1


def test_a_study_whose_slides_and_scans_are_archived_migrates_whole_and_survives_clean(study, tmp_path):
    results = [study.sql(query) for query in RESULTS]
    for folder in ("slides", "inbox"):
        shutil.move(study / folder, tmp_path)
    study("clean", "--yes")
    assert not (study / "store/before_upgrade").exists()
    study("run")
    assert [study.sql(query) for query in RESULTS] == results
    assert (study / study.value("SELECT heatmap FROM scores")).is_file()
    shutil.move(tmp_path / "slides", study.folder)
    study("run")
    assert [study.sql(query) for query in RESULTS] == results


def test_features_that_format_1_made_at_another_resolution_are_not_reused(study):
    made = "SELECT subject, created_at FROM artifacts WHERE asset = 'features/tiny' ORDER BY 1"
    before = study.sql(made)
    key = study.value("SELECT key FROM artifacts WHERE asset = 'features/tiny' AND subject = '003'")
    study.replace('"mpp": 0.5', '"mpp": 1.0', f"store/features/{key[:2]}/{key}/record.json")
    encode_only(study)
    assert [subject for subject, _ in set(study.sql(made)) - set(before)] == ["003"]


def contents(folder):
    """An empty lock file is nothing."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.mark.parametrize("number", [1, 2])
def test_an_upgrade_keeps_the_results_and_can_be_undone(number, tmp_path):
    study = unpacked(number, tmp_path)
    before, results = contents(study.folder), [study.sql(query) for query in RESULTS[:3]]
    study("status")
    study("sql", "leaderboard")
    assert [study.sql(query) for query in RESULTS[:3]] == results
    assert "version 1" in study("export", "--experiment", "words", tmp_path / "words").err
    study("deploy", "words", "--version", "1")  # It adds to a record, in place.
    assert "before_upgrade" in study("clean").out

    steps = [line.strip() for line in (study / "store/before_upgrade/README.txt").read_text().splitlines()[-2:]]
    assert all(step in (Path(__file__).parents[2] / "docs/running.md").read_text() for step in steps)
    subprocess.run("\n".join(steps), shell=True, cwd=study.folder, check=True)
    assert (study / "upgraded/store/records/deployments.jsonl").exists()
    shutil.rmtree(study / "upgraded")
    assert contents(study.folder) == before


@pytest.mark.parametrize(("number", "by_hand"), [(1, {"words"}), (2, {"exp"})])
def test_a_persons_deployment_is_told_from_a_runs(number, by_hand, tmp_path):
    study = unpacked(number, tmp_path)
    if number == 1:  # As if `words` had been deployed again, with any other model.
        first, second = (json.loads((study / f"store/deployments/{one}.json").read_bytes()) for one in ("exp", "words"))
        second["versions"] = first["versions"] | second["versions"]
        (study / "store/deployments/words.json").write_text(json.dumps(second))
    live = open_live_study(study.folder)
    assert {name for name in live.settings.experiments if live.versions(name).history.by_hand} == by_hand


@pytest.mark.parametrize("splits", ["", "splits = { folds = 99 }"], ids=["other folds", "refused"])
def test_old_results_are_shown_where_todays_rules_would_not_give_them(study, splits):
    results = [study.sql(query) for query in RESULTS[:3]]
    study.replace("splits = { folds = 1 }", splits)
    assert "exp" in study("sql", "leaderboard").out
    assert [study.sql(query) for query in RESULTS[:3]] == results


def test_a_study_that_cannot_be_written_is_read_as_it_is_unless_it_needs_converting(study, tmp_path):
    later, access = unpacked(2, tmp_path / "later"), os.access
    with patch("os.access", lambda path, mode: mode != os.W_OK and access(path, mode)):  # Root may write anything.
        assert "use a copy" in study("status", code=2).err
        assert open_live_study(later.folder).versions("exp").history.live
    assert not list(tmp_path.glob("**/before_upgrade"))


def test_a_damaged_score_or_deployment_stops_the_migration_and_is_named(study):
    for file in (study / "store/deployments/exp.json", *study.folder.glob("store/scan_score/*/*/record.json")):
        whole = file.read_bytes()
        file.write_bytes(b"")
        assert f"{file} is damaged" in study("run", code=1).err
        assert json.loads((study / "store/format.json").read_bytes()) == {"format": 1}
        file.write_bytes(whole)


def test_an_experiment_renamed_just_before_the_upgrade_is_asked_about(study):
    key = study.value("SELECT key FROM model_versions WHERE experiment = 'exp'")
    study.replace("experiments.exp]", "experiments.final]")
    study.replace('"exp"', '"final"')
    assert 'formerly = "exp"' in study("status", code=2).err
    study.replace("[experiments.final]", '[experiments.final]\nformerly = "exp"')
    study("status")
    assert study.value("SELECT key FROM model_versions WHERE experiment = 'final'") == key
