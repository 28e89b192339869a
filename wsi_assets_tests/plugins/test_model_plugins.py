import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from wsi_assets.bags.feature_bag import FeatureBag
from wsi_assets.engine.workers import perform
from wsi_assets.models.aggregator import load_model
from wsi_assets.pipeline.plan.study import Plan, with_needs
from wsi_assets_tests.support.outcomes import COHORT, SURVIVAL, bag_of, experiment, make_outcome_study
from wsi_assets_tests.support.studies import cli

DOCUMENTED = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/python.md").read_text(), re.DOTALL)[
    -1
]
WITH_ATTENTION = """

@wsi_assets.register_model("rightmost")
class Rightmost(MaxPool):
    def attention(self, features, coords):
        return coords[:, 0]
"""


def test_the_documented_aggregator_learns_goes_stale_alone_and_is_needed_to_score(tmp_path, monkeypatch):
    tables = experiment(
        "os", SURVIVAL, "splits = { folds = 1, test = 0.4 }", training="max_epochs = 8, learning_rate = 3e-2"
    )
    study = make_outcome_study(tmp_path / "study", tables.replace('"abmil"', '["max_pool", "mean_pool"]'), patients=60)
    study.replace(COHORT, f'plugins = ["mine.py"]\n{COHORT}')
    (study / "mine.py").write_text(DOCUMENTED)
    study("run")
    assert study.value("SELECT mean FROM headline_metrics WHERE experiment = 'os__max_pool' AND part = 'test'") > 0.6

    model = tmp_path / "model"
    assert "--plugin mine.py" in study("export", "--experiment", "os__max_pool", model).err
    assert not any(str(tmp_path) in path.read_text() for path in model.glob("*.json"))
    before = {task.artifact.key for task in Plan.of(study.folder).tasks}
    monkeypatch.setattr("wsi_assets.plugins.finding._IMPORTED", {})  # As a new process would start.
    monkeypatch.chdir(study.folder)
    refused = cli(*(score := ["score", study / "bags/s1a.pt", "--model", model]))
    assert (refused.code, "never loads code by itself" in refused.err) == (2, True)
    assert "risk_percentile" in cli(*score, "--plugin", study / "mine.py").out

    study.replace("amax", "mean", "mine.py")
    assert "plug-in" in study("status").out
    stale = {task.subject for task in Plan.of(study.folder).tasks if task.artifact.key not in before}
    assert stale == {"os__max_pool", "os__max_pool/0"}


def test_a_plug_in_gets_micrometres_and_draws_its_attention(slide_study):
    (slide_study / "mine.py").write_text(DOCUMENTED + WITH_ATTENTION)
    slide_study.replace("[encoders.tiny]", 'plugins = ["mine.py"]\n[encoders.tiny]')
    slide_study.append('model = "rightmost"')
    slide_study("run")
    out = slide_study / "map"
    assert (
        "shows attention"
        in slide_study("heatmap", "001", "--experiment", "exp", "--show", "attention", "--out", out).err
    )
    top, bottom = ([int(path.name.split("_")[2]) for path in (out / end).glob("01_*")] for end in ("top", "bottom"))
    assert top > bottom != []


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("dim=0", "dim=0, keepdim=True", r"shaped \[1, 2\] from forward"),
        ("features, coords", "features", "fails in forward"),
        ("feature_dim, outputs):", "):", "cannot be built"),
        ("amax(dim=0)", "amax(dim=0).detach()", "nothing to train"),
        ('"max_pool"', '"abmil"', "is a built-in model"),
    ],
)
def test_a_faulty_aggregator_gets_one_message_before_any_work(tmp_path, old, new, words):
    study = make_outcome_study(tmp_path, experiment("exp", 'target = "sex"\n', model="max_pool"), patients=12)
    study.replace(COHORT, f'plugins = ["mine.py"]\n{COHORT}')
    (study / "mine.py").write_text(DOCUMENTED.replace(old, new))
    assert re.search(words, study("run", code=2).err)
    assert not study.stored()


def test_a_model_that_trained_without_coordinates_is_never_given_any(tmp_path):
    shifted = DOCUMENTED.replace("amax(dim=0)", "amax(dim=0) + (0 if coords is None else coords.sum(dim=0))")
    study = make_outcome_study(tmp_path, experiment("exp", 'target = "sex"\n', model="max_pool"), patients=12)
    study.replace(COHORT, f'plugins = ["mine.py"]\n{COHORT}')
    (study / "mine.py").write_text(shifted)
    plan = Plan.of(study.folder)
    fold = next(task for task in plan.tasks if task.stage.name == "fold_checkpoint")
    for task in with_needs([fold]):
        perform(task)
    checkpoint, plugin = fold.output.path, plan.experiment("exp").recipe.plugin
    model, features = load_model(checkpoint, plugin), bag_of(0)
    coords = torch.tensor([[0.0, 128.0]]).expand(len(features), 2)
    assert (model.prediction(features, coords) == model.prediction(features)).all()
    assert not model.misses_coords(FeatureBag(features))
    model.recipe = replace(model.recipe, without_coords=False)
    assert model.prediction(features, coords)[1] > 0.99
    assert model.misses_coords(FeatureBag(features))
