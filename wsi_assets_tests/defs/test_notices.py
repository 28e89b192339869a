import torch

from wsi_assets.defs.marks import SCAN_SCORE
from wsi_assets.defs.notices import notices
from wsi_assets.operations.opening import open_valid_study
from wsi_assets.operations.status import task_states
from wsi_assets_tests.support.studies import draw_bag


def failing(study):
    live = open_valid_study(study.folder, only_looking=True)
    results = notices(live, SCAN_SCORE, task_states(live, [], live.inboxes))
    return {result.key.name: result.description for result in results if not result.passed}


def test_scores_are_marked_as_outdated_once_another_version_is_deployed(bag_study):
    torch.save(draw_bag(0, 100), bag_study.add_inbox() / "first.pt")
    bag_study.replace("max_epochs = 4", "max_epochs = 1")
    bag_study("run")
    assert failing(bag_study) == {}
    bag_study("deploy", "exp")
    assert "1 score is outdated: first" in failing(bag_study)["current_scores"]
