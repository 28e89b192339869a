"""The warm scorer and its sensor, one step at a time. `test_ui.py` has them as processes."""

import sys
from unittest.mock import patch

import dagster as dg
import fsspec
import pytest
import torch

from wsi_assets import build_definitions
from wsi_assets.defs.definitions import definitions_of
from wsi_assets.defs.instance import OwnStudy, open_instance, prepare_to_serve
from wsi_assets.defs.warm_scoring import WarmProcess, WarmScorer
from wsi_assets.digests import stat_signature
from wsi_assets.engine import records
from wsi_assets.engine.records import Record
from wsi_assets.operations import updating
from wsi_assets.operations.opening import open_for_scoring
from wsi_assets.operations.publishing import publish_scans, publish_scores
from wsi_assets.serving.live_study import InboxWatcher
from wsi_assets.study.loading import load_study
from wsi_assets_tests.cli.test_inboxes import drop_bags
from wsi_assets_tests.support.processes import wait_for
from wsi_assets_tests.support.studies import draw_bag

SCAN_SCORE = dg.AssetKey("scan_score")
SETTINGS = "case_pattern = '^n1\\d'\nrescore = true"
TABLES = ("score_log", "score_log_probabilities", "warnings", "inbox_metrics", "audit_log")


def recorded_scores(study):
    """Return the score's key for each of Dagster's materialisations, oldest first."""
    with open_instance(load_study(study.folder)) as instance:
        records = instance.fetch_materializations(SCAN_SCORE, 1000, ascending=True).records
    return [record.asset_materialization.tags["dagster/data_version"].partition(".")[0] for record in records]


def definitions_for(study, is_own_ui):
    return definitions_of(OwnStudy(folder=str(study.folder))) if is_own_ui else build_definitions(study.folder)


class Desk:
    def __init__(self, study, instance):
        self.study, self.instance, self.watcher = study, instance, InboxWatcher(study.folder, "incoming")
        self.scorer = WarmScorer(self.watcher, "incoming", "incoming", instance, updating.Workers())
        self.watcher.study()  # As the process does when it starts, which begins the watch.

    def work(self):
        self.watcher.has_news()
        self.scorer.work(self.watcher.study())

    def tick(self, sensor="incoming", *, keeps_warm=True):
        definition = definitions_for(self.study, keeps_warm).resolve_sensor_def(sensor)
        with patch.object(WarmProcess, "keep_running", return_value=True):
            return definition(dg.build_sensor_context(instance=self.instance, sensor_name=sensor))

    def tables(self):
        return {name: self.study.sql(f"FROM {name} ORDER BY ALL") for name in TABLES}


@pytest.fixture
def desk(bag_study):
    bag_study.add_inbox(more=SETTINGS)
    open_for_scoring(bag_study.folder).remember()  # That gives the inbox its model.
    with open_instance(load_study(bag_study.folder)) as instance:
        yield Desk(bag_study, instance)


@pytest.fixture(scope="module")
def retrained(finished_bag_study, tmp_path_factory):
    study = finished_bag_study.copy_to(tmp_path_factory.mktemp("retrained") / "study")
    study.add_inbox(more=SETTINGS)
    study.replace("max_epochs = 4", "max_epochs = 1")
    study("run")
    return study


@pytest.fixture
def desk_before_deploying(retrained, tmp_path):
    study = retrained.copy_to(tmp_path / "study")
    with open_instance(load_study(study.folder)) as instance:
        yield Desk(study, instance)


def test_after_a_kill_at_any_moment_a_scan_has_one_score_and_no_run_is_left_open(desk, tmp_path):
    """A copy of the study is what a kill would leave. One is taken at each step and at each write of a record."""

    def copying(function):
        def between_copies(*arguments):
            copies.append(desk.study.copy_to(tmp_path / str(len(copies))))
            return function(*arguments)

        return between_copies

    copies = []
    drop_bags(desk.study / "inbox/incoming", [100])
    with (
        patch.object(records, "sync", copying(records.sync)),
        patch.multiple(
            updating, score_scan=copying(updating.score_scan), publish_scans=copying(updating.publish_scans)
        ),
    ):
        desk.work()
    first = [len(Record(copy / "store", "scores").entries()) for copy in copies].index(1)
    assert first > 0
    # Before the score, with it in one copy of its record, with it in both, and before it is published.
    for study in (*copies[first - 1 : first + 2], copies[-1]):
        prepare_to_serve(load_study(study.folder), "unused")
        with open_instance(load_study(study.folder)) as instance:
            after = Desk(study, instance)
            after.tick()
            after.work()
            assert all(run.is_finished for run in instance.get_runs())
        assert [(key,) for key in recorded_scores(study)] == study.sql("SELECT key FROM score_log") != []
        assert study.sql("SELECT scan_id FROM score_log") == [("n100",)]


