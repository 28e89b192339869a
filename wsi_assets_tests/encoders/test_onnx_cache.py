import shutil
from unittest.mock import patch

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

from wsi_assets.digests import sample_hash
from wsi_assets.encoders import onnx_encoder as exports
from wsi_assets.encoders.catalog import EncoderSpec
from wsi_assets.encoders.network import TorchEncoder
from wsi_assets.encoders.running import load_encoder
from wsi_assets.encoders.weights import resolve
from wsi_assets.slides.synthetic import draw_patches

SPEC = EncoderSpec(architecture="test_resnet", input_px=64)
DAMAGE = {
    "emptied": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "deleted": lambda path: path.unlink(),
}


@pytest.fixture(scope="module")
def exported(tiny_weights):
    return exports.exported(*resolve(SPEC, tiny_weights)).parent


def copying(exported, made):
    """A real export takes seconds."""
    return lambda *given: made.append(shutil.copytree(exported, given[-1].parent, dirs_exist_ok=True))


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data", "contents.hash"])
def test_a_damaged_export_is_made_again_once(tmp_path, monkeypatch, tiny_weights, exported, name, damage):
    made, resolved, pixels = [], resolve(SPEC, tiny_weights), draw_patches(1, 64)
    monkeypatch.setenv("WSI_ASSETS_CACHE", str(tmp_path))
    monkeypatch.setattr(exports, "_export", copying(exported, made))
    exports.exported(*resolved)
    DAMAGE[damage](next(tmp_path.glob(f"onnx/*/{name}")))
    expected = TorchEncoder(*resolved, "float32", streams=1)(pixels)
    for _ in range(2):
        np.testing.assert_allclose(load_encoder(SPEC, tiny_weights, cores=1)(pixels), expected, atol=1e-5)
    assert len(made) == 2


def test_one_small_layer_changed_in_a_large_file_gives_other_features(tmp_path, exported):
    torch.manual_seed(0)
    arguments = {"channels": [32, 64, 128, 384]}
    spec = EncoderSpec(architecture="test_resnet", input_px=64, arguments=arguments)
    state = timm.create_model("test_resnet", zero_init_last=False, **arguments).state_dict()
    path, pixels = tmp_path / "weights.safetensors", draw_patches(1, 64)
    save_file(state, path)
    sample, before = sample_hash([path]), TorchEncoder(*resolve(spec, path), "float32", streams=1)(pixels)
    with patch.object(exports, "_export", copying(exported, [])):
        exports.exported(*resolve(spec, path))
    state["layer4.0.bn2.bias"] += 1
    save_file(state, path)
    assert path.stat().st_size > 4 << 20
    assert sample_hash([path]) == sample
    after = load_encoder(spec, path, cores=1)(pixels)
    np.testing.assert_allclose(after, TorchEncoder(*resolve(spec, path), "float32", streams=1)(pixels), atol=1e-4)
    assert np.abs(after - before).max() > 0.1
