import os
import platform
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from wsi_assets.bags.provenance import differing_dtypes
from wsi_assets.encoders.catalog import EncoderSpec
from wsi_assets.encoders.encoder import centred_cosine
from wsi_assets.encoders.running import load_encoder
from wsi_assets.errors import StudyError
from wsi_assets.slides.synthetic import draw_patches

needs_x86 = pytest.mark.skipif(platform.machine() not in {"x86_64", "AMD64"}, reason="int8 needs an x86 CPU.")
TRANSFORMER = EncoderSpec(
    architecture="test_vit",
    arguments={"img_size": 64, "depth": 2},
    input_px=64,
    precision="fast",
    mean=(0.7,) * 3,
    std=(0.2,) * 3,
)


def features_of(encoder, patches):
    return np.concatenate([encoder(patch[None]) for patch in patches])


@needs_x86
@pytest.mark.real_data
def test_int8_keeps_what_tells_real_patches_apart(data):
    spec = EncoderSpec(hub_id="timm/resnet18.a1_in1k", input_px=128)
    paths = sorted((data / "glas/images").iterdir())[::5]
    patches = [np.asarray(Image.open(path).crop((0, 0, 206, 206)).resize((128, 128))) for path in paths]
    encoders = [load_encoder(replace(spec, precision=precision), None, cores=1) for precision in ("exact", "fast")]
    exact, fast = (features_of(encoder, patches) for encoder in encoders)
    assert encoders[1].runtime == "openvino cpu int8v2"
    correlations = np.corrcoef(exact - exact.mean(axis=0), fast - exact.mean(axis=0)).diagonal(len(exact))
    assert 0.98 < correlations.mean() < 0.999999


@pytest.fixture(scope="module")
def transformer(tmp_path_factory):
    """Its weights, some patches, and their features in plain timm."""
    torch.manual_seed(0)
    network = timm.create_model("test_vit", num_classes=0, **TRANSFORMER.arguments).eval().requires_grad_(False)
    for name, value in network.state_dict().items():
        if name.endswith("gamma"):  # At their start the layers would add next to nothing.
            value.fill_(1)
    save_file(network.state_dict(), weights := tmp_path_factory.mktemp("vit") / "vit.safetensors")
    patches = draw_patches(44, 64)[32:]  # The others calibrate it.
    return weights, patches, network((torch.tensor(patches).movedim(3, 1) / 255 - 0.7) / 0.2).numpy()


@needs_x86
def test_a_transformer_runs_in_int8_and_alike_on_any_number_of_cores(transformer):
    weights, patches, exact = transformer
    one, three = (load_encoder(TRANSFORMER, weights, cores=cores) for cores in (1, 3))
    assert (one.runtime, one.doubts) == ("openvino cpu int8v2", {})
    assert 0.99 < centred_cosine(features_of(one, patches), exact) < 0.999999
    np.testing.assert_array_equal(features_of(one, patches), features_of(three, patches))


@pytest.mark.parametrize("lack", ["an x86 CPU", "no faithful 8-bit form"])
def test_without_int8_it_takes_bfloat16_or_says_why_it_ran_as_exact(transformer, monkeypatch, lack):
    weights, patches, exact = transformer
    monkeypatch.setattr("platform.machine", lambda: "aarch64" if "x86" in lack else "x86_64")
    if "faithful" in lack:
        monkeypatch.setattr(pytest.importorskip("wsi_assets.encoders.int8"), "processor", lambda: "another")
        monkeypatch.setattr("wsi_assets.encoders.int8._LEAST_COSINE", 0.9999999)
    monkeypatch.setattr("torch.cpu.get_capabilities", lambda: {"avx512_bf16": True})
    short = load_encoder(TRANSFORMER, weights, cores=1)
    assert (short.runtime, short.doubts) == ("torch cpu mixed bfloat16", {})
    assert 0.98 < centred_cosine(short(patches), exact) < 0.999999
    monkeypatch.setattr("torch.cpu.get_capabilities", dict)
    plain = load_encoder(TRANSFORMER, weights, cores=1)
    assert (plain.runtime, lack in plain.doubts["precision"]) == ("onnxruntime cpu float32", True)
    np.testing.assert_allclose(features_of(plain, patches), exact, atol=1e-4)


@needs_x86
def test_without_the_extras_exact_precision_runs_and_fast_names_its_own(tiny_weights, monkeypatch):
    for extra in ("openvino", "transformers"):
        monkeypatch.setitem(sys.modules, extra, None)
    spec = EncoderSpec(architecture="test_resnet", input_px=64)
    assert load_encoder(spec, tiny_weights, cores=1).runtime == "onnxruntime cpu float32"
    with pytest.raises(StudyError, match=r'precision = "fast" needs the extra .* "\.\[openvino\]"'):
        load_encoder(replace(spec, precision="fast"), tiny_weights, cores=1)


@needs_x86
def test_the_runtimes_load_without_telemetry_or_pytorch():
    code = """
import os, sys
import wsi_assets.encoders.running, wsi_assets.encoders.int8
from openvino.tools.ovc import telemetry
print(type(telemetry).__module__, os.environ["ORT_DISABLE_TELEMETRY"], "torch" in sys.modules)"""
    # CI keeps a failing test from sending anything: both libraries are silent there.
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"} | {
        "CI": "true"
    }
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed.split() == ["openvino.tools.ovc.telemetry_stub", "1", "False"]


@pytest.mark.parametrize(
    ("stored", "differs"), [({"arithmetic": "int8"}, True), ({}, True), ({"arithmetic": "int8v2"}, False)]
)
def test_the_first_releases_fast_features_are_another_kind(stored, differs):
    today, stored = {"precision": "fast", "arithmetic": "int8v2"}, {"precision": "fast"} | stored
    assert bool(differing_dtypes(today, stored)) == bool(differing_dtypes(stored, today)) == differs


@needs_x86
def test_a_model_of_fast_features_takes_exact_ones_with_a_warning(slide_study):
    exact_bag = slide_study / slide_study.value("SELECT min(path) FROM artifacts WHERE asset = 'features/tiny'")
    slide_study.replace("input_px = 64", 'input_px = 64\nprecision = "fast"')
    assert "ran in float32" not in slide_study("run").err
    slide_study("deploy", "exp")
    scored = slide_study(
        "score", exact_bag, slide_study / "slides/000.tiff", "--experiment", "exp", "--preset", "bwh_biopsy"
    )
    assert [line.split()[1] for line in scored.out.splitlines()[2:]] == ["ok", "ok"]
    assert scored.err.count("arithmetic is float32, and the model's was int8v2") == 1
    assert "centred cosine of 0.9" in slide_study("doctor").out
