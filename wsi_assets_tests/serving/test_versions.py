"""A score comes from the model that the user means."""

import json
import shutil
from dataclasses import asdict, replace
from functools import partial
from importlib.metadata import version
from unittest.mock import patch

import pytest
import tifffile
import torch
from shapely.geometry import shape

import wsi_assets
from wsi_assets.digests import full_hash
from wsi_assets.operations.opening import open_live_study
from wsi_assets.pipeline.experiment.deployed_model import DeployedModelStage
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.scoring.model_folder import ModelFolder
from wsi_assets.scoring.trust import Trust
from wsi_assets.serving.model_versions import ModelVersions
from wsi_assets.slides.synthetic import draw_slide
from wsi_assets_tests.cli.test_inboxes import drop_bags
from wsi_assets_tests.support.studies import write_bag_cohort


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
    retrained("run", "incoming")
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


def test_a_training_that_scores_alike_is_no_new_version_whatever_else_has_changed(bag_study):
    drop_bags(bag_study.add_inbox(), [100])
    bag_study("run", "incoming")
    before = bag_study.sql("SELECT model_key, model_version, outdated, scored_at FROM score_log")

    write_bag_cohort(bag_study, sheet="far.csv", bags="far", first=200, patients=4)
    shutil.copy(bag_study / "far/s200.pt", bag_study / "far/s202.pt")  # That marks the experiment.
    bag_study.append('[cohorts.far]\nlabels = "far.csv"\nfeatures = "far"\n')
    bag_study.replace("1e-3 }", '1e-3, patience = 21 }\nexternal = ["far"]\nsubgroups = ["site"]')
    bag_study.replace("main", "lung")
    torch.save(torch.load(bag := bag_study / "bags/s5.pt"), bag, _use_new_zipfile_serialization=False)
    assert "newer" not in bag_study("run").err
    assert bag_study.sql("FROM challengers") == []
    assert "version 1 already" in bag_study("deploy", "exp").err
    assert bag_study.sql("SELECT model_key, model_version, outdated, scored_at FROM score_log") == before

    trainings = [ModelFolder.load(one.parent) for one in bag_study.folder.glob("store/deployed_model/*/*/model.json")]
    kept = ModelFolder.load(bag_study / bag_study.value("SELECT path FROM model_versions"))
    assert len({tuple(model.seen) for model in trainings}) == len({str(model.file_hashes) for model in trainings}) == 2
    assert kept.training_data.includes(files=[full_hash([bag])])


@pytest.mark.parametrize(("error", "is_new"), [(1e-7, False), (1e-3, True)])
@pytest.mark.parametrize("part", ["calibration", "novelty"])
def test_another_machines_rounding_is_no_new_version(bag_study, tmp_path, part, error, is_new):
    (trained,) = bag_study.folder.glob("store/deployed_model/*/*/model.json")
    model = ModelFolder.load(shutil.copytree(trained.parent, tmp_path / "model"))
    trust = Trust.load(model.folder, model.task)
    other = {
        "calibration": replace(trust.calibration, temperature=trust.calibration.temperature * (1 + error)),
        "novelty": replace(trust.novelty, spread=trust.novelty.spread * (1 + error)),
    }
    replace(trust, **{part: other[part]}).save(model.folder)
    earlier, study = replace(model, identity="").save(), open_live_study(bag_study.folder)
    assert earlier.identity != model.identity
    with patch.object(ModelVersions, "_latest_training", return_value=earlier):
        study.versions("exp").deploy(study.freshness)
    versions = study.versions("exp")
    assert (versions.awaits_deployment(study.freshness), bool(versions.challenger())) == (is_new, is_new)
    assert versions.deploy(study.freshness) == 1 + is_new


def test_a_seen_patient_marks_a_models_scores_unless_they_are_only_an_external_cohorts(bag_study):
    write_bag_cohort(bag_study, sheet="far.csv", bags="far", first=200)
    bag_study.append('[cohorts.far]\nlabels = "far.csv"\nfeatures = "far"\n')
    for name, cohorts in {"own": 'cohort = "main"', "far": 'cohort = "far"\nexternal = ["main"]'}.items():
        bag_study.append(f'[experiments.on_{name}]\n{cohorts}\ninit_from = "exp"\nallow_seen_patients = true\n')
    experiments = list(map(Plan.of(bag_study.folder).experiment, ("on_own", "on_far")))
    assert ["seen_patients" in one.marks for one in experiments] == [True, True]
    assert ["seen_patients" in DeployedModelStage.of(one).marks for one in experiments] == [True, False]


def test_a_bags_score_is_repeated_with_its_covariates_and_what_its_folder_said(bag_study, tmp_path):
    rows = "".join(f"p{number},s{number},{'AB'[number % 2]},{40 + number * 7 % 30}\n" for number in range(48))
    (bag_study / "labels.csv").write_text("case_id,slide_id,label,age\n" + rows)
    bag_study.append('model = "covariates_only"\ncovariates = ["age"]\n')
    bag_study.replace("training = { max_epochs = 4, learning_rate = 1e-3 }", "")
    bag_study("run")
    (folder := bag_study.add_inbox("new", more='labels = "ages.csv"') / "features_uni").mkdir()
    drop_bags(folder, [100])
    (bag_study / "ages.csv").write_text("scan_id,age\nn100,55\n")
    bag_study("run", "new")
    (bag_study / "ages.csv").write_text("scan_id,age\nn100,69\n")
    archived = shutil.move(folder / "n100.pt", tmp_path)
    again = wsi_assets.open_study(bag_study.folder).score(archived, experiment="exp", version=1)
    assert again.select("confidence", "warning").rows() == bag_study.sql("SELECT confidence, warning FROM scores")
    assert "does not know its own encoder" in again["warning"].item()


