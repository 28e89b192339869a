import csv
import io
import json

import h5py
import numpy as np
import pytest
import torch
from scipy.special import expit, softmax
from scipy.stats import rankdata

from wsi_assets.errors import StudyError
from wsi_assets.models.clam import read_clam_checkpoint
from wsi_assets_tests.support.designs import planned
from wsi_assets_tests.support.studies import cli, write_slide


def layers(shapes):
    generator = torch.Generator().manual_seed(0)
    return {
        f"{name}.{kind}": torch.randn(shape, generator=generator) / 8
        for name, (outputs, inputs) in shapes.items()
        for kind, shape in (("weight", (outputs, inputs)), ("bias", (outputs,)))
    }


def clam_state(*, classes, branches, index=3, hidden=256, gated=True, width=24):
    attention = {"attention_a.0": (hidden, 512), "attention_b.0": (hidden, 512), "attention_c": (branches, hidden)}
    attention = attention if gated else {"module.0": (hidden, 512), f"module.{index}": (branches, hidden)}
    heads = {f"classifiers.{c}": (1, 512) for c in range(classes)} if branches > 1 else {"classifiers": (classes, 512)}
    instances = {f"instance_classifiers.{c}": (2, 512) for c in range(classes)}
    within = {f"attention_net.{index}.{name}": shape for name, shape in attention.items()}
    return layers({"attention_net.0": (512, width)} | within | heads | instances)


def forward(state, bag, index=3):
    """CLAM's equations, on its own keys. Return the probabilities and the raw attention."""

    def layer(name, x):
        return x @ state[f"{name}.weight"].double().numpy().T + state[f"{name}.bias"].double().numpy()

    h, net = np.maximum(layer("attention_net.0", bag), 0), f"attention_net.{index}"
    if f"{net}.attention_c.bias" in state:
        gated = np.tanh(layer(f"{net}.attention_a.0", h)) * expit(layer(f"{net}.attention_b.0", h))
        scores = layer(f"{net}.attention_c", gated)
    else:
        scores = layer(f"{net}.module.{index}", np.tanh(layer(f"{net}.module.0", h)))
    pooled = softmax(scores, axis=0).T @ h
    if len(pooled) == 1:
        return softmax(layer("classifiers", pooled[0])), scores
    return softmax([layer(f"classifiers.{c}", own)[0] for c, own in enumerate(pooled)]), scores


@pytest.mark.parametrize("several_gpus", [False, True])
@pytest.mark.parametrize(
    "kind",
    [
        {"classes": 2, "branches": 1},
        {"classes": 3, "branches": 3, "index": 2, "hidden": 384},
        {"classes": 12, "branches": 12},
        {"classes": 2, "branches": 2, "gated": False},
        {"classes": 3, "branches": 1, "gated": False, "index": 2},
    ],
)
def test_every_layout_gives_the_probabilities_of_the_equations(tmp_path, kind, several_gpus):
    state = clam_state(**kind)
    saved = {key.replace(".", ".module.", int(several_gpus)): value for key, value in state.items()}
    torch.save(saved | {"instance_loss_fn.labels": torch.arange(2)}, tmp_path / "s.pt")
    model = read_clam_checkpoint(tmp_path / "s.pt", tuple(map(str, range(kind["classes"]))), subtyping=True)
    bag = torch.randn(30, 24, generator=torch.Generator().manual_seed(1))
    np.testing.assert_allclose(model.prediction(bag), forward(state, bag.numpy(), kind.get("index", 3))[0], atol=1e-5)


@pytest.mark.parametrize("names", [("fc.0", "classifier"), ("classifier.0", "classifier.3")])
def test_a_mil_checkpoint_follows_its_most_positive_patch(tmp_path, names):
    torch.save(state := layers(dict(zip(names, [(512, 24), (2, 512)], strict=True))), tmp_path / "s.pt")
    first, first_bias, second, second_bias = state.values()
    bag = torch.randn(30, 24)
    expected = ((bag @ first.T + first_bias).relu() @ second.T + second_bias).softmax(dim=1)[:, 1].max()
    assert read_clam_checkpoint(tmp_path / "s.pt", ("a", "b"), subtyping=False).prediction(bag)[1] == pytest.approx(
        expected.item(), abs=1e-5
    )


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_wrong_checkpoint_is_refused_and_its_code_is_not_run(tmp_path):
    sound = clam_state(classes=2, branches=1)
    for content, message in [
        (Touches(tmp_path / "ran"), "Nothing else is unpickled"),
        (clam_state(classes=3, branches=3), "has 3 classes"),
        (layers({"conv1": (3, 3)}), "it has a layer 'conv1'"),
        (sound | {"classifiers.bias": torch.full((2,), torch.nan)}, "NaN"),
        (torch.ones(4, 4), "not a state dict"),
    ]:
        torch.save(content, tmp_path / "s.pt")
        with pytest.raises(StudyError, match=message):
            read_clam_checkpoint(tmp_path / "s.pt", ("a", "b"), subtyping=True)
    assert not (tmp_path / "ran").exists()


