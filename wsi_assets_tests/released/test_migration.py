"""Format 1 to format 2, at its edges."""

import json
import os
import shutil
from itertools import count
from unittest.mock import patch

import pytest

from wsi_assets.operations.opening import opened
from wsi_assets_tests.released.test_promises import RESULTS, unpacked


class Killed(BaseException):
    pass


@pytest.fixture
def study(tmp_path):
    return unpacked(1, tmp_path)


def test_a_migration_that_is_killed_again_and_again_ends_with_the_same_results(study):
    results = [study.sql(query) for query in RESULTS]
    for attempt in count(1):
        steps = iter(range(3 * attempt))

        def dying(real, steps=steps):
            def step(*arguments, **options):
                if next(steps, None) is None:
                    raise Killed
                return real(*arguments, **options)

            return step

        try:
            with patch("os.rename", dying(os.rename)), patch("os.replace", dying(os.replace)):
                opened(study.folder)
        except Killed:
            continue
        break
    assert attempt > 8
    assert [study.sql(query) for query in RESULTS] == results
    assert study.value("SELECT count(*) FROM audit_log WHERE action = 'migrate'") == 1


def test_a_study_whose_slides_and_scans_are_archived_migrates_whole_and_survives_clean(study, tmp_path):
    results = [study.sql(query) for query in RESULTS]
    for folder in ("slides", "inbox"):
        shutil.move(study / folder, tmp_path)
    study("clean", "--yes")
    study("run")
    assert [study.sql(query) for query in RESULTS] == results
    assert (study / study.value("SELECT heatmap FROM scores")).is_file()
    shutil.move(tmp_path / "slides", study.folder)
    study("run")
    assert [study.sql(query) for query in RESULTS] == results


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