OF_ITS_SCORES = {
    "classes": ["B", "A"],
    "task": "detection",
    "covariates": ["age"],
    "units": {"age": "years"},
    "sees_image": False,
    "plugin": {"name": "own", "fingerprint": "0"},
    "masks": {"slide": {"otsu": True}},
    "encoder_name": "uni",
    "geometry": "256 px at 20x",
    "imported": True,
    "marks": ["shortcut"],
}
OF_ITS_STORY = {
    "experiment": "other",
    "version": 9,
    "key": "other",
    "seen": [],
    "class_of_value": {},
    "best_of": 3,
    "held_out": "other",
    "feature_folder": "other",
    "unrelated_folders": ["uni"],
    "marks": ["identical_content"],
}


def test_all_that_decides_a_score_is_in_the_identity_and_nothing_else(finished_bag_study, tmp_path):
    (trained,) = finished_bag_study.folder.glob("store/deployed_model/*/*/model.json")
    model = ModelFolder.load(shutil.copytree(trained.parent, tmp_path / "model"))

    def is_new(**changes):
        return replace(model, identity="", **changes).save().identity != model.identity

    def is_new_with(name, old, new):
        before = (file := model.folder / name).read_bytes()
        assert old in before
        file.write_bytes(before.replace(old, new))
        found = is_new()
        file.write_bytes(before)
        return found

    assert {*OF_ITS_SCORES, *OF_ITS_STORY, "folder", "identity", "members", "file_hashes"} == asdict(model).keys()
    assert [name for name, value in OF_ITS_SCORES.items() if not is_new(**{name: value})] == []
    assert [name for name, value in OF_ITS_STORY.items() if is_new(**{name: value})] == []
    first, second = model.members
    others = [[first], [first, replace(second, provenance={"width": 8})], [first, replace(second, trained_on={})]]
    assert all(is_new(members=members) for members in others)
    assert is_new_with("fold_1.safetensors", (model.folder / "fold_1.safetensors").read_bytes()[-4:], b"\1\2\3\4")
    assert is_new_with("trust.json", b'"few_patches": ', b'"few_patches": 1')
    assert is_new_with("fold_1.json", b'"without_coords": false', b'"without_coords": true')
    assert not is_new_with("fold_1.json", b'"max_epochs": 4', b'"max_epochs": 5')


def test_an_old_score_is_repeated_and_has_its_release_its_scanner_and_its_geojson(slide_study, tmp_path):
    """The file has left its inbox, which read it otherwise than the model would, and has another model by now."""
    inbox = slide_study.add_inbox(more="source_mpp = 0.4\nmask = { closing_um = 100 }")
    pixels = draw_slide("glands", seed=77, mpp=0.5, tissue_um=(700, 500), margin_um=60)
    stated = "Aperio\n|ScanScope ID = SS12|ScannerType = GT450"
    tifffile.imwrite(inbox / "a.svs", pixels, tile=(256, 256), description=stated, metadata=None)
    slide_study("run", "incoming")
    columns = "confidence, tissue_mm2, patches, scanner, release, model_version"
    (first,) = slide_study.sql(f"SELECT {columns} FROM scores")
    assert first[3:] == ("Aperio GT450 SS12", version("wsi-assets"), 1)

    geojson = slide_study / slide_study.value("SELECT geojson FROM scores")
    tissue, *others = json.loads(geojson.read_bytes())["features"]
    predicted, outline = slide_study.value("SELECT predicted FROM scores"), shape(tissue["geometry"])
    assert tissue["properties"]["name"].startswith(predicted)
    assert tissue["properties"]["measurements"][f"p_{predicted}"] == first[0]
    assert outline.area * 0.4**2 / 1e6 == pytest.approx(first[1], rel=0.02)
    tiles = [shape(one["geometry"]) for one in others if one["properties"]["objectType"] == "tile"]
    assert (len(tiles), all(map(outline.intersects, tiles))) == (first[2], True)

    archived = shutil.move(inbox / "a.svs", tmp_path)
    slide_study.replace("source_mpp = 0.4\nmask = { closing_um = 100 }", "")
    slide_study.replace('encoder = "tiny"', 'encoder = "tiny"\nmodel = "mean_pool"')
    slide_study("run"), slide_study("deploy", "exp"), slide_study("clean", "--yes")
    score = partial(wsi_assets.open_study(slide_study.folder).score, archived, experiment="exp")
    again = score(version=1)
    assert again.select(columns.split(", ")).rows() == [first]
    assert "is not its score" not in again["warning"].item()
    assert score().select("status", "model_version").row(0) == ("no_resolution", 2)
    assert f"when wsi-assets {first[4]} gave it {predicted}" in score(version=1, source_mpp=0.8)["warning"].item()
