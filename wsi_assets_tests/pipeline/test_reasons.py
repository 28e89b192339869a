"""What `status` gives as the reason why a task is stale."""

import torch

from wsi_assets.operations.opening import open_live_study
from wsi_assets.operations.status import task_states
from wsi_assets_tests.support.studies import draw_bag


def reasons(study):
    live = open_live_study(study.folder, only_looking=True)
    return {one.why for one in task_states(live, live.plan.tasks, []) if one.task.asset == "fold_checkpoint"} - {""}


def test_a_changed_label_is_not_blamed_on_the_bags(bag_study):
    bag_study.replace("p2,s2,A", "p2,s2,", "labels.csv")
    assert reasons(bag_study) == {"changed: labels or splits"}


def test_a_changed_bag_is_not_blamed_on_the_labels(bag_study):
    torch.save(draw_bag(0, 1000), bag_study / "bags/s2.pt")
    assert reasons(bag_study) == {"changed: bag file"}
