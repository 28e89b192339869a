import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch.nn.functional import scaled_dot_product_attention

from wsi_assets.bags.feature_bag import BagSet, FeatureBag
from wsi_assets.models.aggregator import build_model
from wsi_assets.models.catalog import MODELS
from wsi_assets.models.training import train
from wsi_assets.models.whole_bag import nystrom_attention
from wsi_assets.recipes import ModelRecipe

NAMES = ["transmil", "transformer", "dsmil"]


def network(name, **training):
    torch.manual_seed(0)
    settings = MODELS[name].training({"hidden_width": 32, **training})
    return build_model(8, ModelRecipe(model=name, classes=("a", "b"), training=settings))


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """Every other bag has a focus in its first two rows, and no bag's mean tells which."""
    folder, generator = tmp_path_factory.mktemp("planted"), torch.Generator().manual_seed(0)
    for number in range(160):
        bag = torch.randn(30, 8, generator=generator)
        bag[:2, :3] += 4 * (number % 2)
        torch.save(bag - bag.mean(dim=0) + torch.randn(8, generator=generator) / 4, folder / f"{number}.pt")
    return [
        BagSet([[folder / f"{number}.pt"] for number in own], np.array(own, float) % 2, budget_bytes=1 << 20)
        for own in (range(80), range(0), range(80, 160))
    ]


@pytest.mark.parametrize("name", [*NAMES, "mean_pool"])
def test_a_planted_focus_is_found_and_mean_pool_misses_it(planted, name):
    training, val, test = planted
    model = network(name, hidden_width=256) if name == "dsmil" else network(name, learning_rate=5e-3)
    train(model, training, val, rng=np.random.default_rng(0), on_epoch=id)
    auc = roc_auc_score(test.targets, [model.prediction(bag.features, bag.coords_um)[1] for bag in test])
    assert auc < 0.7 if name == "mean_pool" else auc > 0.9
    if name != "mean_pool":
        highest = [model.explain(test[at].features).values[1].argmax().item() for at in range(1, 80, 2)]
        assert np.mean(np.less(highest, 2)) > 0.7


@pytest.mark.parametrize("placed", [True, False])
@pytest.mark.parametrize("patches", [1, 7, 300])
@pytest.mark.parametrize("name", NAMES)
def test_the_order_of_a_files_rows_changes_nothing(name, patches, placed):
    model, order = network(name).eval(), torch.randperm(patches)
    coords = torch.stack([torch.arange(patches) % 5, torch.arange(patches) // 5], dim=1) * 128.0
    bag = FeatureBag(torch.randn(patches, 8), coords if placed else None)
    shuffled = bag.rows(order)
    assert model.prediction(shuffled.features, shuffled.coords_um) == pytest.approx(
        model.prediction(bag.features, bag.coords_um), abs=1e-5
    )
    first, second = (model.explain(own.features, own.coords_um).values for own in (bag, shuffled))
    assert first[:, order].allclose(second, atol=1e-4)


def test_nystroms_landmarks_approximate_full_attention():
    torch.manual_seed(0)
    query, key, value = (torch.randn(1, 2, 50, 8).repeat_interleave(20, dim=2) for _ in range(3))
    exact = scaled_dot_product_attention(query, key, value)
    assert (nystrom_attention(query, key, value, rows=None) - exact).norm() < 0.2 * exact.norm()
