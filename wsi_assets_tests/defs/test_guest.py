"""Our definitions merged into a host that has its own assets, partitions, resources and executor."""

import shutil
import sys

import dagster as dg
import h5py
import pytest

import wsi_assets
from wsi_assets_tests.cli.test_inboxes import drop_bags
from wsi_assets_tests.support.host import check_of, materialise, tick

THEIR_SLIDES = dg.DynamicPartitionsDefinition(name="slides")
TABLE = {"table": "predictions"}
SECOND = '[experiments.second]\ncohort = "main"\nmodel = "mean_pool"\nsplits = { scheme = "kfold", folds = 2 }\n'


@dg.asset(partitions_def=THEIR_SLIDES)
def make(runner: dg.ResourceParam[str]) -> str:
    return runner


def hosted(*ours, assets=()):
    theirs = dg.Definitions(assets=[make, *assets], resources={"runner": "theirs"}, executor=dg.multiprocess_executor)
    merged = dg.Definitions.merge(theirs, *ours)
    dg.Definitions.validate_loadable(merged)
    return merged


@pytest.fixture
def instance():
    with dg.DagsterInstance.ephemeral(settings={"telemetry": {"enabled": False}}) as instance:
        yield instance


def test_two_studies_join_a_host_and_touch_only_what_is_theirs(bag_study, slide_study_apart, instance):
    names = ("slides", "experiments", "folds", "cohorts", "scans")
    for name in names:
        instance.add_dynamic_partitions(name, ["theirs"])
    definitions = hosted(
        wsi_assets.build_definitions(bag_study.folder),
        wsi_assets.build_definitions(slide_study_apart.folder, prefix="lung", pool="a100"),
    )
    for sensor in ("study_partitions", "lung_study_partitions"):
        assert tick(definitions, sensor, instance).skip_message == "Everything is up to date."
    assert [instance.get_dynamic_partitions(name) for name in names] == [["theirs"]] * len(names)
    assert definitions.executor is dg.multiprocess_executor
    masks = instance.get_materialized_partitions(dg.AssetKey(["lung", "tissue_mask"]))
    assert (len(masks), "main.absent" in masks) == (15, False)
    assert instance.get_materialized_partitions(dg.AssetKey("metrics")) == {"exp"}
    assert definitions.resolve_assets_def(dg.AssetKey(["lung", "features", "tiny"])).op.pool == "a100"
    assert definitions.resolve_job_def("lung_update_study").execute_in_process(instance=instance).success
    assert not materialise(definitions, instance, ["lung/tissue_mask"], "main.001").get_step_failure_events()
    instance.add_dynamic_partitions("wsi_assets_lung_slides", ["main.absent"])
    assert not materialise(definitions, instance, ["lung/tissue_mask"], "main.absent", raise_on_error=False).success
    assert instance.get_materialized_partitions(dg.AssetKey(["lung", "tissue_mask"])) == masks


@pytest.fixture
def slide_study_apart(finished_slide_study, tmp_path):
    return finished_slide_study.copy_to(tmp_path / "slides")


def test_their_assets_follow_ours_in_one_run_and_load_tables_and_features(slide_study, instance):
    study = wsi_assets.StudyResource(folder=str(slide_study.folder))

    @dg.asset(partitions_def=study.partitions_def("experiments"), ins={"rows": dg.AssetIn("metrics", metadata=TABLE)})
    def tested(rows, wsi_assets_study: wsi_assets.StudyResource):
        assert "predictions" in wsi_assets_study.results().tables()
        return sorted(rows.filter(part="test")["slide_id"])

    @dg.asset(
        partitions_def=study.partitions_def("slides"),
        ins={"bags": dg.AssetIn(["features", "tiny"])},
        backfill_policy=dg.BackfillPolicy.single_run(),
    )
    def widths(bags) -> None:
        loaded.append(bags)

    loaded, definitions = [], hosted(wsi_assets.build_definitions(slide_study.folder), assets=[tested, widths])
    tick(definitions, "study_partitions", instance)
    result = materialise(definitions, instance, ["experiment_inputs", "metrics", "tested"], "exp")
    assert result.output_for_node("tested") == [f"{number:03}" for number in range(12)]
    materialise(definitions, instance, ["features/tiny", "widths"], "main.000", "main.002")
    materialise(definitions, instance, ["widths"], "main.001")
    stored = slide_study.value("SELECT path FROM artifacts WHERE asset = 'features/tiny' AND subject = '001'")
    with h5py.File(slide_study / stored) as file:
        assert (loaded[0]["main.001"].features == file["features"][()]).all()
        assert (loaded[1].coords == file["coords"][()]).all()
    assert list(loaded[0]) == ["main.000", "main.001", "main.002"]
    made = len(instance.fetch_materializations(dg.AssetKey(["features", "tiny"]), 100).records)
    tick(definitions, "study_partitions", instance)
    assert len(instance.fetch_materializations(dg.AssetKey(["features", "tiny"]), 100).records) == made == 15 + 3


