import re
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from wsi_assets.encoders.catalog import ENCODERS, EncoderSpec
from wsi_assets.encoders.network import PatchNetwork
from wsi_assets.encoders.running import load_encoder
from wsi_assets.encoders.weights import resolve, spec_of, untrained
from wsi_assets.errors import StudyError
from wsi_assets.pipeline.plan.encoders import feature_space, named_space
from wsi_assets.recipes import Tiling
from wsi_assets.study.loading import load_study

PIXELS = np.random.default_rng(0).integers(0, 256, (1, 224, 224, 3), np.uint8)
IMAGE = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255
IMAGENET = (IMAGE - torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)) / torch.tensor([0.229, 0.224, 0.225]).view(
    3, 1, 1
)

# The feature's width, and millions of parameters, as published.
IN_TIMM = {
    "uni": (1024, 303),
    "uni2_h": (1536, 681),
    "virchow2": (2560, 632),
    "prov_gigapath": (1536, 1135),
    "h_optimus_0": (1536, 1135),
    "kaiko_s8": (384, 21.7),
    "kaiko_s16": (384, 21.7),
    "kaiko_b8": (768, 85.8),
    "kaiko_b16": (768, 85.8),
    "kaiko_l14": (1024, 303),
    "lunit_s8": (384, 21.7),
    "lunit_s16": (384, 21.7),
    "ctranspath": (768, 27.5),
    "virchow": (2560, 632),
    "h_optimus_1": (1536, 1135),
    "h0_mini": (768, 86),
    "openmidnight": (1536, 1135),
    "gpfm": (1024, 303),
    "prov_gigapath_flash": (384, 21.7),
    "digepath": (1024, 303),
}
META_NAMES = {
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "embeddings.": "",
    "encoder.layer": "blocks",
    "attention.output.dense": "attn.proj",
    "layer_scale": "ls",
    "lambda1": "gamma",
    "weights_in": "w12",
    "weights_out": "w3",
    "layernorm": "norm",
}


def shrunk(spec):
    """A few narrow blocks have every kind of layer, at a fraction of the memory."""
    blocks = {"depths": (2, 1, 1, 1)} if spec.architecture.startswith("swin") else {"depth": 1}
    return replace(spec, arguments=spec.arguments | blocks | {"mlp_ratio": 0.125})


@pytest.mark.parametrize("name", IN_TIMM)
@torch.no_grad()
def test_a_row_has_its_published_size_and_loads_its_own_weights(tmp_path, name):
    (width, millions), spec = IN_TIMM[name], ENCODERS[name]
    with torch.device("meta"):
        unfilled = replace(spec, arguments=spec.arguments | {"weight_init": "skip"})
        parameters = PatchNetwork(untrained(unfilled), None).parameters()
    assert sum(map(torch.numel, parameters)) / 1e6 == pytest.approx(millions, rel=0.005)
    spec = shrunk(spec)
    random = PatchNetwork(untrained(spec), None)
    save_file(random.backbone.state_dict(), tmp_path / "model.safetensors")
    pixels = torch.randint(256, (1, spec.input_px, spec.input_px, 3))
    features = PatchNetwork(*resolve(spec, tmp_path / "model.safetensors"))(pixels)
    assert features.shape == (1, width)
    assert features.equal(random(pixels))


@pytest.mark.parametrize(("name", "first_patch"), [("virchow", 1), ("virchow2", 5)])
def test_virchow_leaves_any_registers_out_of_the_mean(name, first_patch):
    spec = ENCODERS[name]
    network = PatchNetwork(untrained(shrunk(spec)), None)
    tokens = network.backbone.forward_features(IMAGENET)
    expected = torch.cat([tokens[:, 0], tokens[:, first_patch:].mean(1)], 1)
    assert network(torch.from_numpy(PIXELS)).allclose(expected, atol=1e-4)


