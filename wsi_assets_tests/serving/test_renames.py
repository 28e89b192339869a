"""Scores and deployments follow a name that changes, or the run stops and asks."""

import os
import shutil
import time
from datetime import UTC, datetime
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wsi_assets.errors import StudyError
from wsi_assets.serving.identities import Identity, follow_renames
from wsi_assets_tests.cli.test_inboxes import drop_bags

VERSIONS = "SELECT experiment, model_version, current, key FROM model_versions ORDER BY ALL"
SCORES = "SELECT inbox, scan_id, experiment, model_version, model_key FROM score_log ORDER BY ALL"


@pytest.fixture(scope="session")
def served_once(made_once, finished_bag_study):
    def make(folder):
        study = finished_bag_study.copy_to(folder / "study")
        drop_bags(inbox := study.add_inbox(), [100])
        study.replace("max_epochs = 4", "max_epochs = 2")
        study("run")
        (inbox / "n100.pt").unlink()
        return study

    return made_once("served", make)


@pytest.fixture
def served(served_once, tmp_path):
    """Version 1 has scored a scan that is now archived, and a retraining awaits deployment."""
    study = served_once.copy_to(tmp_path / "study")
    study.live_key = study.value("SELECT key FROM model_versions")
    return study


def rename_experiment(study, old, new):
    study.replace(f"experiments.{old}]", f"experiments.{new}]")
    study.replace(f'experiment = "{old}"', f'experiment = "{new}"')


def test_renaming_everything_keeps_the_live_model_and_the_scores(served):
    rename_experiment(served, "exp", "final")
    served.replace("inboxes.incoming", "inboxes.biopsies")
    served.replace("main", "lung")
    before = served.stored("fold_checkpoint")
    served("run")
    assert served.stored("fold_checkpoint") == before
    served("clean", "--yes")
    drop_bags(served / "inbox/incoming", [101])
    assert "wsi-assets deploy final" in served("run").err
    assert served.sql(VERSIONS) == [("final", 1, True, served.live_key)]
    assert served.sql(SCORES) == [("biopsies", scan, "final", 1, served.live_key) for scan in ("n100", "n101")]
    assert served.sql("SELECT subject FROM audit_log WHERE action = 'rename' ORDER BY 1") == [("biopsies",), ("final",)]


def test_a_rename_with_an_edit_stops_until_it_is_explained(served):
    rename_experiment(served, "exp", "final")
    served.replace("max_epochs = 2", "max_epochs = 1")
    for command in ("run", "clean"):
        assert 'add formerly = "exp"' in served(command, code=2).err
    served.replace("[experiments.final]", '[experiments.final]\nformerly = "exp"')
    served.replace('inboxes.incoming]\nfolder = "inbox/incoming"', 'inboxes.other]\nfolder = "inbox"')
    assert 'add formerly = "incoming"' in served("run", code=2).err
    served.append('formerly = ""\n')
    served("run")
    assert served.sql(SCORES) == [("incoming", "n100", "final", 1, served.live_key)]
    assert served.sql(VERSIONS) == [("final", 1, True, served.live_key)]


def test_two_models_in_one_folder_are_told_apart_and_times_are_utc(served, tmp_path, monkeypatch):
    served("export", "--experiment", "exp", "--version", "1", served / "model")
    served("deploy", "exp", "--reason", "It's <better>")
    served("export", "--experiment", "exp", tmp_path / "second")
    manifest = tmp_path / "second/model.json"
    manifest.write_text(manifest.read_text().replace('"version": 2', '"version": 1'))
    served.append('[inboxes.own]\nfolder = "own"\nmodel_folder = "model"\nlabels = "own.csv"\nsettle_seconds = 0\n')
    (served / "own.csv").write_text("slide_id,label\nn100,A\nn101,B\n")
    (served / "own").mkdir()
    drop_bags(served / "own", [100])
    served("run", "own")
    shutil.copytree(tmp_path / "second", served / "model", dirs_exist_ok=True)
    drop_bags(served / "own", [101])
    monkeypatch.setitem(os.environ, "TZ", "Asia/Tokyo")
    time.tzset()
    try:
        served("run", "own")
        served("deploy", "exp", "--version", "1")
    finally:
        monkeypatch.undo()
        time.tzset()
    assert served.sql("SELECT model_version, slides FROM inbox_metrics ORDER BY 1") == [(1, 1), (2, 1)]
    log = served.sql("SELECT action, reason FROM audit_log WHERE subject = 'exp' ORDER BY \"at\"")
    assert log[1:] == [("deploy", "It's <better>"), ("rollback", None)]
    latest = {"scores": "scored_at", "artifacts": "created_at", "model_versions": "deployed_at", "audit_log": '"at"'}
    for table, column in latest.items():
        age = datetime.now(UTC) - served.value(f"SELECT max({column}) FROM {table}").replace(tzinfo=UTC)
        assert 0 < age.total_seconds() < 3600


def followed(kind, before, after, *, has_inbox=False, **formerly):
    """`before` and `after` give each name's definition. All that there was has records."""
    now = [
        Identity(kind=kind, name=name, definition=own, has_inbox=has_inbox, formerly=formerly.get(name))
        for name, own in after.items()
    ]
    known = {name: Identity(kind=kind, id=name, name=name, definition=own) for name, own in before.items()}
    return follow_renames(now, known, bool)


@pytest.mark.parametrize(("kind", "has_inbox"), [("experiment", True), ("inbox", False)])
def test_a_name_that_is_reused_while_its_settings_move_on_is_asked_about(kind, has_inbox):
    edit = partial(followed, kind, {"old": "same"}, {"old": "other", "new": "same"}, has_inbox=has_inbox)
    with pytest.raises(StudyError, match='add formerly = "old"'):
        edit()
    assert (edit(new="old")["new"], edit(new="")["old"]) == ("old", "old")


def test_a_copy_of_an_experiments_earlier_settings_is_a_new_experiment():
    assert followed("experiment", {"a": "1"}, {"copy": "1", "a": "2"}) == {"a": "a", "copy": "copy"}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"a": "1", "b": "2"}, {"a": "2", "b": "1"}),
        ({"a": "1", "b": "2"}, {"a": "2"}),
        ({"a": "1", "b": "1"}, {"c": "1", "d": "1"}),
        ({"a": "1"}, {"c": "1", "d": "1"}),
    ],
    ids=["swapped", "renamed over another", "twins", "doubled"],
)
@pytest.mark.parametrize("kind", ["experiment", "inbox"])
def test_an_edit_that_can_be_read_in_two_ways_is_asked_about(kind, before, after):
    with pytest.raises(StudyError, match="add formerly"):
        followed(kind, before, after)


@given(st.dictionaries(*[st.sampled_from("abcd")] * 2), st.dictionaries(*[st.sampled_from("abcd")] * 2))
def test_an_id_goes_to_one_name_and_only_by_its_name_or_its_definition(before, after):
    try:
        ids = followed("inbox", before, after)
    except StudyError:
        assert before != after
        return
    assert len(set(ids.values())) == len(after)
    assert all(id_ == name or before[id_] == after[name] for name, id_ in ids.items() if id_ in before)
    assert set(ids.values()) <= set(before) or set(before) <= set(ids.values())  # Nothing is lost while one is new.
