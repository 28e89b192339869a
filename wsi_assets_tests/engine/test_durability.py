"""Whatever is renamed into place is on the disk first, and its new name afterwards."""

import os
import re
from pathlib import Path

import pytest

import wsi_assets
from wsi_assets.drafts import replacing, write_cache
from wsi_assets.engine.artifacts import Artifact, Origin
from wsi_assets.engine.database import write_database
from wsi_assets.engine.exporting import new_folder


def fill(folder):
    (folder / "top").mkdir()
    for name in ("features.h5", "top/patch.png"):
        (folder / name).write_text(name)


def write_artifact(folder):
    with (artifact := Artifact(folder, "stage", "key")).drafting() as draft:
        fill(draft.folder)
        draft.commit({}, Origin(inputs={}, upstream=None, reuse_key=None), seconds=0, created_at="")
    return artifact.folder


def write_export(folder):
    with new_folder(folder / "model") as draft:
        fill(draft)
    return folder / "model"


def write_results(folder):
    write_database(folder, {}, {})
    return folder / "results.duckdb"


def write_small_file(folder):
    write_cache(folder / "small.json", {})
    return folder / "small.json"


@pytest.mark.parametrize("write", [write_artifact, write_export, write_results, write_small_file])
def test_every_part_is_flushed_before_the_rename(write, tmp_path, monkeypatch):
    events, fsync, replace = [], os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda file: events.append(os.fstat(file).st_ino) or fsync(file))
    monkeypatch.setattr(os, "replace", lambda old, new: events.append(Path(new)) or replace(old, new))
    renamed = events.index(path := write(tmp_path))
    assert {part.stat().st_ino for part in (path, *path.rglob("*"))} <= set(events[:renamed])
    assert path.parent.stat().st_ino in events[renamed:]


def test_a_folder_is_replaced_whole_and_a_killed_writers_draft_is_cleared(tmp_path):
    for name in ("model", "model.draft"):
        (tmp_path / name).mkdir()
        fill(tmp_path / name)
    with pytest.raises(KeyError), replacing(tmp_path / "model", over_folder=True):
        raise KeyError
    assert (tmp_path / "model/features.h5").exists()
    with replacing(tmp_path / "model", over_folder=True) as draft:
        (draft / "new").touch()
    assert [path.name for path in tmp_path.rglob("*")] == ["model", "new"]


def test_only_one_module_renames_drafts():
    renaming = re.compile(r"(draft|link)\S*\.(rename|replace)\(|os\.(rename|replace)\(|shutil\.move\(")
    sources = Path(wsi_assets.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if renaming.search(path.read_text())] == ["drafts.py"]