@pytest.mark.parametrize("from_training", [False, True])
@pytest.mark.parametrize("name", ["openmidnight", "gpfm"])
def test_a_checkpoint_in_dinov2s_layout_gives_what_transformers_makes_of_it(tmp_path, name, from_training):
    torch.manual_seed(0)
    small = {"hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 224, "patch_size": 14}
    if name == "gpfm":
        model = transformers.Dinov2Model(transformers.Dinov2Config(**small))
    else:
        config = transformers.Dinov2WithRegistersConfig(**small, use_swiglu_ffn=True)
        model = transformers.Dinov2WithRegistersModel(config)
    model.eval().save_pretrained(tmp_path)
    state = {}
    for key, value in load_file(tmp_path / "model.safetensors").items():
        for theirs, metas in META_NAMES.items():
            key = key.replace(theirs, metas)
        state[key] = value
    for key in [key for key in state if ".query." in key]:
        parts = [state.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        state[key.replace("attention.attention.query", "attn.qkv")] = torch.cat(parts)
    if from_training:
        chunked = {"backbone." + re.sub(r"^blocks\.(\d)", r"blocks.\1.\1", key): value for key, value in state.items()}
        state = {"teacher": chunked | {"dino_head.mlp.0.bias": torch.zeros(4)}}
    torch.save(state, tmp_path / "published.pth")
    spec = replace(ENCODERS[name], arguments=ENCODERS[name].arguments | {"embed_dim": 96, "depth": 2, "num_heads": 2})
    features = PatchNetwork(*resolve(spec, tmp_path / "published.pth"))(torch.from_numpy(PIXELS))
    assert features.allclose(model(IMAGENET).last_hidden_state[:, 0], atol=1e-4)


@pytest.mark.parametrize("name", ["uni", "h_optimus_1"])
def test_a_table_of_a_rows_name_adjusts_it_and_its_hub_id_names_it(tmp_path, tiny_weights, name):
    (tmp_path / "study.toml").write_text(f"encoders.{name}.weights = '{tiny_weights}'")
    row = ENCODERS[name]
    assert feature_space(load_study(tmp_path), name).encoder == named_space(row.hub_id, Tiling()).encoder == row
    plain = named_space(f"hf-hub:{row.hub_id}", Tiling())
    assert (plain.encoder, plain.tiling) == (EncoderSpec(hub_id=row.hub_id), Tiling())


def test_without_transformers_its_rows_name_the_extra(tmp_path, monkeypatch):
    transformers.ViTConfig().save_pretrained(tmp_path)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(StudyError, match=r'transformers/vit needs the extra .* "\.\[transformers\]"'):
        PatchNetwork(untrained(ENCODERS["phikon"], tmp_path / "model.safetensors"), None)


def test_ctranspath_loads_from_its_old_layout_and_is_cut_at_10x(tmp_path):
    space = named_space("ctranspath", Tiling())
    assert (space.tiling, named_space("ctranspath", Tiling(mpp=0.25)).tiling.mpp) == (Tiling(mpp=1), 0.25)
    with pytest.raises(StudyError, match="not on the hub"):
        resolve(space.encoder)
    spec = shrunk(space.encoder)
    state = (random := PatchNetwork(untrained(spec), None)).backbone.state_dict()
    for stage in (1, 2, 3):
        state = {key.replace(f"layers.{stage}.down", f"layers.{stage - 1}.down"): value for key, value in state.items()}
    assert state["patch_embed.proj.3.weight"].shape == (24, 12, 3, 3)
    torch.save({"model": state}, tmp_path / "ctranspath.pth")
    pixels = torch.from_numpy(PIXELS)
    assert PatchNetwork(*resolve(spec, tmp_path / "ctranspath.pth"))(pixels).equal(random(pixels))


@pytest.mark.parametrize("name", ["phikon", "phikon_v2", "midnight_12k"])
def test_a_transformers_row_loads_from_a_saved_folder(tmp_path, name):
    small = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    if name == "phikon":
        model = transformers.ViTModel(transformers.ViTConfig(**small), add_pooling_layer=False)
    else:
        model = transformers.Dinov2Model(transformers.Dinov2Config(**small, use_swiglu_ffn=name == "midnight_12k"))
    model.eval().save_pretrained(tmp_path)
    tokens = model(IMAGE * 2 - 1 if name == "midnight_12k" else IMAGENET).last_hidden_state
    expected = torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1) if name == "midnight_12k" else tokens[:, 0]
    blueprint, weights = resolve(ENCODERS[name], tmp_path / "model.safetensors")
    assert PatchNetwork(blueprint, weights)(torch.from_numpy(PIXELS)).allclose(expected, atol=1e-4)
    (tmp_path / "config.json").unlink()
    assert resolve(spec_of({"encoder": blueprint.as_json(), "precision": "exact"}), weights)[0] == blueprint


@torch.no_grad()
def test_dinov2_equals_its_own_library_whole_and_through_onnx(tmp_path):
    model, row = transformers.AutoModel.from_pretrained("facebook/dinov2-small"), ENCODERS["dinov2_small"]
    features = PatchNetwork(*resolve(row))(torch.from_numpy(PIXELS))
    np.testing.assert_allclose(features, model(IMAGENET).last_hidden_state[:, 0], atol=1e-3)
    # Its twelve blocks are alike, and each takes long to export.
    shorter = transformers.Dinov2Config(hidden_size=384, num_hidden_layers=2, num_attention_heads=6, image_size=518)
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small", config=shorter)
    model.save_pretrained(tmp_path)
    features = load_encoder(row, tmp_path / "model.safetensors", cores=1)(PIXELS)
    np.testing.assert_allclose(features, model(IMAGENET).last_hidden_state[:, 0], atol=1e-3)


def test_an_unreachable_model_says_how_to_get_it(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(StudyError, match=r"ask for access at https://huggingface.co/MahmoodLab/UNI .* weights = "):
        resolve(ENCODERS["uni"])
