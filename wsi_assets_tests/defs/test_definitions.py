import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import dagster as dg
import polars as pl
import pytest

import wsi_assets
from wsi_assets.defs.definitions import build_definitions, definitions_of
from wsi_assets.defs.instance import OwnStudy, open_instance
from wsi_assets.defs.metadata import shown_fields
from wsi_assets.defs.recording import Recorder, report_new
from wsi_assets.defs.resources import StudyResource
from wsi_assets.operations.opening import open_live_study
from wsi_assets.operations.updating import Outcome
from wsi_assets.pipeline.experiment import experiment_inputs as input_checks
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.study.loading import load_study
from wsi_assets_tests.cli.test_inboxes import drop_bags
from wsi_assets_tests.support.host import check_of, tick
from wsi_assets_tests.support.studies import make_bag_study, write_slide


def test_what_run_did_is_materialised_in_dagster(finished_slide_study):
    with open_instance(load_study(finished_slide_study.folder)) as instance:
        assert "main.007" in instance.get_materialized_partitions(dg.AssetKey(["features", "tiny"]))
        assert instance.get_materialized_partitions(dg.AssetKey("fold_checkpoint")) == {"exp|0", "exp|1"}
        metadata = instance.get_latest_materialization_event(dg.AssetKey("metrics")).asset_materialization.metadata
        overlap = dg.AssetCheckKey(dg.AssetKey("experiment_inputs"), "no_patient_overlap")
        assert instance.get_latest_asset_check_evaluation_record(overlap).evaluation.passed
    assert "data:image/png" in metadata["plot"].value


def test_the_sensor_says_what_is_to_make_and_when_to_reload_and_repeats_no_event(slide_study):
    sensor = build_definitions(slide_study.folder).resolve_sensor_def("study_partitions")
    slide_study.replace("max_epochs = 2", "max_epochs = 3")
    slide_study.add_inbox()
    with open_instance(load_study(slide_study.folder)) as instance:
        said = sensor(dg.build_sensor_context(instance=instance)).skip_message
        newest = instance.event_log_storage.get_maximum_record_id()
        sensor(dg.build_sensor_context(instance=instance))
        assert instance.event_log_storage.get_maximum_record_id() == newest
    assert "Reload definitions, since the study has gained or lost incoming, scan_score." in said
    assert "To make: 2 fold_checkpoint, 1 metrics" in said


def test_our_own_sensor_compares_again_only_once_the_study_or_dagsters_record_has_changed(bag_study, monkeypatch):
    def compares():
        context = dg.build_sensor_context(instance=instance, cursor=cursors[-1])
        with patch("wsi_assets.defs.recording.report_new", wraps=report_new) as reported:
            sensor(context)
        cursors.append(context.cursor)
        return reported.called

    monkeypatch.setattr("wsi_assets.defs.sensors._REST", 0)
    sensor = definitions_of(OwnStudy(folder=str(bag_study.folder))).resolve_sensor_def("study_partitions")
    cursors = [None]
    with open_instance(load_study(bag_study.folder)) as instance:
        assert [compares(), compares()] == [True, False]
        instance.wipe_assets([dg.AssetKey("metrics")])
        assert [compares(), compares(), compares()] == [True, True, False]  # Its own events are news once.
        assert instance.get_materialized_partitions(dg.AssetKey("metrics")) == {"exp"}
        bag_study.replace("max_epochs = 4", "max_epochs = 3")
        assert [compares(), compares(), compares()] == [True, True, False]
        assert not check_of(instance, "metrics", "up_to_date").passed


@pytest.mark.parametrize(
    ("setting", "patient"),
    [("external = ['main']\nsplits = {", "p0"), ("splits = { test_where = \"slide_id = 'blank'\",", "1 patient: p0")],
)
def test_every_way_to_put_a_patient_on_both_sides_fails_the_check(slide_study, setting, patient):
    slide_study.replace('splits = { scheme = "kfold",', setting)
    with open_instance(load_study(slide_study.folder)) as instance:
        with pytest.raises(dg.Failure, match=patient):
            tick(build_definitions(slide_study.folder), "study_partitions", instance)
        result = check_of(instance, "experiment_inputs", "no_patient_overlap")
    assert (result.passed, result.description.startswith("exp: "), patient in result.description) == (False, True, True)


