"""Whole studies on a real MinIO server. The same study on disk gives the expected values."""

import shutil
from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest
import torch

from wsi_assets import open_study
from wsi_assets.errors import UnreachableError
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.slides.synthetic import draw_slide
from wsi_assets_tests.support.mirax import write_mrxs
from wsi_assets_tests.support.studies import StudyFolder, draw_bag, make_bag_study

PROBABILITIES = "SELECT fold, slide_id, part, class, probability FROM probabilities ORDER BY ALL"
SLIDES = "SELECT slide_id, status, patches FROM slides ORDER BY ALL"


def in_bucket(minio, finished, name, folder):
    """Return a study that has not run, whose folder `name` is in the bucket."""
    leave = shutil.ignore_patterns(name, "store", "dagster_home", "reports", "results.duckdb")
    study = StudyFolder(shutil.copytree(finished.folder, folder, ignore=leave))
    minio.upload(finished / name, f"{minio.bucket}/{name}")
    study.replace(f'= "{name}"', f'= "s3://{minio.bucket}/{name}"')
    return study


def with_scratch(study, size):
    study.append(f'[compute]\nscratch = "scratch"\nscratch_gb = {size / 1e9}\n')


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.glob("*/copies/*/files/*"))


def test_slides_outlast_a_small_scratch_and_a_server_that_stops(minio, finished_slide_study, tmp_path):
    study = in_bucket(minio, finished_slide_study, "slides", tmp_path / "study")
    sizes = {path.name: path.stat().st_size for path in (finished_slide_study / "slides").iterdir()}
    with_scratch(study, limit := int(2.5 * max(sizes.values())))
    assert sum(sizes.values()) > 3 * limit

    minio.before_download = lambda name: name.endswith("005.tiff") and minio.stop()
    stopped = study("run", code=1)
    assert "A download failed" in stopped.err
    assert study.sql("SELECT slide_id, status FROM slides WHERE status IS NOT NULL ORDER BY 1") == [
        *((f"00{number}", "ok") for number in range(5)),
        ("absent", "missing"),
    ]
    assert len(study.stored("features")) == 5
    assert "cannot be listed" in study("status").err

    minio.start()
    del minio.downloads[f"{minio.bucket}/slides/005.tiff"]
    fullest, for_the_report = [], Counter()

    def watch(name):
        fullest.append(bytes_in(study / "scratch"))
        for_the_report[name] += bool(study.stored("metrics"))

    minio.before_download = watch
    study("run")
    for query in (PROBABILITIES, SLIDES):
        assert study.sql(query) == finished_slide_study.sql(query)
    assert minio.downloads - for_the_report == {f"{minio.bucket}/slides/{name}": 1 for name in sizes}
    assert for_the_report.total() <= study.value("SELECT count(*) FROM heatmaps") > 0
    assert 0 < max(*fullest, bytes_in(study / "scratch")) <= limit
    assert study.value("SELECT path FROM slides WHERE slide_id = '007'") == f"s3://{minio.bucket}/slides/007.tiff"

    minio.downloads.clear()
    shutil.rmtree(study / "scratch")
    assert "Nothing to do" in study("run").err
    assert not minio.downloads

    minio.files.rm(f"{minio.bucket}/slides/007.tiff")
    study.replace("p7,007,sheets\n", "", "labels.csv")
    features = study.stored("features")
    study("clean", "--yes")
    assert study.stored("features") == features


def test_bags_train_as_from_disk_and_a_changed_object_is_seen(minio, finished_bag_study, tmp_path):
    study = in_bucket(minio, finished_bag_study, "bags", tmp_path / "study")
    with_scratch(study, 10_000)
    assert "48 files together" in study("run", code=1).err
    study.replace("scratch_gb = 1e-05", "scratch_gb = 1")
    study("run")
    assert study.sql(PROBABILITIES) == finished_bag_study.sql(PROBABILITIES)
    assert Counter(minio.downloads.values()) == {1: 48}

    torch.save(other := draw_bag(1, 20), tmp_path / "s0.pt")
    assert (tmp_path / "s0.pt").stat().st_size == (finished_bag_study / "bags/s0.pt").stat().st_size
    minio.files.put(str(tmp_path / "s0.pt"), f"{minio.bucket}/bags/s0.pt")
    assert "stale" in study("status").out
    assert np.array_equal(open_study(study.folder).bag("main", "s0").features, other.numpy())

    assert f"s3://{minio.bucket}/bags/s1.pt" in study("forget", "p1", "--reason", "No consent.", "--yes").out
    staged = {path.name for path in study.folder.glob("scratch/*/copies/*/files/*")}
    assert staged == {f"s{number}.pt" for number in range(48) if number != 1}


def test_a_dask_worker_fetches_each_slide_for_itself_once(minio, finished_slide_study, tmp_path):
    distributed = pytest.importorskip("distributed")
    study = in_bucket(minio, finished_slide_study, "slides", tmp_path / "study")
    (study / "labels.csv").write_text("case_id,slide_id\np0,000\np1,001\np2,002\n")
    study.replace("[cohorts.main]", '[cohorts.main]\nencoders = ["tiny"]')
    (study / "study.toml").write_text((study / "study.toml").read_text().partition("[experiments")[0])
    with_scratch(study, 1.5 * (finished_slide_study / "slides/000.tiff").stat().st_size)
    on_loopback = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=2, processes=False, **on_loopback) as cluster,
        patch("wsi_assets.engine.runner.stream", side_effect=AssertionError("The run fetched a slide itself.")),
    ):
        study.append(f'scheduler = "{cluster.scheduler_address}"\n')
        study("run")
    assert study.sql(SLIDES) == finished_slide_study.sql(SLIDES)[:3]
    assert len(study.stored("features")) == 3
    assert Counter(minio.downloads.values()) == {1: 3}


