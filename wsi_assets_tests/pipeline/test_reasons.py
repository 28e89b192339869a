"""What `status` gives as the reason why a task is stale."""

import torch

from wsi_assets.operations.opening import open_live_study
from wsi_assets.operations.status import due_tasks, task_states
from wsi_assets_tests.support.studies import draw_bag, write_slide


def reasons(study):
    live = open_live_study(study.folder, only_looking=True)
    return {one.why for one in task_states(live, live.plan.tasks, []) if one.task.asset == "fold_checkpoint"} - {""}


def test_a_changed_label_is_not_blamed_on_the_bags(bag_study):
    bag_study.replace("p2,s2,A", "p2,s2,", "labels.csv")
    assert reasons(bag_study) == {"changed: labels or splits"}


def test_a_changed_bag_is_not_blamed_on_the_labels(bag_study):
    torch.save(draw_bag(0, 1000), bag_study / "bags/s2.pt")
    assert reasons(bag_study) == {"changed: bag file"}


def test_a_slide_that_is_cut_in_two_ways_has_one_reason_and_counts_once(slide_study):
    slide_study.replace("input_px = 64", "input_px = 64\npatch_px = 128")
    slide_study.replace('slides = "slides"', 'slides = "slides"\nencoders = ["tiny"]')
    (slide_study / "labels.csv").write_text("case_id,slide_id\np7,007\n")
    (slide_study / "study.toml").write_text((slide_study / "study.toml").read_text().partition("[experiments")[0])
    slide_study("run")
    write_slide(slide_study / "slides/007.tiff", seed=99)
    live = open_live_study(slide_study.folder, only_looking=True)
    due = [one for one in due_tasks(task_states(live, live.plan.tasks, [])) if one.asset == "patch_bag"]
    assert [(one.why, len(one.tasks)) for one in due] == [("changed: tissue_mask", 1)]
    assert "1 tissue_mask, 1 patch_bag" in slide_study("run").err
