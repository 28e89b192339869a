"""A run with nothing to do answers from the last one's receipt, and never when anything has changed."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from wsi_assets.cli.idling import Receipt
from wsi_assets.digests import stat_signature
from wsi_assets.drafts import read_cache
from wsi_assets.engine.records import audit
from wsi_assets.engine.snapshots import RECEIPT, Snapshot
from wsi_assets.operations.updating import Update
from wsi_assets.slides.files import parts_of
from wsi_assets_tests.support.studies import draw_bag

PLUGIN = """
import torch
import wsi_assets

@wsi_assets.register_encoder("unused", input_px=32)
def unused():
    return torch.nn.Flatten()
"""
LISTING_IMPORTS = """
import atexit, sys
atexit.register(lambda: print(*sys.modules, file=open(sys.argv[-1] + "/imported", "w")))
from wsi_assets.cli.main import main
main()
"""
HEAVY = {"torch", "dagster", "polars", "duckdb", "numpy", "scipy", "sklearn", "cv2", "h5py", "loky", "fsspec", "jinja2"}


def is_idle(study, *names):
    return Receipt(study.folder, names).repeat(strict=False) is not None


def rewrite(path, content):
    """As a careless copy does, it keeps the file's size and date."""
    before = path.stat()
    path.write_bytes(content(path.read_bytes()))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_an_idle_run_says_what_a_whole_one_does_and_imports_nothing_heavy(bag_study):
    (bag_study / "own.py").write_text(PLUGIN)
    bag_study.replace("[cohorts.main]", 'plugins = "own.py"\n[cohorts.main]')
    shutil.rmtree(bag_study / "dagster_home")

    def run():
        command = [sys.executable, "-c", LISTING_IMPORTS, "run", "--study", bag_study.folder]
        finished = subprocess.run(command, capture_output=True, text=True, check=True)
        return (finished.stdout, finished.stderr), set((bag_study / "imported").read_text().split())

    whole, imported = run()
    assert "Nothing to do" in whole[1]
    assert "AUC on the test set" in whole[0]
    assert imported & {"torch", "dagster"} == {"torch"}  # A study that has no history yet needs no Dagster.
    idle, imported = run()
    assert idle == whole
    assert not imported & HEAVY
    assert not [name for name in imported if name.startswith(("wsi_assets.pipeline", "wsi_assets.operations"))]


def test_any_change_to_what_a_run_reads_or_writes_voids_its_receipt(bag_study, tmp_path, monkeypatch):
    study, plugin = bag_study, tmp_path / "own.py"
    plugin.write_text(PLUGIN)
    study.replace("[cohorts.main]", f'plugins = "{plugin}"\n[cohorts.main]')
    inbox = study.add_inbox()
    study("run")
    kept = read_cache(study / "store" / RECEIPT)["snapshot"]
    changes = {
        "study.toml": lambda: study.append("# A remark\n"),
        "the sheet": lambda: rewrite(study / "labels.csv", bytes),
        "a bag": lambda: rewrite(study / "bags/s3.pt", bytes),
        "a new file": lambda: (study / "bags/s99.txt").touch(),
        "a plug-in": lambda: rewrite(plugin, lambda text: text.replace(b"32", b"64")),
        "a scan": lambda: torch.save(draw_bag(0, 1000), inbox / "new.pt"),
        "a record": lambda: audit(study / "store", "redo", "metrics", "It was asked for again."),
        "an artefact": next(study.folder.glob("store/statistics/*/*/metadata.json")).unlink,
        "the database": (study / "results.duckdb").unlink,
        "a page": (study / "reports/index.html").unlink,
    }
    for name, change in changes.items():
        snapshot = Snapshot(kept["passed_over"])  # As another run would leave it, but sooner.
        snapshot.add(map(Path, kept["stamps"]))
        change()
        assert not snapshot.is_current(), name
    assert "Made 1 statistics, 1 scan_score" in study("run").err
    (study / "run.log").write_text("What lies beside the study's files is of no concern.")
    assert is_idle(study)
    assert not is_idle(study, "exp")
    assert not is_idle(study.copy_to(tmp_path / "copy"))
    (tmp_path / "packages/new-1.0.dist-info").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path / "packages")
    assert not is_idle(study)