def test_an_inbox_waits_for_an_mrxs_and_says_when_it_cannot_be_listed(minio, slide_study, tmp_path):
    write_mrxs(tmp_path / "scans/über 1.mrxs", draw_slide("glands", seed=1, mpp=0.328, tissue_um=(400, 300)))
    shutil.copytree(tmp_path / "scans", slide_study.add_inbox("on_disk"), dirs_exist_ok=True)
    slide_study.add_inbox("remote")
    slide_study.replace('"inbox/remote"', f'"s3://{minio.bucket}/in"')
    minio.upload(tmp_path / "scans", f"{minio.bucket}/in")
    minio.files.mv(last := minio.files.glob(f"{minio.bucket}/in/*/Data*.dat")[-1], f"{minio.bucket}/aside")
    slide_study("run")
    assert slide_study.sql("SELECT inbox FROM scores") == [("on_disk",)]

    minio.files.mv(f"{minio.bucket}/aside", last)
    slide_study("run")
    scores = "SELECT scan_id, status, predicted, confidence FROM scores WHERE inbox = ?"
    ((scan_id, status, *_),) = slide_study.sql(scores, "on_disk")
    assert (scan_id, status) == ("über 1", "ok")
    assert slide_study.sql(scores, "remote") == slide_study.sql(scores, "on_disk")
    assert minio.downloads[last] == 1

    minio.files.rm(minio.bucket, recursive=True)
    assert f"remote: s3://{minio.bucket}/in cannot be listed" in slide_study("run", code=1).err
    assert slide_study.value("SELECT count(*) FROM scores") == 2


def test_forget_finds_a_scan_whose_name_went_to_another_patient(minio, bag_study, tmp_path):
    study, names = bag_study, ("together", "file_first", "row_first", "corrected")

    def upload(seed, *scans):
        for offset, name in enumerate(scans):
            torch.save(draw_bag(0, seed + offset), tmp_path / "scan.pt")
            minio.files.pipe(f"{minio.bucket}/in/{name}.pt", (tmp_path / "scan.pt").read_bytes())

    def rows(*patients):
        lines = (f"{name},{patient},A\n" for name, patient in zip(names, patients, strict=True))
        (study / "inbox.csv").write_text("".join(["slide_id,case_id,label\n", *lines]))

    study.add_inbox(more='labels = "inbox.csv"')
    study.replace('"inbox/incoming"', f'"s3://{minio.bucket}/in"')
    upload(100, *names)
    rows("old", "old", "old", "old")
    study("run")
    upload(200, "together", "file_first")
    rows("new", "old", "new", "new")
    study("run")
    assert study.sql("SELECT case_id FROM score_log WHERE scan_id = 'together' ORDER BY scored_at") == [
        ("old",),
        ("new",),
    ]
    upload(300, "row_first")
    rows("new", "new", "new", "new")
    study("run")
    scores = study.sql("FROM scores ORDER BY ALL")
    assert study.value("SELECT count(*) FROM score_log") == 7
    assert "s3://" not in study("forget", "old", "--reason", "No consent.", "--yes").out
    assert study.sql("SELECT scan_id, case_id FROM score_log ORDER BY 1") == [(name, "new") for name in sorted(names)]
    assert study.sql("FROM scores ORDER BY ALL") == scores


def test_a_failed_listing_calls_no_slide_missing(minio, tmp_path, monkeypatch):
    study = in_bucket(minio, make_bag_study(tmp_path / "disk", patients=4), "bags", tmp_path / "study")
    study.append("p9,never_made,A,site0\n", "labels.csv")
    plan = Plan.of(study.folder)
    assert len(plan.cohort("main").located) == 4
    plan.files.save()

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    assert [one.reachable for one in Plan.of(study.folder).cohort("main").located.values()] == [False] * 4
    study.append("p10,added_since,A,site0\n", "labels.csv")
    with pytest.raises(UnreachableError, match="cannot be listed"):
        _ = Plan.of(study.folder).cohort("main").located


@pytest.mark.parametrize(
    ("kind", "file", "key", "told"),
    [
        ("features", "bags/s3.pt", "external", "identical content, in different parts"),
        ("slides", "slides/003.tiff", "external", "identical content, in different parts"),
        ("slides", "slides/003.tiff", "site_reference", "copies of held-out slides: renamed"),
    ],
)
def test_a_copy_in_a_bucket_and_its_original_are_never_on_two_sides(
    minio, finished_bag_study, finished_slide_study, tmp_path, kind, file, key, told
):
    study = (finished_bag_study if kind == "features" else finished_slide_study).copy_to(tmp_path / "study")
    (tmp_path / "copies").mkdir()
    shutil.copy(study / file, tmp_path / f"copies/renamed{(study / file).suffix}")
    minio.upload(tmp_path / "copies", f"{minio.bucket}/copies")
    (study / "other.csv").write_text("case_id,slide_id,site\nstranger,renamed,x\nanother,never_made,y\n")
    study.append(f'{key} = ["other"]\n[cohorts.other]\nlabels = "other.csv"\n{kind} = "s3://{minio.bucket}/copies"')
    assert told in study("run", code=2).err
