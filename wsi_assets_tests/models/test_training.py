from copy import deepcopy

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from wsi_assets.bags.feature_bag import BagSet
from wsi_assets.models.aggregator import build_model
from wsi_assets.models.training import Adam, draw_epoch, train
from wsi_assets.recipes import ModelRecipe, Training
from wsi_assets_tests.support.studies import draw_bag


def bag_set(folder, seeds, *, budget_bytes=1 << 30, flipped=False):
    for seed in seeds:
        torch.save(draw_bag(seed % 2, seed), folder / f"{seed}.pt")
    labels = np.array([(seed + flipped) % 2 for seed in seeds], float)
    return BagSet([[folder / f"{seed}.pt"] for seed in seeds], labels, budget_bytes=budget_bytes)


def trained(bags, val, **settings):
    torch.manual_seed(0)
    model = build_model(16, ModelRecipe(model="clam_mb", classes=("a", "b"), training=Training(**settings)))
    return model, train(model, bags, val, rng=np.random.default_rng(0), on_epoch=lambda _: None)


def test_early_stopping_waits_then_restores_the_best_epoch(tmp_path):
    val = bag_set(tmp_path, range(20, 26), flipped=True)  # Learning makes these worse.
    model, history = trained(bag_set(tmp_path, range(12)), val, min_epochs=5, patience=2)
    assert (history.kept_epoch, len(history.epochs)) == (0, 7)
    loss = cross_entropy(torch.stack([model.predict(bag) for bag in val]), torch.tensor(val.targets).long())
    assert loss.item() == pytest.approx(history.epochs[0].val_loss)


@pytest.mark.parametrize("settings", [{}, {"recipe": "batched", "batch_bags": 3, "mean_mixing": 1}])
def test_bags_beyond_the_memory_budget_train_the_same_model(tmp_path, settings):
    histories = [
        trained(bag_set(tmp_path, range(8), budget_bytes=budget), bag_set(tmp_path, []), max_epochs=2, **settings)[1]
        for budget in (0, 2000, 1 << 30)
    ]
    assert histories[0] == histories[1] == histories[2]


@pytest.mark.parametrize(("recipe", "pytorchs"), [("paper", torch.optim.Adam), ("tuned", torch.optim.AdamW)])
def test_adam_gives_the_weights_of_pytorchs_class_to_the_last_digit(recipe, pytorchs):
    own = torch.nn.ModuleList([torch.nn.Linear(16, 2), torch.nn.Linear(16, 2)])
    theirs = deepcopy(own)
    adam = Adam(own, Training(recipe=recipe, learning_rate=0.01, weight_decay=0.1))
    expected = pytorchs(theirs.parameters(), lr=0.01, weight_decay=0.1, fused=True)
    for seed, layer in enumerate([0, 0, 1, 0, 1]):  # A layer with no gradient takes no step.
        for layers in (own, theirs):
            layers[layer](draw_bag(0, seed)).square().mean().backward()
        adam.step()
        expected.step()
        expected.zero_grad()
    assert all(map(torch.equal, own.parameters(), theirs.parameters()))


def test_weighted_sampling_evens_the_classes():
    labels = [0] * 1800 + [1] * 200
    drawn = draw_epoch(np.array(labels), np.random.default_rng(0), evenly=True)
    assert np.take(labels, drawn).mean() == pytest.approx(0.5, abs=0.04)