def test_a_receipt_covers_a_link_to_a_plugin_and_a_module_that_it_seeks(bag_study):
    study = bag_study
    (study / "v1.py").write_text(f"{PLUGIN}\ntry:\n    import local_settings\nexcept ImportError:\n    pass\n")
    (study / "v2.py").write_text(PLUGIN)
    (study / "own.py").symlink_to("v1.py")
    study.replace("[cohorts.main]", 'plugins = "own.py"\n[cohorts.main]')
    study("run")
    assert is_idle(study)
    (study / "local_settings.py").touch()
    assert not is_idle(study)
    (study / "local_settings.py").unlink()
    assert is_idle(study)
    (study / "own.py").unlink()
    (study / "own.py").symlink_to("v2.py")
    assert not is_idle(study)


def test_a_link_that_is_turned_to_a_file_of_the_same_size_and_dates_has_changed(tmp_path, monkeypatch):
    def in_one_tick(path, **options):
        return os.stat_result(stat(path, **options), {"st_mtime_ns": 1, "st_ctime_ns": 1})

    stat, link = os.stat, tmp_path / "bags/s1.h5"
    link.parent.mkdir()
    for name in "ab":
        (tmp_path / name).write_text(name)
    link.symlink_to(tmp_path / "a")
    monkeypatch.setattr(os, "stat", in_one_tick)
    snapshot, signature = Snapshot(passed_over=[]), stat_signature([link])
    snapshot.add([link.parent])
    link.unlink()
    link.symlink_to(tmp_path / "b")
    assert not snapshot.is_current()
    assert stat_signature([link]) != signature


def test_a_receipt_covers_the_files_that_a_study_names_in_plain_text(slide_study):
    study = slide_study
    for name in ("of_cohort.csv", "of_row.csv"):
        (study / name).write_text("sthresh\n8\n")
    (study / "one.csv").write_text("case_id,slide_id,mask.preset\np0,000,of_row.csv\n")
    study.append('[cohorts.own]\nlabels = "one.csv"\nslides = "slides"\npreset = "of_cohort.csv"\n')
    for name in ("of_cohort.csv", "of_row.csv", "tiny.safetensors"):
        study("run")
        assert is_idle(study)
        rewrite(study / name, bytes)
        assert not is_idle(study), name


def test_an_edit_during_a_run_leaves_no_receipt_that_holds(bag_study, monkeypatch):
    def run_and_take_a_bag_away(update):
        yield from run(update)
        (bag_study / "bags/s3.pt").unlink()

    run = Update.run
    monkeypatch.setattr(Update, "run", run_and_take_a_bag_away)
    bag_study("run")
    assert not is_idle(bag_study)


def test_a_file_that_cannot_be_read_just_now_is_tried_again(slide_study, monkeypatch):
    def failing(path):
        if path.stem == "absent":
            raise OSError(errno.EIO, "Input/output error")
        return parts_of(path)

    (slide_study / "slides/absent.svs").write_bytes(b"It has come.")
    monkeypatch.setattr("wsi_assets.engine.file_index.parts_of", failing)
    assert "cannot be opened" in slide_study("run").err
    assert not is_idle(slide_study)


def test_an_idle_run_is_as_strict(slide_study):
    slide_study("run")
    assert is_idle(slide_study)
    assert "Unusable: main/blank" in slide_study("run", "--strict", code=1).err


def test_a_snapshot_follows_links_and_ends_at_a_circle(tmp_path):
    (slides := tmp_path / "slides").mkdir()
    (archive := tmp_path / "archive").mkdir()
    (slides / "older").symlink_to(archive)
    (archive / "back").symlink_to(slides)
    (archive / os.fsdecode(b"\xff.svs")).write_bytes(b"one")
    snapshot = Snapshot(passed_over=[])
    snapshot.add([slides, tmp_path / "absent"])
    assert snapshot.is_current()
    (archive / os.fsdecode(b"\xff.svs")).write_bytes(b"other")
    assert not snapshot.is_current()