def test_inputs_that_fail_a_check_stop_their_run_and_are_never_recorded_as_made(bag_study):
    bag_study.replace("[experiments.exp]", "[experiments.exp]\nknn = true")
    for number in range(2, 48, 2):
        shutil.copy(bag_study / "bags/s0.pt", bag_study / f"bags/s{number}.pt")
    definitions = build_definitions(bag_study.folder)
    job = definitions.resolve_implicit_global_asset_job_def()
    with open_instance(load_study(bag_study.folder)) as instance:
        instance.wipe_assets([inputs := dg.AssetKey("experiment_inputs")])
        job.execute_in_process(None, instance, "main", asset_selection=[dg.AssetKey("cohort_manifest")])
        both = [inputs, dg.AssetKey("knn_metrics")]
        result = job.execute_in_process(None, instance, "exp", raise_on_error=False, asset_selection=both)
        definitions.resolve_sensor_def("study_partitions")(dg.build_sensor_context(instance=instance))
        assert [instance.get_materialized_partitions(key) for key in both] == [set(), set()]
    failed = {one.check_name for one in result.get_asset_check_evaluations() if not one.passed}
    assert (result.success, failed - {"up_to_date"}) == (False, {"no_shared_content"})
    assert not bag_study.stored("knn_metrics")


def test_the_update_job_redoes_what_run_redo_would(bag_study):
    before, job = bag_study.stored(), build_definitions(bag_study.folder).resolve_job_def("update_study")
    config = {"ops": {"make_what_is_stale": {"config": {"redo": "fold_checkpoint", "names": ["exp/1"]}}}}
    with open_instance(load_study(bag_study.folder)) as instance:
        assert job.execute_in_process(config, instance).success
    assert bag_study.stages_made_since(before) == ["fold_checkpoint"]
    assert "exp/1" in bag_study.value("SELECT detail FROM audit_log WHERE action = 'redo'")


def test_a_run_that_has_nothing_to_make_leaves_the_database_alone(bag_study):
    before = (bag_study / "results.duckdb").stat().st_mtime_ns
    with open_instance(load_study(bag_study.folder)) as instance:
        job = build_definitions(bag_study.folder).resolve_job_def("train_folds")
        assert job.execute_in_process(instance=instance, partition_key="exp|0").success
    assert (bag_study / "results.duckdb").stat().st_mtime_ns == before


def test_a_summary_is_shown_in_its_order_rounded_and_without_what_is_absent():
    summary = {"status": "ok", "predicted": None, "risk": 0.123456, "interval": [1234.56, 2345.67], "doubts": {}}
    assert list(shown_fields(summary).items()) == [("risk", 0.123), ("interval", "1235.0, 2346.0"), ("status", "ok")]
    assert list(shown_fields({"status": "no_tissue", "reason": "Blank.", "risk": None})) == ["status", "reason"]


@pytest.mark.parametrize(
    ("check", "change"),
    [
        (input_checks.no_patient_overlap, {"case_id": "p"}),
        (input_checks.one_feature_space, {"provenance": '{"width": 4, "mpp": 0.25}'}),
        (input_checks.no_shared_content, {"content": "f"}),
        (input_checks.no_empty_bag, {"patches": 0}),
        (input_checks.every_class_trains, {"label": "b"}),
    ],
)
def test_each_blocking_check_can_fail(check, change):
    first = {"fold": 0, "cohort": "c", "slide_id": "1", "case_id": "p", "label": "a", "part": "train"}
    first |= {
        "status": "ok",
        "reason": None,
        "content": "f",
        "patches": 3,
        "provenance": '{"width": 4, "mpp": 0.5}',
    }
    second = first | {"slide_id": "2", "case_id": "q", "part": "test", "content": "g"}
    assert check(pl.DataFrame([first, second])) is None
    assert check(pl.DataFrame([first, second | change]))


def test_the_update_job_retrains_in_a_hosts_instance_and_the_checks_follow_the_deployment(bag_study):
    def after_a_look(asset, check):
        tick(definitions, "study_partitions", instance)
        return check_of(instance, asset, check)

    drop_bags(bag_study.add_inbox(), [100])
    bag_study.replace("max_epochs = 4", "max_epochs = 2")
    definitions = build_definitions(bag_study.folder)
    with dg.DagsterInstance.ephemeral() as instance:
        assert definitions.resolve_job_def("update_study").execute_in_process(instance=instance).success
        assert instance.get_materialized_partitions(dg.AssetKey("metrics")) == {"exp"}
        assert bag_study.value("SELECT max(epoch) FROM training_curves") == 1
        assert check_of(instance, "scan_score", "current_scores").passed
        bag_study.replace("max_epochs = 2", "max_epochs = 1")  # An edit does not make the waiting training look live.
        assert "incoming stays at version 1" in after_a_look("deployed_model", "is_live").description
        bag_study.replace("max_epochs = 1", "max_epochs = 2")
        bag_study("deploy", "exp")
        assert "1 score is outdated: n100" in after_a_look("scan_score", "current_scores").description


def test_a_backfill_job_redoes_a_lost_artefact(slide_study):
    shutil.rmtree(
        (slide_study / slide_study.value("SELECT path FROM artifacts WHERE subject = '007' AND asset LIKE 'f%'")).parent
    )
    before = slide_study.stored()
    with open_instance(load_study(slide_study.folder)) as instance:
        job = build_definitions(slide_study.folder).resolve_job_def("encode_tiny")
        job.execute_in_process(instance=instance, partition_key="main.007")
    assert slide_study.stages_made_since(before) == ["features"]