def test_rows_that_are_added_one_by_one_are_those_of_a_whole_publication(desk):
    inbox = desk.study / "inbox/incoming"
    drop_bags(inbox, [100])
    desk.work()
    with patch("wsi_assets.operations.publishing.record_tables", side_effect=AssertionError("It went through all.")):
        drop_bags(inbox, [101, 300])
        (inbox / "it's.pt").write_bytes(b"cut")
        desk.work()
        assert desk.tick().skip_message == "3 scans are scored. Unusable: it's."
        torch.save(draw_bag(1, 107), inbox / "draft")
        (inbox / "draft").rename(inbox / "it's.pt")
        desk.work()
    added = desk.tables()
    assert (len(added["score_log"]), len(added["warnings"]) > 0) == (5, True)
    publish_scores(desk.study.folder)
    assert desk.tables() == added
    runs = desk.instance.get_runs(dg.RunsFilter(job_name="score_inbox"))
    assert [run.status for run in runs] == [dg.DagsterRunStatus.SUCCESS] * 3


def test_the_sensor_points_out_a_write_in_place_and_renews_the_metrics(desk):
    desk.study.append('labels = "truth.csv"\n')
    (desk.study / "truth.csv").write_text("scan_id,label\nn100,A\nn101,B\n")
    drop_bags(inbox := desk.study / "inbox/incoming", [100])
    desk.work()
    drop_bags(inbox, [101])
    desk.work()
    torch.save(draw_bag(1, 107), inbox / "n100.pt")
    assert desk.tick().skip_message == "1 scan is scored. Being copied: n100."
    assert desk.study.sql("SELECT slides, accuracy FROM inbox_metrics") == [(2, 1)]
    desk.work()
    desk.tick()
    assert desk.study.sql("SELECT slides, accuracy FROM inbox_metrics") == [(2, 0.5)]
    published = stat_signature([desk.study / "results.duckdb"])
    desk.tick()
    assert stat_signature([desk.study / "results.duckdb"]) == published


def test_each_score_is_materialised_once_through_a_kill_a_deployment_and_a_rollback(desk_before_deploying):
    desk, study = desk_before_deploying, desk_before_deploying.study
    drop_bags(study / "inbox/incoming", [100])
    with patch("wsi_assets.defs.recording.Recorder.news", side_effect=SystemError("Killed before Dagster heard.")):
        desk.work()
    assert recorded_scores(study) == []
    study("deploy", "exp")
    desk.tick()
    desk.work()
    keys = [key for (key,) in study.sql("SELECT key FROM score_log ORDER BY model_version")]
    assert (len(keys), recorded_scores(study)) == (2, keys)
    study("deploy", "exp", "--version", "1")
    for _ in range(2):
        desk.tick("study_partitions")
    assert recorded_scores(study) == keys
    (shown,) = desk.instance.fetch_observations(SCAN_SCORE, 10).records
    assert shown.asset_observation.metadata["model"].value == "exp, version 1"


def test_a_deployment_in_a_burst_ends_the_run_and_the_next_scores_the_rest(desk_before_deploying):
    def deploy_after_the_first(*arguments):
        publish_scans(*arguments)
        desk.study("deploy", "exp")

    desk = desk_before_deploying
    desk.study.replace("rescore = true", "")
    drop_bags(desk.study / "inbox/incoming", [100, 101, 102])
    with patch.multiple(updating, _LOOK_AGAIN_S=0, _WORK_PER_LOOK=0, publish_scans=deploy_after_the_first):
        desk.work()
    desk.work()
    versions = desk.study.sql("SELECT scan_id, model_version FROM score_log ORDER BY 1")
    assert (versions, len(recorded_scores(desk.study))) == ([("n100", 1), ("n101", 2), ("n102", 2)], 3)


def test_what_the_sensor_finds_in_a_bucket_reaches_the_scorer(desk, tmp_path):
    desk.study.replace('"inbox/incoming"', f'"memory://{tmp_path.name}/incoming"')
    with fsspec.open(f"memory://{tmp_path.name}/incoming/n100.pt", "wb") as file:
        torch.save(draw_bag(0, 100), file)
    assert desk.tick().skip_message == "0 scans are scored. Being copied: n100."
    with patch.object(WarmScorer, "_run") as run:  # A worker could not see this process's memory.
        desk.work()
    run.assert_called_once()


@pytest.mark.parametrize(("keeps_warm", "setting"), [(False, ""), (True, "keep_warm = false\n")])
def test_without_a_warm_scorer_the_sensor_launches_a_run(desk, keeps_warm, setting):
    desk.study.append(setting)
    drop_bags(desk.study / "inbox/incoming", [100])
    request = desk.tick(keeps_warm=keeps_warm)
    job = definitions_for(desk.study, keeps_warm).resolve_job_def("score_inbox")
    assert job.execute_in_process(instance=desk.instance, tags=request.tags).success
    assert recorded_scores(desk.study) == [desk.study.value("SELECT key FROM scores")]


def test_a_scorer_that_crashes_at_once_is_not_started_again_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    process = WarmProcess(tmp_path, "incoming")
    assert process.keep_running("incoming")
    wait_for(lambda: not process.keep_running("incoming"), seconds=20)
