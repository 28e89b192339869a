"""A score comes from the model that the user means."""

import json
import shutil

import pytest

import wsi_assets
from wsi_assets_tests.cli.test_inboxes import drop_bags


def swap_labels(study):
    """A model that is trained afterwards calls every bag by the other name."""
    for old, new in ((",A,", ",X,"), (",B,", ",A,"), (",X,", ",B,")):
        study.replace(old, new, "labels.csv")


def scored(study, **options):
    (row,) = wsi_assets.open_study(study.folder).score(study / "bags/s0.pt", experiment="exp", **options).to_dicts()
    return row


def called(study, **options):
    return (row := scored(study, **options))["predicted"], row["model_version"]


@pytest.fixture(scope="session")
def retrained_once(made_once, finished_bag_study):
    def make(folder):
        study = finished_bag_study.copy_to(folder / "study")
        scored(study)  # That makes it version 1.
        swap_labels(study)
        study("run")
        return study

    return made_once("retrained", make)


@pytest.fixture
def retrained(retrained_once, tmp_path):
    return retrained_once.copy_to(tmp_path / "study")


def test_the_latest_training_is_used_until_someone_deploys(retrained, tmp_path):
    assert (called(retrained), called(retrained, version=1)) == (("B", 2), ("A", 1))
    retrained("export", "--experiment", "exp", tmp_path / "model")
    assert wsi_assets.score(retrained / "bags/s0.pt", model=tmp_path / "model")["predicted"].item() == "B"
    assert "everything is up to date" in retrained("status").out

    assert retrained.sql("FROM model_versions") == []  # No inbox uses it.
    retrained("deploy", "exp", "--version", "1")
    assert called(retrained) == ("A", 1)
    status = retrained("status")
    assert ("exp stays at version 1" in status.err, "up to date" in status.out) == (True, False)
    retrained("deploy", "exp")
    assert called(retrained) == ("B", json.loads((tmp_path / "model/model.json").read_bytes())["version"])


def test_a_training_that_the_study_has_left_behind_is_never_used_in_silence(retrained, tmp_path):
    assert "has changed" not in (scored(retrained)["warning"] or "")
    for old, new in (("s2,B", "s2,A"), ("label", "no such column")):
        retrained.replace(old, new, "labels.csv")
        row = scored(retrained)
        assert (row["predicted"], row["doubtful"], "wsi-assets run exp" in row["warning"]) == ("B", True, True)
        retrained("export", "--experiment", "exp", tmp_path / "model", code=2)
    shutil.rmtree(retrained / "store/deployed_model")
    assert "--version 2" in retrained("score", retrained / "bags/s0.pt", "--experiment", "exp", code=2).err
    assert called(retrained, version=2) == ("B", 2)


def test_a_first_inbox_begins_with_the_latest_training_and_then_keeps_its_version(retrained):
    inbox = retrained.add_inbox()
    retrained("run")
    swap_labels(retrained)
    retrained("run")
    drop_bags(inbox, [100])
    for said in (retrained("run").err, retrained("status").err):
        assert "incoming stays at version 2" in said
    assert retrained.sql("SELECT predicted, model_version FROM scores") == [("B", 2)]
    assert called(retrained) == ("A", 1)


def test_a_first_inbox_that_comes_with_an_edit_does_not_begin_with_the_oldest_training(retrained):
    retrained.replace("max_epochs = 4", "max_epochs = 3")
    drop_bags(retrained.add_inbox(), [100])
    assert "incoming stays at version 2" in retrained("run").err
    assert retrained.sql("SELECT predicted, model_version FROM scores") == [("B", 2)]