def test_an_asset_lists_the_columns_of_its_table(finished_slide_study):
    spec = (
        build_definitions(finished_slide_study.folder)
        .resolve_assets_def("metrics")
        .get_asset_spec(dg.AssetKey("metrics"))
    )
    columns = {column.name: column.description for column in spec.metadata["dagster/column_schema"].columns}
    assert list(columns) == [name for name, *_ in finished_slide_study.sql("DESCRIBE all_metrics")]
    assert columns["excluded"] == "unusable slides"


def test_two_runs_can_add_the_same_partitions_at_once(bag_study):
    def add_one_by_one(_):
        with open_instance(load_study(bag_study.folder)) as instance:
            recorder = Recorder(StudyResource(folder=str(bag_study.folder)), instance, study)
            for number in range(20):
                assert not list(recorder.news(Outcome("scan_score", str(number), OSError())))
            return len(instance.get_dynamic_partitions("wsi_assets_scans"))

    study = open_live_study(bag_study.folder)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(add_one_by_one, range(3))) == [20] * 3


def test_a_study_whose_path_looks_like_a_pattern_keeps_its_settings_and_history(tmp_path):
    study = make_bag_study(tmp_path / "it's [2] *100%41#", patients=12)
    study("run")
    assert study.value("SELECT count(*) FROM fold_metrics WHERE part = 'test'") == 2
    assert "holds a '?'" in study.copy_to(tmp_path / "why?")("run", code=2).err
    with open_instance(load_study(study.copy_to(tmp_path / "copy [3]").folder)) as instance:
        assert not instance.telemetry_enabled
        assert instance.get_materialized_partitions(dg.AssetKey("metrics")) == {"exp"}


def test_a_slide_that_is_cut_in_two_ways_counts_once(slide_study):
    slide_study.replace("input_px = 64", "input_px = 64\npatch_px = 128")
    write_slide(slide_study / "slides/099.tiff", seed=99)
    slide_study.append("p99,099,glands\n", "labels.csv")
    assert len(Plan.of(slide_study.folder).tasks_of_partition("patch_bag", "main.099")) == 2
    with open_instance(load_study(slide_study.folder)) as instance:
        said = tick(build_definitions(slide_study.folder), "study_partitions", instance).skip_message
        rows = check_of(instance, "patch_bag", "up_to_date").metadata["to make"].records
    assert "To make: 1 tissue_mask, 16 patch_bag" in said  # The 15 that had a file, and the new one.
    assert sum(row.data["tasks"] for row in rows) == 16


def test_a_run_works_when_dagsters_history_cannot_be_written(bag_study, caplog):
    shutil.rmtree(bag_study / "dagster_home")
    bag_study.replace("max_epochs = 4", "max_epochs = 2")
    for spoilt in (bag_study / "dagster_home", bag_study / "dagster_home/dagster.yaml"):
        spoilt.parent.mkdir(exist_ok=True)
        spoilt.write_text("words")
        caplog.clear()
        bag_study("run")
        assert bag_study.value("SELECT max(epoch) FROM training_curves") == 1
        assert "history was not written" in caplog.text
        spoilt.unlink()
    bag_study("run")
    with open_instance(load_study(bag_study.folder)) as instance:
        assert instance.get_materialized_partitions(dg.AssetKey("metrics")) == {"exp"}
        assert instance.get_runs() == []


def test_the_settings_of_an_earlier_release_still_open(bag_study):
    named = "instance_class: {module: wsi_assets.defs.corrected_instance, class: CorrectedInstance}\n"
    bag_study.append(named, "dagster_home/dagster.yaml")
    with open_instance(load_study(bag_study.folder)) as instance:
        assert type(instance) is dg.DagsterInstance
        assert instance.get_materialized_partitions(dg.AssetKey("metrics")) == {"exp"}


@pytest.mark.quick
def test_dagsters_private_modules_are_named_in_two_files():
    source = Path(wsi_assets.__file__).parent
    naming = {
        path.name
        for path in source.rglob("*.py")
        if re.search(r"dagster\._|dagster_(shared|webserver|graphql)", path.read_text())
    }
    assert naming == {"location.py", "ui.py"}


def test_no_check_of_scans_passes_while_they_wait_for_a_first_model(tmp_path):
    study = make_bag_study(tmp_path)
    drop_bags(study.add_inbox(), [100])
    with open_instance(load_study(study.folder)) as instance:
        tick(build_definitions(study.folder), "study_partitions", instance)
        assert [check_of(instance, "scan_score", name) for name in ("usable_scans", "current_scores")] == [None, None]
        waiting = check_of(instance, "scan_score", "up_to_date")
    assert (waiting.passed, "1 scan waits for a model" in waiting.description) == (False, True)