def test_a_check_that_never_ran_has_no_result(bag_study, instance):
    shutil.rmtree(bag_study / "store")
    tick(wsi_assets.build_definitions(bag_study.folder), "study_partitions", instance)
    for asset, check in [("experiment_inputs", "no_empty_bag"), ("cohort_manifest", "usable_slides")]:
        assert check_of(instance, asset, check) is None
    assert not check_of(instance, "metrics", "up_to_date").passed


def test_one_experiments_pass_does_not_hide_anothers_leak(bag_study, instance):
    bag_study.append(SECOND)
    definitions = wsi_assets.build_definitions(bag_study.folder)
    tick(definitions, "study_partitions", instance)
    assert check_of(instance, "experiment_inputs", "no_patient_overlap").passed
    bag_study.replace("[experiments.exp]", "[experiments.exp]\nexternal = ['main']")
    with pytest.raises(dg.Failure, match="p0"):
        tick(definitions, "study_partitions", instance)
    assert not check_of(instance, "experiment_inputs", "no_patient_overlap").passed
    result = materialise(definitions, instance, ["experiment_inputs"], "second", raise_on_error=False)
    assert {one.check_name: one.passed for one in result.get_asset_check_evaluations()} == {
        "up_to_date": False,
        "no_patient_overlap": False,
    }


def test_a_sensor_only_requests_a_run_even_while_a_training_key_is_misspelt(bag_study, instance):
    inbox = bag_study.add_inbox()
    bag_study("run")
    bag_study.replace("max_epochs", "max_epoch")
    drop_bags(inbox, [100])
    definitions, published = wsi_assets.build_definitions(bag_study.folder), (bag_study / "results.duckdb").stat()
    with pytest.raises(dg.Failure, match="max_epochs"):
        tick(definitions, "study_partitions", instance)
    request = tick(definitions, "incoming", instance)
    assert ((bag_study / "results.duckdb").stat().st_mtime_ns, instance.get_runs()) == (published.st_mtime_ns, [])
    assert definitions.resolve_job_def("score_inbox").execute_in_process(instance=instance, tags=request.tags).success
    assert bag_study.sql("SELECT scan_id, predicted FROM scores") == [("n100", "A")]
    assert tick(definitions, "incoming", instance).skip_message == "1 scan is scored."
    bag_study.replace("settle_seconds", "settle_second")
    with pytest.raises(dg.Failure):
        tick(definitions, "incoming", instance)


def test_each_inbox_has_a_sensor_whatever_its_name_and_cursor(bag_study, instance):
    for name in ("a-b", "a_b", "study_partitions", "input"):
        bag_study.add_inbox(name)
    definitions = hosted(wsi_assets.build_definitions(bag_study.folder))
    of_inbox = {
        sensor.name: sensor.description.partition("inbox ")[2].partition(",")[0] for sensor in definitions.sensors
    }
    assert of_inbox == {
        "study_partitions": "",
        "a_b": "a_b",
        "a_b_": "a-b",
        "study_partitions_": "study_partitions",
        "input_inbox": "input",
    }
    for cursor in ("typed", "7", "[]", '{"rests_until": "soon"}', '{"rests_until": 1e99}'):
        assert tick(definitions, "study_partitions", instance, cursor).skip_message == "Everything is up to date."
        assert tick(definitions, "a_b", instance, cursor).skip_message == "0 scans are scored."


def test_a_few_lines_of_yaml_put_a_study_into_a_dg_project(bag_study, tmp_path, monkeypatch):
    (defs := tmp_path / "src/their_project/defs/lung").mkdir(parents=True)
    (defs / "defs.yaml").write_text("type: wsi_assets.StudyComponent\nattributes:\n  folder: study\n  prefix: lung\n")
    (defs.parent / "__init__.py").touch()
    project = '[tool.dg]\ndirectory_type = "project"\n[tool.dg.project]\nroot_module = "their_project"\n'
    (tmp_path / "pyproject.toml").write_text(project)
    monkeypatch.setattr(sys, "path", [str(tmp_path / "src"), *sys.path])
    definitions = dg.load_from_defs_folder(path_within_project=defs)
    assert dg.AssetKey(["lung", "metrics"]) in definitions.resolve_all_asset_keys()
    assert definitions.resolve_sensor_def("lung_study_partitions")
