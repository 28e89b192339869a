from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import expit, logsumexp, softmax

from wsi_assets.models.aggregator import build_model, load_model, save_model
from wsi_assets.models.clam import instance_loss
from wsi_assets.recipes import ClamSettings, ModelRecipe


def clam(model="clam_mb", classes=3, width=12, **settings):
    torch.manual_seed(0)
    network = build_model(width, ModelRecipe(model=model, classes=tuple("abc"[:classes]), **settings))
    for parameter in network.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return network.eval()


def loss_from_the_paper(model, bag, label):
    weights = {name: value.double().numpy() for name, value in model.state_dict().items()}

    def layer(name, x):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    h = np.maximum(layer("embedding", bag.double().numpy()), 0)
    a, b = np.split(layer("gates", h), 2, axis=1)
    scores = layer("scores", np.tanh(a) * expit(b))
    classes = range(len(model.recipe.classes))
    branch = [scores[:, c if model.recipe.model == "clam_mb" else 0] for c in classes]
    logits = np.array([layer("classifier", softmax(branch[c]) @ h)[c] for c in classes])
    bag_loss = logsumexp(logits) - logits[label]
    count = min(8, len(bag) // 2)
    if count == 0:
        return bag_loss

    def svm(c, patch, target):
        s = layer("instance_classifiers", h[patch])[2 * c : 2 * c + 2]
        return logsumexp([(j != target) + s[j] - s[target] for j in (0, 1)])

    order = np.argsort(branch[label])
    terms = [np.mean([svm(label, i, 1) for i in order[-count:]] + [svm(label, i, 0) for i in order[:count]])]
    if model.recipe.subtyping:
        terms += [np.mean([svm(c, i, 0) for i in np.argsort(branch[c])[-count:]]) for c in classes if c != label]
    return 0.7 * bag_loss + 0.3 * np.mean(terms)


@pytest.mark.parametrize("name", ["clam_mb", "clam_sb"])
@pytest.mark.parametrize("subtyping", [True, False])
@pytest.mark.parametrize("patches", [1, 2, 7, 40])
def test_the_loss_follows_the_papers_equations(name, subtyping, patches):
    model, bag = clam(name, subtyping=subtyping), torch.randn(patches, 12)
    for label in range(3):
        assert model.loss(bag[None], [None], np.array([label])).item() == pytest.approx(
            loss_from_the_paper(model, bag, label), abs=1e-5
        )


@pytest.mark.parametrize(
    ("scores", "sign", "loss"), [((0, 0), 1, 1.313262), ((2, -1), -1, 0.126928), ((2, -1), 1, 4.01815)]
)
def test_smooth_svm_check_values(scores, sign, loss):
    assert instance_loss(torch.tensor(scores).float(), torch.tensor(sign), margin=1) == pytest.approx(loss, abs=1e-6)


@pytest.mark.parametrize(("name", "classes", "count"), [("clam_sb", 2, 790_791), ("clam_mb", 3, 792_844)])
def test_parameter_counts_equal_the_authors(name, classes, count):
    assert sum(parameter.numel() for parameter in clam(name, classes, width=1024).parameters()) == count


def test_without_clustering_the_loss_is_plain_cross_entropy():
    model, bag = clam(clam=replace(ClamSettings(), clustering=False)), torch.randn(30, 12)
    assert model.loss(bag[None], [None], np.array([1])).item() == pytest.approx(-model(bag).log_softmax(0)[1].item())


@pytest.mark.parametrize("patches", [400, 5000])
def test_dropout_keeps_the_mean_and_drops_its_share(patches):
    dropped = clam().train().drop(torch.ones(patches, 512), times=2)
    assert len(dropped.unique(dim=0)) >= 400
    assert dropped.mean() == pytest.approx(1, abs=0.01)
    assert (dropped > 0).float().mean() == pytest.approx(0.75**2, abs=0.01)


def test_a_checkpoint_comes_back_whole(tmp_path):
    model, bag = clam(clam=ClamSettings(size="big")), torch.randn(5, 12)
    save_model(model, tmp_path / "model.safetensors")
    loaded = load_model(tmp_path / "model.safetensors")
    assert loaded.recipe == model.recipe
    assert loaded.prediction(bag) == pytest.approx(model.prediction(bag), abs=1e-5)
