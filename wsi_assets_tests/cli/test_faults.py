import os
import shutil
import subprocess

import pytest

from wsi_assets.pipeline.plan.study import Plan
from wsi_assets_tests.cli.test_inboxes import drop_bags
from wsi_assets_tests.support.damage import ruin_tile
from wsi_assets_tests.support.processes import running, wait_for
from wsi_assets_tests.support.studies import StudyFolder, make_bag_study

ALL_PROBABILITIES = "SELECT fold, slide_id, class, probability FROM probabilities ORDER BY ALL"


def test_a_run_killed_in_each_stage_resumes_to_the_same_results(new_slide_study, finished_slide_study):
    study = new_slide_study
    tasks = Plan.of(study.folder).tasks
    for stage in ("tissue_mask", "patch_bag", "features", "fold_checkpoint", "metrics", "report"):
        drafts = [study / "store/drafts" / task.artifact.key for task in tasks if task.stage.name == stage]
        with running(study, "run"):
            wait_for(lambda stage=stage, drafts=drafts: any(map(os.path.exists, drafts)) or study.stored(stage))
    kept = study.stored()
    study("run")
    assert kept.items() <= study.stored().items()
    assert study.sql(ALL_PROBABILITIES) == finished_slide_study.sql(ALL_PROBABILITIES)


def test_two_runs_at_once_agree_with_one_and_score_each_waiting_scan_once(tmp_path, finished_bag_study):
    study = make_bag_study(tmp_path / "study")
    drop_bags(study.add_inbox(), range(100, 130))
    assert "30 scans wait for a model of exp" in study("status").err
    with running(study, "run", "incoming") as one, running(study, "run") as other:
        assert (one.wait(), other.wait()) == (0, 0), (tmp_path / "command.log").read_text()
    assert study.sql(ALL_PROBABILITIES) == finished_bag_study.sql(ALL_PROBABILITIES)
    assert study.sql("SELECT count(*), count(DISTINCT scan_id) FROM score_log WHERE status = 'ok'") == [(30, 30)]


def test_a_run_that_is_terminated_says_so_and_publishes_what_is_done(bag_study, tmp_path):
    bag_study.replace("max_epochs = 4", "max_epochs = 100000, min_epochs = 100000")
    with running(bag_study, "run") as process:
        wait_for(lambda: any(path.is_dir() for path in (bag_study / "store/drafts").iterdir()))
        process.terminate()
        assert process.wait(60) == 1
    said = (tmp_path / "command.log").read_text()
    assert ("The run was stopped" in said, "Traceback" in said) == (True, False)
    assert bag_study.sql("SELECT count(*) FROM slides UNION ALL SELECT count(*) FROM predictions") == [(48,), (0,)]


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("Mounting a small disk needs root.")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize("free_bytes", [0, 150_000, 2_500_000])
@pytest.mark.history
def test_a_full_disk_is_named_and_loses_nothing(finished_bag_study, small_disk, free_bytes):
    study = finished_bag_study.copy_to(small_disk / "study")
    before, results = study.stored(), study.sql(ALL_PROBABILITIES)
    study.replace("max_epochs = 4", "max_epochs = 1")
    (small_disk / "filler").write_bytes(bytes(shutil.disk_usage(small_disk).free - free_bytes))
    assert "The disk is full" in study("run", code=1).err
    assert before.items() <= study.stored().items()
    assert study.value("SELECT count(*) FROM slides") == 48
    (small_disk / "filler").unlink()
    study("run")
    assert len(study.sql(ALL_PROBABILITIES)) == len(results)


def test_a_corrupt_tile_costs_one_slide(slide_study):
    ruin_tile(slide_study / "slides/003.tiff", 7)
    assert "Unusable: main/003 (unreadable). It is damaged near" in slide_study("run").err
    assert slide_study.value("SELECT sum(slides) FROM fold_metrics WHERE part = 'test'") == 11


def test_a_moved_study_makes_only_a_deleted_artefact_again(slide_study, tmp_path):
    moved = StudyFolder(shutil.move(slide_study.folder, tmp_path / "else where"))
    shutil.rmtree((moved / moved.value("SELECT min(path) FROM artifacts WHERE asset = 'fold_checkpoint'")).parent)
    before, results = moved.stored(), moved.sql(ALL_PROBABILITIES)
    moved("run")
    assert moved.stages_made_since(before) == ["fold_checkpoint"]
    assert moved.sql(ALL_PROBABILITIES) == results


def test_identical_files_are_a_warning_and_across_a_split_an_error(tmp_path):
    study = make_bag_study(tmp_path, patients=12)
    shutil.copy(study / "bags/s0.pt", study / "bags/copy.pt")
    study.append("p0,copy,A,site0\n", "labels.csv")
    assert "identical content: copy = s0" in study("run", "--dry-run").err
    for number in (2, 4, 6, 8, 10):
        shutil.copy(study / "bags/s0.pt", study / f"bags/s{number}.pt")
    assert "identical content, in different parts" in study("run", code=2).err
    assert not study.stored("fold_checkpoint")
