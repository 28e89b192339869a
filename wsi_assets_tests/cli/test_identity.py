"""A file is known by its content, and by nothing else."""

import json
import shutil

import h5py
import numpy as np
import pytest
import tifffile
import torch

from wsi_assets.digests import sample_hash
from wsi_assets.operations.opening import open_live_study
from wsi_assets.slides.synthetic import draw_slide
from wsi_assets_tests.cli.test_faults import ALL_PROBABILITIES
from wsi_assets_tests.support.studies import StudyFolder, write_slide


def write_sparse_slide(path, seed):
    """An uncompressed TIFF with one small field, which lies between the places that a sample reads."""
    pixels = np.full((4096, 4096, 3), 255, np.uint8)
    field = draw_slide(("glands", "sheets")[seed % 2], seed=seed, tissue_um=(450, 240), margin_um=0)[:512, :1024]
    pixels[: len(field), 512 : 512 + field.shape[1]] = field
    tifffile.imwrite(path, pixels, tile=(256, 256), resolution=(20_000, 20_000), resolutionunit="CENTIMETER")
    return path


def test_large_scans_that_differ_only_between_samples_get_their_own_scores(slide_study):
    inbox = slide_study.add_inbox()
    scans = [write_sparse_slide(inbox / f"{seed}.tiff", seed) for seed in range(2)]
    assert len({sample_hash([scan]) for scan in scans}) == 1
    slide_study("run")
    write_sparse_slide(scans[0], 2)
    slide_study("run")
    distinct = "SELECT count(DISTINCT fingerprint), count(DISTINCT confidence) FROM score_log WHERE status = 'ok'"
    assert slide_study.sql(distinct) == [(3, 3)]


def test_a_look_reads_a_new_slide_in_full_only_if_another_resembles_it_and_a_known_one_not_at_all(
    tmp_path, monkeypatch
):
    study = StudyFolder(tmp_path)
    (study / "labels.csv").write_text("case_id,slide_id\np,a\nq,b\nr,c\n")
    (study / "study.toml").write_text('cohorts.c = { labels = "labels.csv", slides = "." }')
    shutil.copy(write_sparse_slide(study / "a.tiff", 0), study / "b.tiff")
    write_sparse_slide(study / "c.tiff", 1)
    assert "identical content: a = b." in study("status").err
    live = open_live_study(study.folder)
    live.check()
    live.remember()
    opened_files = []
    monkeypatch.setattr("wsi_assets.engine.file_index.sample_hash", opened_files.append)
    monkeypatch.setattr("wsi_assets.engine.file_index.cached_full_hash", opened_files.append)
    study("status")
    assert opened_files == []


def test_weights_that_differ_between_samples_are_stale(slide_study):
    weights = slide_study / "large.pt"
    slide_study.replace("tiny.safetensors", weights.name)
    keys = []
    for value in (0, 1):
        weights.write_bytes(bytes(100_000) + bytes([value]) + bytes(8 << 20))
        tasks = open_live_study(slide_study.folder).plan.tasks
        keys.append((sample_hash([weights]), {task.artifact.key for task in tasks if task.asset == "features/tiny"}))
    assert keys[0][0] == keys[1][0]
    assert keys[0][1].isdisjoint(keys[1][1])


def test_another_folder_lends_no_bags_and_a_moved_one_costs_nothing(bag_study):
    first = bag_study.sql(ALL_PROBABILITIES)
    bag_study.replace('"bags"', '"bgas"')
    assert "bgas does not exist" in bag_study("status", code=2).err
    shutil.copytree(bag_study / "bags", bag_study / "bgas", ignore=shutil.ignore_patterns("s4?.pt"))
    bag_study("run")
    assert bag_study.value("SELECT count(*) FROM slides WHERE status = 'missing'") == 8
    bag_study.replace('"bgas"', '"moved"')
    (bag_study / "bags").rename(bag_study / "moved")
    assert "Nothing to do" in bag_study("run").err
    assert bag_study.sql(ALL_PROBABILITIES) == first


