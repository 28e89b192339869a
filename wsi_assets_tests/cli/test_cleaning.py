"""`clean` frees what can be made again, and nothing else."""

import json
import shutil

from wsi_assets_tests.cli.test_faults import ALL_PROBABILITIES, small_disk  # noqa: F401


def test_the_features_of_archived_slides_outlast_a_rename_an_empty_mount_and_their_cohort(slide_study):
    square = {"type": "Polygon", "coordinates": [[[160, 160], [860, 160], [860, 660], [160, 660], [160, 160]]]}
    (slide_study / "outlines").mkdir()
    (slide_study / "outlines/002.geojson").write_text(json.dumps([{"geometry": square}]))
    slide_study.replace('slides = "slides"', 'slides = "slides"\noutlines = "outlines"')
    slide_study("run")
    results, features = slide_study.sql(ALL_PROBABILITIES), slide_study.stored("features")
    shutil.rmtree(slide_study / "slides")
    (slide_study / "outlines/002.geojson").unlink()
    slide_study.replace("main", "renamed")
    slide_study("clean", "--yes")
    assert "All its outlines are unreachable" in slide_study("run").err
    assert slide_study.sql(ALL_PROBABILITIES) == results
    (slide_study / "study.toml").write_text("")
    slide_study("clean", "--yes")
    assert slide_study.stored("features") == features
    assert not slide_study.stored("fold_checkpoint")


def test_a_dropped_sweep_is_freed_unless_a_model_scored_or_was_deployed_by_hand(bag_study):
    kept = (bag_study / "study.toml").read_text()
    bag_study.append(
        '[experiments.s]\ncohort = "main"\nmodel = "mean_pool"\nsplits.folds = 1\nlabel_fraction = [0.5, 0.7, 1]\n'
    )
    bag_study("run")
    bag_study("deploy", "s__f50")
    bag_study("score", bag_study / "bags/s0.pt", "--experiment", "s__f70")
    (bag_study / "study.toml").write_text(kept)
    bag_study("clean", "--yes", "--reason", "The sweep is over")
    assert bag_study.sql("SELECT experiment FROM model_versions") == [("s__f50",)]
    kept = (json.loads(file.read_bytes()) for file in bag_study.folder.glob("store/models/*/model.json"))
    assert sorted(model["experiment"] for model in kept) == ["s__f50", "s__f70"]
    assert bag_study.value("SELECT reason FROM audit_log WHERE action = 'clean'") == "The sweep is over"


def test_clean_frees_a_full_disk(finished_bag_study, small_disk):  # noqa: F811
    study = finished_bag_study.copy_to(small_disk / "study")
    study.replace("max_epochs = 4", "max_epochs = 3")
    (small_disk / "filler").write_bytes(bytes(shutil.disk_usage(small_disk).free))
    study("clean", "--yes")
    assert shutil.disk_usage(small_disk).free > 1_000_000


def test_weights_and_checkpoints_are_stored_once(finished_slide_study):
    files = list(finished_slide_study.folder.glob("store/**/*.safetensors"))
    assert len({file.stat().st_ino for file in files}) == len({file.read_bytes() for file in files}) < len(files)
