"""Choose how to run an encoder: one runtime for each purpose."""

import platform
from pathlib import Path

from wsi_assets.doubts import Doubt
from wsi_assets.encoders.catalog import Blueprint, EncoderSpec
from wsi_assets.encoders.encoder import Encoder
from wsi_assets.encoders.onnx_encoder import NoExportError, OnnxEncoder, exported
from wsi_assets.encoders.weights import resolve
from wsi_assets.machine import CPU
from wsi_assets.plugins.finding import code_of

# PyTorch and OpenVINO are imported where they are needed, since the first takes seconds and ARM lacks the second.


def load_encoder(
    spec: EncoderSpec, local_weights: Path | None, *, cores: int, device: str = CPU, maps: bool = False
) -> Encoder:
    """With `maps` it takes regions, and gives unpooled cells."""
    if spec.plugin:
        code_of(spec.plugin)  # A cached export would run without it, and so only on some machines.
    blueprint, weights = resolve(spec, local_weights)
    if device != CPU:
        return _on_gpu(spec, blueprint, weights, device, maps=maps)
    if spec.precision == "exact" or maps:
        return _exact(blueprint, weights, cores=cores, maps=maps)
    if not isinstance(fast := _in_integers(blueprint, weights, cores=cores), str):
        return fast
    from wsi_assets.machine import has_bfloat16

    if has_bfloat16(CPU):
        from wsi_assets.encoders.torch_encoders import TorchCpuEncoder

        return TorchCpuEncoder(blueprint, weights, cores=cores, bfloat16=True)
    encoder = _exact(blueprint, weights, cores=cores, maps=False)
    encoder.doubts[Doubt.PRECISION] = f'precision = "fast" ran as exact: {fast}, and this CPU has no bfloat16.'
    return encoder


def _exact(blueprint: Blueprint, weights: Path, *, cores: int, maps: bool) -> Encoder:
    try:
        return OnnxEncoder(blueprint, exported(blueprint, weights, maps=maps), cores=cores, maps=maps)
    except NoExportError as error:
        from wsi_assets.encoders.torch_encoders import TorchCpuEncoder

        encoder = TorchCpuEncoder(blueprint, weights, cores=cores, bfloat16=False, maps=maps)
        encoder.doubts[Doubt.RUNTIME] = (
            f"{blueprint.architecture} ran in PyTorch, since it does not export to ONNX: {error}"
        )
        return encoder


def _in_integers(blueprint: Blueprint, weights: Path, *, cores: int) -> Encoder | str:
    """Return why not, if it cannot run so."""
    if platform.machine() not in {"x86_64", "AMD64"}:
        return "8-bit integers need an x86 CPU"
    if blueprint.plugin:
        return "a plug-in has no 8-bit form"
    from wsi_assets.encoders.int8 import OpenVinoEncoder, quantised

    try:
        model = quantised(blueprint, weights)
    except NoExportError:
        model = None
    if model is None:
        return f"{blueprint.architecture} has no faithful 8-bit form"
    return OpenVinoEncoder(blueprint, model, cores=cores)


def _on_gpu(spec: EncoderSpec, blueprint: Blueprint, weights: Path, gpu: str, *, maps: bool) -> Encoder:
    from wsi_assets.encoders.torch_encoders import GpuEncoder
    from wsi_assets.machine import has_bfloat16

    arithmetic, doubts = spec.gpu_arithmetic, {}
    if arithmetic == "bfloat16" and not has_bfloat16(gpu):
        arithmetic = "float32"
        doubts[Doubt.PRECISION] = f"{blueprint.architecture} is meant to run in bfloat16, which this GPU lacks."
    if arithmetic == "float32" and spec.precision == "fast":
        arithmetic = "float16"
    encoder = GpuEncoder(blueprint, weights, gpu, arithmetic, maps=maps)
    encoder.doubts.update(doubts.items())
    return encoder
