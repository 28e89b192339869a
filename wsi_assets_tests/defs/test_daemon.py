"""Against the real daemon, as `wsi-assets ui` starts it."""

import dagster as dg
import psutil

from wsi_assets.defs.instance import open_instance
from wsi_assets.study.loading import load_study
from wsi_assets_tests.cli.test_inboxes import drop_bags
from wsi_assets_tests.defs.test_warm_scoring import recorded_scores
from wsi_assets_tests.support.processes import serving, wait_for


def scoring_runs(study):
    with open_instance(load_study(study.folder)) as instance:
        return [run for run in instance.get_runs() if "dagster/sensor_name" in run.tags]


def warm_scorers(study):
    commands = ((process, process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"]))
    return [process for process, own in commands if {"wsi_assets.defs.warm_scoring", str(study.folder)} <= set(own)]


def test_killing_the_daemon_in_a_burst_loses_and_repeats_nothing(bag_study):
    drop_bags(bag_study.add_inbox(), range(100, 160))
    with serving(bag_study):
        wait_for(lambda: len(bag_study.stored("scan_score")) >= 3)
    kept = bag_study.stored("scan_score")
    assert len(kept) < 60
    with serving(bag_study, stop=True):
        wait_for(lambda: bag_study.value("SELECT count(*) FROM scores") == 60)
        wait_for(lambda: len(recorded_scores(bag_study)) >= 60, every=2)
        wait_for(lambda: all(run.is_finished for run in scoring_runs(bag_study)))
        wait_for(lambda: any("60 scans" in page.read_text() for page in bag_study.folder.glob("reports/*/inbox-*")))
        assert len(warm_scorers(bag_study)) == 1
    wait_for(lambda: not warm_scorers(bag_study), seconds=60)
    assert kept.items() <= bag_study.stored("scan_score").items()
    assert bag_study.value("SELECT count(*) FROM score_log") == 60
    assert sorted(recorded_scores(bag_study)) == sorted(key for (key,) in bag_study.sql("SELECT key FROM score_log"))
    assert [run.status for run in scoring_runs(bag_study)] == [dg.DagsterRunStatus.SUCCESS, dg.DagsterRunStatus.FAILURE]
