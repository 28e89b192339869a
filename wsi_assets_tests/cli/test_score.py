import csv
import io
import shutil

import pytest

from wsi_assets_tests.support.studies import StudyFolder, cli, write_slide


def test_an_exported_model_scores_alike_without_its_study(slide_study, tmp_path):
    files = [
        write_slide(tmp_path / "new.tiff", seed=77, mpp=0.25),
        shutil.copy(slide_study / "slides/blank.tiff", tmp_path),
    ]
    options = ["--csv", "--preset", "bwh_biopsy"]
    in_study = slide_study("score", *files, "--experiment", "exp", *options).out
    slide_study("export", "--experiment", "exp", tmp_path / "model")
    assert "already holds" in slide_study("export", "--experiment", "exp", tmp_path / "model", code=2).err
    shutil.rmtree(slide_study.folder)

    alone = cli("score", *files, "--model", tmp_path / "model", *options)
    assert (alone.code, alone.out) == (0, in_study)
    assert "Not a diagnosis" in alone.err
    new, blank = csv.DictReader(io.StringIO(alone.out))
    assert (new["status"], blank["status"]) == ("ok", "no_tissue")
    assert float(new["p_glands"]) + float(new["p_sheets"]) == pytest.approx(1)
    assert "6 `glands`, 6 `sheets`" in (tmp_path / "model/MODEL_CARD.md").read_text()


def test_an_inbox_can_use_an_exported_model(bag_study, tmp_path, monkeypatch):
    bag_study("export", "--experiment", "exp", tmp_path / "model")
    study = StudyFolder(tmp_path)
    (study / "study.toml").write_text('[inboxes.in]\nfolder = "in"\nmodel_folder = "model"\nsettle_seconds = 0')
    shutil.copytree(bag_study / "bags", study / "in")
    study("run")
    assert study.sql("SELECT DISTINCT experiment, model_version, seen_in_training FROM scores") == [("exp", 1, True)]
    assert study.value("SELECT count(*) FROM scores WHERE predicted = 'A'") == 24

    monkeypatch.setenv("WSI_ASSETS_SECRET_FILE", str(tmp_path / "another"))
    shutil.copy(study / "in/s0.pt", study / "in/again.pt")
    study("run")
    assert study.value("SELECT seen_in_training FROM scores WHERE scan_id = 'again'") is None


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [("model.json", '{"format": 4}', "Upgrade"), ("model.json", "{", "damaged"), ("fold_1.safetensors", "", "damaged")],
)
def test_a_newer_or_damaged_model_is_refused(bag_study, tmp_path, name, content, message):
    bag_study("export", "--experiment", "exp", tmp_path / "model")
    (tmp_path / "model" / name).write_text(content)
    finished = cli("score", bag_study / "bags/s0.pt", "--model", tmp_path / "model")
    assert (finished.code, message in finished.err) == (2, True)
