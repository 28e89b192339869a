"""Against the real daemon, as `wsi-assets ui` starts it."""

import time
from collections import Counter

import dagster as dg

from wsi_assets.defs.instance import open_instance
from wsi_assets.slides.pyramids import write_pyramid
from wsi_assets.slides.synthetic import draw_slide
from wsi_assets.store.small_files import read_cache
from wsi_assets.study.loading import load_study
from wsi_assets_tests.cli.test_inboxes import drop_bags
from wsi_assets_tests.support.mirax import write_mrxs
from wsi_assets_tests.support.processes import serving, wait_for


def copy_slowly(source, target):
    for file in sorted(path for path in source.rglob("*") if path.is_file()):
        (copy := target / file.relative_to(source)).parent.mkdir(exist_ok=True)
        content = file.read_bytes()
        with copy.open("wb", buffering=0) as writer:
            for start in range(0, len(content), 150_000):
                writer.write(content[start : start + 150_000])
                time.sleep(1)


def scoring_runs(study):
    with open_instance(load_study(study.folder)) as instance:
        return [run for run in instance.get_runs() if "dagster/sensor_name" in run.tags]


def test_slow_copies_are_scored_exactly_once(slide_study, tmp_path):
    inboxes = {name: slide_study.add_inbox(name, settle_seconds=4) for name in ("bwh_biopsy", "3dhistech")}
    write_pyramid(tmp_path / "bwh_biopsy/core.tiff", draw_slide("sheets", seed=70, tissue_um=(2000, 330)), mpp=0.5)
    write_mrxs(tmp_path / "3dhistech/rescan.mrxs", draw_slide("glands", seed=71, mpp=0.328))
    with serving(slide_study):
        wait_for(lambda: len(read_cache(slide_study / "store/published.json")) == 2)  # The sensors are awake.
        for name, folder in inboxes.items():
            copy_slowly(tmp_path / name, folder)
        wait_for(lambda: slide_study.value("SELECT count(*) FROM scores") == 2)
        wait_for(lambda: all(run.is_success for run in scoring_runs(slide_study)))
        time.sleep(6)  # One more tick of each sensor.
    assert slide_study.sql("SELECT inbox, scan_id, status FROM score_log ORDER BY 1") == [
        ("3dhistech", "rescan", "ok"),
        ("bwh_biopsy", "core", "ok"),
    ]
    assert Counter(run.tags["dagster/sensor_name"] for run in scoring_runs(slide_study)) == Counter(inboxes.keys())


def test_killing_the_daemon_in_a_burst_loses_and_repeats_nothing(bag_study):
    drop_bags(bag_study.add_inbox(), range(100, 300))
    with serving(bag_study):
        wait_for(lambda: len(bag_study.stored("scan_score")) >= 10)
    kept = bag_study.stored("scan_score")
    assert len(kept) < 200
    with serving(bag_study):
        wait_for(lambda: bag_study.value("SELECT count(*) FROM scores") == 200)
        wait_for(lambda: all(run.is_finished for run in scoring_runs(bag_study)))
    assert kept.items() <= bag_study.stored("scan_score").items()
    assert bag_study.value("SELECT count(*) FROM score_log") == 200
    assert [run.status for run in scoring_runs(bag_study)] == [dg.DagsterRunStatus.SUCCESS, dg.DagsterRunStatus.FAILURE]
