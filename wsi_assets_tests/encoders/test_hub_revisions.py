"""The hub is its own cache here, in which `main` is moved by hand."""

import json

import pytest

from wsi_assets.encoders.catalog import ENCODERS
from wsi_assets.encoders.weights import resolve
from wsi_assets.engine.layout import prepare
from wsi_assets.engine.records import Record
from wsi_assets.errors import StudyError
from wsi_assets.pipeline.plan.encoders import feature_space, named_space
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.recipes import Tiling
from wsi_assets.study.loading import load_study

FIRST, SECOND = "a" * 40, "b" * 40
STUDY = '[cohorts.c]\nlabels = "labels.csv"\nslides = "."\nencoders = ["own"]\n[encoders.own]\nbase = "lab/net"\n'


@pytest.fixture
def publish(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    model = tmp_path / "hub/models--lab--net"

    def publish(commit, input_px):
        (snapshot := model / "snapshots" / commit).mkdir(parents=True)
        config = {"architecture": "test_resnet", "input_size": [3, input_px, input_px], "mean": [0] * 3, "std": [1] * 3}
        (snapshot / "config.json").write_text(json.dumps(config))
        (snapshot / "model.safetensors").write_text(commit)
        (model / "refs").mkdir(exist_ok=True)
        (model / "refs/main").write_text(commit)
        return snapshot

    return publish


def used_by(folder, more=""):
    """Return the study's weights, their input's size, and its features' key."""
    folder.mkdir(exist_ok=True)
    for name, text in {"study.toml": STUDY + more, "labels.csv": "case_id,slide_id\np,s\n", "s.svs": "s"}.items():
        (folder / name).write_text(text)
    prepare(folder / "store")
    (key,) = (task.artifact.key for task in Plan.of(folder).tasks if task.stage.name == "features")
    blueprint, weights = resolve(feature_space(load_study(folder), "own").encoder)
    return weights.read_text(), blueprint.input_px, key


def test_a_study_keeps_its_first_revision_until_it_names_another(tmp_path, publish):
    publish(FIRST, 64)
    before = used_by(tmp_path / "old")
    publish(SECOND, 96)
    assert used_by(tmp_path / "old") == before == (FIRST, 64, before[2])
    assert used_by(tmp_path / "new")[:2] == (SECOND, 96)
    (entry,) = Record(tmp_path / "old/store", "audit").entries()
    assert (entry["action"], entry["subject"], entry["detail"]) == ("pin", "lab/net", FIRST)
    *moved, key = used_by(tmp_path / "old", f'revision = "{SECOND}"')
    assert (moved, key != before[2]) == ([SECOND, 96], True)


def test_a_revision_that_cannot_be_had_is_never_replaced(tmp_path, publish):
    snapshot = publish(FIRST, 64)
    used_by(tmp_path / "old")
    snapshot.rename(tmp_path / "gone")
    publish(SECOND, 64)
    with pytest.raises(StudyError, match=f"at the study's revision {FIRST}"):
        used_by(tmp_path / "old")
    with pytest.raises(StudyError, match="A branch can move"):
        used_by(tmp_path / "old", 'revision = "main"')


def test_every_transformers_hub_id_selects_its_row_however_it_is_written():
    for name, row in ENCODERS.items():
        if row.hub_id and not name.startswith("resnet50"):
            for id_ in (row.hub_id, row.hub_id.lower(), f"https://huggingface.co/{row.hub_id}"):
                by_id = named_space(id_, Tiling())
                assert (by_id.encoder, by_id.tiling) == (row, named_space(name, Tiling()).tiling)