def test_pictures_and_comparisons_that_waited_for_the_share_are_made_when_it_is_back(slide_study):
    write_slide(slide_study.add_inbox(more='rescan_of = "main"') / "002.tiff", seed=60)
    shutil.rmtree(slide_study / "store/features")
    shutil.rmtree(slide_study / "store/report")
    away = shutil.move(slide_study / "slides/002.tiff", slide_study / "away.tiff")
    slide_study("run", "incoming")
    assert slide_study.sql("SELECT kind FROM warnings WHERE cohort = 'incoming'") == [("scan_not_compared",)]
    shutil.move(away, slide_study / "slides/002.tiff")
    slide_study("run", "--redo", "features")
    (slide_study / "slides").rename(slide_study / "share")
    slide_study("run", "--redo", "report")
    assert slide_study.sql("FROM heatmaps") == []
    (slide_study / "share").rename(slide_study / "slides")
    slide_study("run")
    assert slide_study.value("SELECT count(*) FROM heatmaps") > 0
    before = slide_study.value("SELECT first_confidence FROM rescan_agreement")
    write_slide(slide_study / "slides/002.tiff", "sheets", seed=61)
    slide_study("run", "incoming")
    assert slide_study.value("SELECT first_confidence FROM rescan_agreement") != before
    assert slide_study.value("SELECT count(*) FROM score_log") == 1


def test_mpp_counts_where_nothing_is_resampled(slide_study):
    slide_study.append('[cohorts.raw]\nlabels = "labels.csv"\nslides = "slides"\nresample = false\n')
    keys = []
    for mpp in (0.5, 0.6):
        slide_study.append(f"[tiling]\nmpp = {mpp}\n") if not keys else slide_study.replace("mpp = 0.5", "mpp = 0.6")
        tasks = open_live_study(slide_study.folder).plan.tasks_of(["raw"])
        keys.append({task.artifact.key for task in tasks if task.asset == "patch_bag"})
    assert keys[0].isdisjoint(keys[1])


def test_a_scans_heatmap_follows_its_inboxs_mask(slide_study):
    write_slide(slide_study.add_inbox(more="mask = { min_tissue_mm2 = 5 }") / "core.tiff", seed=60)
    slide_study("run")
    assert "no_tissue" in slide_study("heatmap", "core", "--experiment", "exp", "--overlap", "0", code=1).err


def test_features_record_their_arithmetic_and_a_model_only_warns_of_another(slide_study):
    stored = slide_study.value("SELECT path FROM artifacts WHERE subject = '001' AND asset = 'features/tiny'")
    with h5py.File(shutil.copy(slide_study / stored, slide_study.add_inbox() / "other.h5"), "r+") as file:
        provenance = json.loads(file.attrs["provenance"])
        assert provenance["arithmetic"] == ("float16" if torch.cuda.is_available() else "float32")
        file.attrs["provenance"] = json.dumps(provenance | {"arithmetic": "int8", "precision": "fast"})
    with h5py.File(shutil.copy(slide_study / stored, slide_study / "inbox/incoming/tuned.h5"), "r+") as file:
        file.attrs["provenance"] = json.dumps(provenance | {"weights_hash": "0" * 32})
    slide_study("run")
    assert slide_study.sql("SELECT status, arithmetic FROM scores ORDER BY scan_id") == [
        ("ok", "int8"),
        ("unsupported", None),
    ]
    assert "int8" in slide_study.value("SELECT message FROM warnings WHERE kind = 'scan_arithmetic'")


@pytest.mark.parametrize("suffix", ["fold_0.safetensors", "trust.json", "model.json"])
def test_a_model_folder_with_one_byte_changed_is_refused(bag_study, tmp_path, suffix):
    bag_study("export", "--experiment", "exp", tmp_path / "model")
    content = (file := tmp_path / "model" / suffix).read_bytes()
    file.write_bytes(content.replace(b'"A"', b'"C"') if suffix == "model.json" else content[:-1] + b" ")
    refused = bag_study("score", bag_study / "bags/s0.pt", "--model", tmp_path / "model", code=2)
    assert f"{suffix} is not as it was saved" in refused.err