def scored(*arguments):
    return list(csv.DictReader(io.StringIO(cli("score", *arguments, "--csv").out)))


def test_an_imported_model_scores_and_draws_a_slide(tmp_path):
    torch.save(clam_state(classes=2, branches=1, width=512), tmp_path / "s.pt")
    importing = ["import-model", tmp_path / "s.pt", "--classes", "A,B", "--mpp", "0.5", "--out", tmp_path / "model"]
    unsized = cli(*importing, "--encoder", "timm/resnet18.a1_in1k")
    assert (unsized.code, "Give --input-px" in unsized.err, (tmp_path / "model").exists()) == (2, True, False)
    importing += ["--input-px", "64"]
    assert "1024 wide, and the checkpoints take 512" in cli(*importing, "--encoder", "resnet50_a1").err
    assert cli(*importing, "--encoder", "timm/resnet18.a1_in1k").code == 0
    options = [write_slide(tmp_path / "a.tiff"), "--model", tmp_path / "model", "--preset", "bwh_biopsy"]
    (score,) = scored(*options)
    assert (score["status"], score["warning"]) == ("ok", "The model is not calibrated.")
    assert score["seen_in_training"] == ""
    assert cli("heatmap", *options, "--overlap", "0", "--out", tmp_path / "map").code == 0
    assert json.loads((tmp_path / "map/heatmap.json").read_text())["probabilities"]["A"] == pytest.approx(
        float(score["p_A"])
    )


@pytest.mark.real_data
def test_the_authors_checkpoint_gives_the_probabilities_and_attention_of_the_equations(tmp_path, data):
    checkpoint, model = data / "clam/s_0_checkpoint.pt", tmp_path / "model"
    features = ["--encoder", "resnet50_a1", "--mpp", "0.5", "--input-px", "224"]
    cli("import-model", checkpoint, "--classes", "LUAD,LSCC", *features, "--out", model)
    bag = np.random.default_rng(0).exponential(0.05, (48, 1024)).astype(np.float32)
    with h5py.File(tmp_path / "bag.h5", "w") as file:
        file["features"], file["coords"] = bag, 256 * np.argwhere(np.ones((8, 6)))
    state = {key.replace(".module", ""): value for key, value in torch.load(checkpoint, map_location="cpu").items()}
    expected, attention = forward(state, bag)
    (score,) = scored(tmp_path / "bag.h5", "--model", model)
    assert 0.001 < expected[0] < 0.999
    assert [float(score["p_LUAD"]), float(score["p_LSCC"])] == pytest.approx(expected, abs=1e-5)
    assert "does not say which encoder" in score["warning"]
    cli(
        "heatmap",
        tmp_path / "bag.h5",
        "--model",
        model,
        "--source-mpp",
        "0.5",
        "--show",
        "attention",
        "--out",
        tmp_path / "map",
    )
    with h5py.File(tmp_path / "map/scores.h5") as file:
        np.testing.assert_allclose(file["attention_scores"][:, 0], rankdata(attention) / 48, atol=1e-6)


def test_a_checkpoint_of_a_plugins_features_is_imported_with_that_plugin(tmp_path):
    (plugin := tmp_path / "colours.py").write_text(
        "import torch, wsi_assets\n\n@wsi_assets.register_encoder('colours', input_px=32)\ndef colours():\n"
        "    return torch.nn.Sequential(torch.nn.Conv2d(3, 24, 32), torch.nn.Flatten())\n"
    )
    torch.save(clam_state(classes=2, branches=1), tmp_path / "s.pt")
    importing = ["import-model", tmp_path / "s.pt", "--classes", "A,B", "--mpp", "0.5", "--out", tmp_path / "model"]
    importing += ["--input-px", "32"]
    assert "no encoder 'colours'" in cli(*importing, "--encoder", "colours").err
    assert f"--plugin {plugin}`" in cli(*importing, "--encoder", "colours", "--plugin", plugin).err
    options = ["--model", tmp_path / "model", "--preset", "bwh_biopsy", "--plugin", plugin]
    assert [score["status"] for score in scored(write_slide(tmp_path / "a.tiff"), *options)] == ["ok"]

    started = 'model = "clam_sb"\ninit_from = "model"\n'
    with pytest.raises(StudyError, match=r"not known on which patients 'model' trained.*allow_seen_patients"):
        planned(tmp_path, {}, started)
    assert planned(tmp_path, {}, f"{started}allow_seen_patients = true").experiment("exp").marks == ("unknown_start",)
