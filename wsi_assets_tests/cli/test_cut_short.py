"""`export` and `clean`, when a write fails or they are killed."""

import errno
import gc
import os
import resource
import shutil
import signal
import subprocess
import sys
from unittest.mock import patch

import pytest
from filelock import FileLock

from wsi_assets.engine.exporting import new_folder
from wsi_assets.engine.records import Record
from wsi_assets_tests.cli.test_faults import small_disk  # noqa: F401

KILLED_AT = """
import os, signal, sys
from wsi_assets.cli.main import main

event, part = sys.argv.pop(1), sys.argv.pop(1)
sys.addaudithook(lambda name, given: name == event and part in str(given) and os.killpg(0, signal.SIGKILL))
main()
"""


def kill_at(event, part, study, *arguments, **options):
    """Kill the command's whole process group at one of Python's audit events. Return once its pipes are closed."""
    command = [sys.executable, "-c", KILLED_AT, event, part, *arguments, "--study", study.folder]
    finished = subprocess.run(command, capture_output=True, start_new_session=True, **options)
    assert finished.returncode == -signal.SIGKILL, finished.stderr


def logged(study, action):
    return [entry for entry in Record(study / "store", "audit").entries() if entry["action"] == action]


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_failed_write_is_named_and_leaves_nothing(slide_study, small_disk):  # noqa: F811
    (small_disk / "filler").write_bytes(bytes(shutil.disk_usage(small_disk).free - 8192))
    target = small_disk / "new" / "out"
    for options, name in [
        (["--tables", "csv"], ".csv"),
        (["--tables", "xlsx"], "results.xlsx"),
        (["--experiment", "exp"], ".safetensors"),
        (["--features", "main"], "000.h5"),
        (["--outlines", "main"], ".geojson"),
    ]:
        said = slide_study("export", target, *options, code=1).err.splitlines()[-1]
        gc.collect(1)
        assert said.startswith(f"Error: Cannot write {target}/")
        assert f"{name}. The disk is full." in said
        assert [path.name for path in small_disk.iterdir()] == ["filler"]


def test_the_file_that_is_named_is_the_one_that_failed(tmp_path):
    def write_past_the_limit():
        with new_folder(tmp_path / "out") as draft:
            files = {draft / "first": 10, draft / "large": 2 << 30, draft / "last": 10}
            for path, size in files.items():
                with path.open("wb") as file:
                    file.truncate(size)

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, limits[1]))
    try:
        with pytest.raises(Exception, match=f"Cannot write {tmp_path}/out/large. File too large"):
            write_past_the_limit()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with pytest.raises(FileNotFoundError, match="absent"), new_folder(tmp_path / "out"):
        (tmp_path / "absent").read_bytes()
    assert not list(tmp_path.iterdir())


def test_a_killed_export_leaves_nothing_and_only_a_finished_one_is_recorded(bag_study, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    environment = os.environ | {"TMPDIR": str(outside)}
    kill_at("open", "results.xlsx", bag_study, "export", outside / "new/out", "--tables", "xlsx", env=environment)
    assert (list(outside.iterdir()), logged(bag_study, "export")) == ([], [])
    bag_study("export", outside / "model", "--experiment", "exp")
    assert bag_study("sql", "SELECT subject FROM audit_log WHERE action = 'export'", "--csv").out.split() == [
        "subject",
        str(outside / "model"),
    ]


def test_an_export_clears_what_a_power_cut_left_and_spares_one_under_way(tmp_path):
    with FileLock(tmp_path / ".wsi-assets-cut.draft/lock"):
        (tmp_path / ".wsi-assets-cut.draft/table.csv").touch()
    with new_folder(tmp_path / "first") as first:
        (first / "kept").touch()
        with new_folder(tmp_path / "second"):
            pass
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["first", "kept", "second"]


def test_a_killed_clean_has_recorded_its_removals_and_leaves_no_half_of_anything(bag_study):
    def folders():
        return {folder: len(list(folder.rglob("*"))) for folder in bag_study.folder.glob("store/*/??/*/")}

    bag_study.replace("max_epochs = 4", "max_epochs = 3")
    before = folders()
    kill_at("os.rmdir", "store/drafts", bag_study, "clean", "--yes")
    assert folders().items() < before.items()
    assert not list(bag_study.folder.glob("store/drafts/*/"))
    assert ["2 fold_checkpoint" in entry["detail"] for entry in logged(bag_study, "clean")] == [True]
    kill_at("os.rename", "results.duckdb", bag_study, "clean", "--yes")
    assert not list(bag_study.folder.glob(".*"))
    assert "Nothing to remove" in bag_study("clean").err


def test_a_clean_that_is_cut_short_on_a_full_disk_is_recorded_by_the_next(bag_study):
    bag_study.replace("max_epochs = 4", "max_epochs = 3")
    before, full = bag_study.stored(), OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with patch("wsi_assets.operations.cleaning.audit", side_effect=[full, KeyboardInterrupt]):
        bag_study("clean", "--yes", code=130)
    assert len(bag_study.stored()) == len(before) - 1
    bag_study("clean", "--yes")
    assert ["An earlier clean" in entry["detail"] for entry in logged(bag_study, "clean")] == [True]
    assert "Nothing to remove" in bag_study("clean").err
