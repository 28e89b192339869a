import numpy as np
import pytest
import torch

from wsi_assets.models.aggregator import build_model, load_model, save_model
from wsi_assets.models.catalog import MODELS
from wsi_assets.models.training import train
from wsi_assets.recipes import ModelRecipe
from wsi_assets_tests.models.test_training import bag_set
from wsi_assets_tests.support.studies import draw_bag


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mil", lambda patches: patches[patches[:, 1].argmax()]),
        ("mmil", lambda patches: patches[patches.max(axis=1).argmax()]),
        ("sl", lambda patches: patches.mean(axis=0)),
    ],
)
def test_how_a_slide_follows_from_its_patches(name, expected):
    torch.manual_seed(0)
    model, bag = build_model(16, ModelRecipe(model=name, classes=("a", "b"))).eval(), torch.randn(30, 16) * 5
    patches = np.array([model.prediction(patch[None]) for patch in bag])
    assert model.prediction(bag) == pytest.approx(expected(patches), abs=1e-5)


@pytest.mark.parametrize("recipe", ["paper", "tuned", "batched"])
@pytest.mark.parametrize("name", sorted(MODELS.keys() - {"nagcn", "covariates_only", "transmil", "transformer"}))
@pytest.mark.slow
def test_every_model_learns_and_comes_back_from_disk(tmp_path, name, recipe):
    torch.manual_seed(0)
    epochs = 15 if recipe == "batched" else 6  # An epoch of so few bags is only four batches.
    settings = MODELS[name].training(
        {"recipe": recipe, "max_epochs": epochs, "hidden_width": 128, "learning_rate": 2e-3}
    )
    model = build_model(16, ModelRecipe(model=name, classes=("a", "b"), training=settings))
    train(
        model, bag_set(tmp_path, range(20)), bag_set(tmp_path, range(20, 26)), rng=np.random.default_rng(0), on_epoch=id
    )
    save_model(model, tmp_path / "model.safetensors")
    loaded = load_model(tmp_path / "model.safetensors")
    assert np.mean([loaded.prediction(draw_bag(seed % 2, seed)).argmax() == seed % 2 for seed in range(50, 70)]) >= 0.9
    assert loaded.explain(draw_bag(0, 1)).values.shape == (2, 7)
