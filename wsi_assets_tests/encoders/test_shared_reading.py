from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import patch

import h5py
import numpy as np
import pytest

from wsi_assets.encoders import feeding
from wsi_assets.encoders.running import unload_encoder
from wsi_assets.engine.freshness import Freshness
from wsi_assets.engine.runner import Runner
from wsi_assets.engine.workers import Workers, perform
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.slides import readers
from wsi_assets_tests.support.studies import TINY_ENCODER, StudyFolder, write_slide

STUDY = f"""{TINY_ENCODER}
[encoders.stained]
base = "tiny"
stain = "reinhard"
storage = "float16"
[encoders.wide]
base = "tiny"
patch_px = 512
[cohorts.main]
labels = "labels.csv"
slides = "."
preset = "bwh_biopsy"
encoders = ["tiny", "stained", "wide"]
"""


class InThisProcess(Workers):
    """Its workers do their work at once, where a test can watch."""

    def _submit(self, worker, function, *arguments):
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(function, *arguments)


@pytest.fixture
def study(tiny_weights, tmp_path):
    study = StudyFolder(tmp_path)
    (study / "tiny.safetensors").symlink_to(tiny_weights)
    for seed in range(2):
        write_slide(study / f"s{seed}.tiff", seed=seed)
    (study / "labels.csv").write_text("case_id,slide_id\na,s0\nb,s1\n")
    (study / "study.toml").write_text(STUDY)
    yield study
    unload_encoder()


def make(study):
    """Return the tasks of features, and the assets that failed."""
    tasks, runner = Plan.of(study.folder).tasks, Runner(InThisProcess(), Freshness(), lambda *_: None)
    failed = {task.asset for task, error in runner.make(tasks) if error}
    return [task for task in tasks if task.stage.name == "features"], failed


def stored(task):
    with h5py.File(task.output.path) as file:
        return file["features"][()], dict(file.attrs), task.output.metadata().warnings


def assert_as_alone(tasks):
    for task in tasks:
        together = stored(task)
        perform(replace(task, redo=True))
        np.testing.assert_equal(together, stored(task))


def test_encoders_of_one_tiling_read_each_patch_once_and_store_what_they_would_alone(study):
    with patch.object(feeding, "read_patches", wraps=feeding.read_patches) as read:
        tasks, failed = make(study)
    patches = sum(task.output.summary().patches for task in tasks if task.asset != "features/stained")
    assert (len(tasks), failed) == (6, set())
    assert sum(len(call.args[1]) for call in read.call_args_list) == patches
    assert not list((study / "store/drafts").glob("*.resume"))
    assert_as_alone(tasks)


def test_one_encoders_fault_costs_the_others_nothing(study, monkeypatch):
    monkeypatch.setattr("wsi_assets.engine.workers._BEST_ALONE", set())
    monkeypatch.setattr("wsi_assets.slides.colour.Reinhard.__call__", lambda *_: 1 / 0)
    study.replace('["tiny", "stained", "wide"]', '["plain", "stained"]\n[encoders.plain]\nbase = "tiny"')
    tasks, failed = make(study)
    assert (tasks[0].asset, failed) == ("features/plain", {"features/stained", "slide_map"})  # That map needs them.
    assert_as_alone(tasks[:2])


def test_a_large_slide_is_read_by_processes_which_begin_the_next_before_it_ends(study, monkeypatch):
    monkeypatch.setattr("wsi_assets.machine.cores", lambda: 2)
    monkeypatch.setattr(feeding, "_WORTH_PROCESSES", 5)
    study.replace('["tiny", "stained", "wide"]', '["tiny"]')
    with (
        patch.object(readers, "read_patches") as read_here,
        patch.object(readers, "Feed", wraps=readers.Feed) as feeds,
        patch.object(feeding, "read_ahead", wraps=feeding.read_ahead) as ahead,
    ):
        tasks, failed = make(study)
    assert (failed, read_here.call_count, ahead.call_count, feeds.call_count) == (set(), 0, 1, 2)
    monkeypatch.setattr(feeding, "_WORTH_PROCESSES", 500)
    assert_as_alone(tasks)
