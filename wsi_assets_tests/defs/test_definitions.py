import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import dagster as dg
import polars as pl
import pytest

from wsi_assets.defs.definitions import build_definitions
from wsi_assets.defs.instance import open_instance
from wsi_assets.defs.partitions import add_partitions
from wsi_assets.stages.common import input_checks
from wsi_assets.study.loading import load_study
from wsi_assets_tests.support.studies import make_bag_study


def test_what_run_did_is_materialised_in_dagster(finished_slide_study):
    with open_instance(load_study(finished_slide_study.folder)) as instance:
        assert "main.007" in instance.get_materialized_partitions(dg.AssetKey(["features", "tiny"]))
        assert instance.get_materialized_partitions(dg.AssetKey("fold_checkpoint")) == {"exp|0", "exp|1"}
        metadata = instance.get_latest_materialization_event(dg.AssetKey("metrics")).asset_materialization.metadata
        overlap = dg.AssetCheckKey(dg.AssetKey("experiment_inputs"), "no_patient_overlap")
        assert instance.get_latest_asset_check_evaluation_record(overlap).evaluation.passed
    assert "data:image/png" in metadata["plot"].value


def test_a_new_row_becomes_a_partition_without_a_restart(slide_study):
    sensor = build_definitions(slide_study.folder).resolve_sensor_def("study_partitions")
    slide_study.append("p99,099,glands\n", "labels.csv")
    with open_instance(load_study(slide_study.folder)) as instance:
        sensor(dg.build_sensor_context(instance=instance))
        assert "main.099" in instance.get_dynamic_partitions("slides")


def test_loading_definitions_imports_no_pytorch(finished_slide_study):
    script = (
        "import sys; from wsi_assets.defs.definitions import build_definitions;"
        "build_definitions(sys.argv[1]); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, finished_slide_study.folder]) == b"False\n"


@pytest.mark.parametrize(
    ("check", "change"),
    [
        (input_checks.no_patient_overlap, {"case_id": "p"}),
        (input_checks.one_feature_space, {"provenance": '{"width": 4, "mpp": 0.25}'}),
        (input_checks.no_shared_content, {"fingerprint": "f"}),
        (input_checks.no_empty_bag, {"patches": 0}),
        (input_checks.every_class_trains, {"label": "b"}),
    ],
)
def test_each_blocking_check_can_fail(check, change):
    first = {"fold": 0, "cohort": "c", "slide_id": "1", "case_id": "p", "label": "a", "part": "train"}
    first |= {
        "status": "ok",
        "reason": None,
        "fingerprint": "f",
        "patches": 3,
        "provenance": '{"width": 4, "mpp": 0.5}',
    }
    second = first | {"slide_id": "2", "case_id": "q", "part": "test", "fingerprint": "g"}
    assert check(pl.DataFrame([first, second])) is None
    assert check(pl.DataFrame([first, second | change]))


def test_the_update_job_works_in_a_deployment_with_an_instance_of_its_own(bag_study, tmp_path):
    bag_study.replace("max_epochs = 4", "max_epochs = 2")
    with dg.DagsterInstance.local_temp(str(tmp_path)) as instance:
        job = build_definitions(bag_study.folder).resolve_job_def("update_study")
        assert job.execute_in_process(instance=instance).success
        assert instance.get_materialized_partitions(dg.AssetKey("metrics")) == {"exp"}
    assert bag_study.value("SELECT max(epoch) FROM training_curves") == 1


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
    spec = build_definitions(finished_slide_study.folder).resolve_assets_def("metrics").get_asset_spec()
    columns = {column.name: column.description for column in spec.metadata["dagster/column_schema"].columns}
    assert list(columns) == [name for name, *_ in finished_slide_study.sql("DESCRIBE fold_metrics")]
    assert columns["excluded"] == "unusable slides"


def test_two_runs_can_add_the_same_partitions_at_once(bag_study):
    def add_one_by_one(_):
        with open_instance(load_study(bag_study.folder)) as instance:
            for number in range(60):
                add_partitions(instance, "scans", [str(number)])
            return len(instance.get_dynamic_partitions("scans"))

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(add_one_by_one, range(3))) == [60] * 3


def test_a_study_whose_path_looks_like_a_pattern_keeps_its_settings_and_history(tmp_path):
    study = make_bag_study(tmp_path / "it's [2] *100%41#", patients=12)
    study("run")
    assert study.value("SELECT count(*) FROM fold_metrics WHERE part = 'test'") == 2
    assert "holds a '?'" in study.copy_to(tmp_path / "why?")("run", code=2).err
    with open_instance(load_study(study.copy_to(tmp_path / "copy [3]").folder)) as instance:
        assert not instance.telemetry_enabled
        assert instance.get_materialized_partitions(dg.AssetKey("metrics")) == {"exp"}
