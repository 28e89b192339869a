"""The GPU's encoder is plain PyTorch, so its dtype and its handling of memory can be tried on a CPU."""

import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from wsi_assets.encoders.catalog import ENCODERS, EncoderSpec
from wsi_assets.encoders.network import PatchNetwork
from wsi_assets.encoders.running import load_encoder, loaded_encoder, unload_encoder
from wsi_assets.encoders.weights import provenance_of, resolve, spec_of
from wsi_assets.recipes import Tiling
from wsi_assets.slides.synthetic import draw_patches

AS_IF_GPU = "cpu:0"
SPEC = EncoderSpec(architecture="test_resnet", input_px=64)


@pytest.mark.parametrize(
    ("row", "precision", "has_bfloat16", "dtype", "warns"),
    [
        ("resnet50_a1", "exact", True, "float32", False),
        ("resnet50_a1", "fast", True, "float16", False),
        ("virchow2", "exact", True, "float16", False),
        ("uni2_h", "exact", True, "bfloat16", False),
        ("uni2_h", "exact", False, "float32", True),
    ],
)
def test_each_encoder_runs_in_its_own_dtype(tiny_weights, monkeypatch, row, precision, has_bfloat16, dtype, warns):
    monkeypatch.setattr("torch.cpu.get_capabilities", lambda: {"avx512_bf16": has_bfloat16})
    spec = replace(SPEC, precision=precision, gpu_dtype=ENCODERS[row].gpu_dtype)
    encoder, used = load_encoder(spec, tiny_weights, cores=1, device=AS_IF_GPU), []
    encoder._network.backbone.conv1.register_forward_hook(lambda *call: used.append(call[-1].dtype))
    encoder(draw_patches(1, 64))
    assert (encoder.dtype, used, bool(encoder.doubts)) == (
        dtype,
        [getattr(torch, dtype)],
        warns,
    )


@pytest.mark.parametrize(
    ("trained_on", "scans"), [("bfloat16", "bfloat16"), ("float32", "float32"), ("int8", "float32")]
)
def test_a_scan_follows_its_models_dtype(tiny_weights, trained_on, scans):
    provenance = provenance_of(resolve(SPEC, tiny_weights)[0], Tiling()) | {"arithmetic": trained_on}
    assert spec_of(provenance).gpu_dtype == scans


def test_patches_that_overflow_are_encoded_again_in_float32(tiny_weights, tmp_path):
    state = load_file(tiny_weights)
    state["conv1.0.weight"] = state["conv1.0.weight"].sign() * 60_000
    save_file(state, loud := tmp_path / "loud.safetensors")
    spec, pixels = replace(SPEC, mean=(0, 0, 0), std=(1, 1, 1)), draw_patches(3, 64)
    half, whole = (
        load_encoder(replace(spec, precision=own), loud, cores=1, device=AS_IF_GPU) for own in ("fast", "exact")
    )
    assert np.isfinite(half(0 * pixels)).all()
    assert not half.doubts
    np.testing.assert_array_equal(half(pixels), whole(pixels))
    assert "overflowed float16" in half.doubts["overflow"]


@pytest.mark.parametrize(
    "fault", [torch.OutOfMemoryError("CUDA out of memory."), RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")]
)
def test_a_batch_that_does_not_fit_is_halved_until_it_does(tiny_weights, monkeypatch, fault):
    encoder = load_encoder(SPEC, tiny_weights, cores=1, device=AS_IF_GPU)
    pixels, sizes, forward = draw_patches(12, 64), [], PatchNetwork.forward
    expected = encoder(pixels)

    def with_room_for_four(network, batch):
        sizes.append(len(batch))
        if len(batch) > 4:
            raise fault
        return forward(network, batch)

    monkeypatch.setattr(PatchNetwork, "forward", with_room_for_four)
    for _ in range(2):
        np.testing.assert_allclose(encoder(pixels), expected, atol=1e-5)
    assert sizes == [12, 6] + [3] * 8


def test_one_encoder_is_gone_before_the_next_is_built(tiny_weights, monkeypatch):
    first, alive, build = weakref.ref(loaded_encoder(SPEC, tiny_weights, 1, AS_IF_GPU)), [], PatchNetwork.__init__
    monkeypatch.setattr(PatchNetwork, "__init__", lambda *given, **more: alive.append(first()) or build(*given, **more))
    loaded_encoder(replace(SPEC, gpu_dtype="float16"), tiny_weights, 1, AS_IF_GPU)
    unload_encoder()
    assert alive == [None]
