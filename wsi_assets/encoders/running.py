"""Load an encoder into the runtime that suits its device and precision, and keep it for the next slide.

Each runtime is imported only once it is chosen: PyTorch takes seconds, and OpenVINO is an extra.
"""

import gc
import platform
import sys
from importlib.util import find_spec
from pathlib import Path

from wsi_assets.digests import stat_signature
from wsi_assets.doubts import Doubt
from wsi_assets.encoders.catalog import Blueprint, EncoderSpec
from wsi_assets.encoders.encoder import Encoder
from wsi_assets.encoders.weights import resolve
from wsi_assets.errors import missing_extra
from wsi_assets.machine import CPU, has_bfloat16, memory_bytes
from wsi_assets.plugins.finding import code_of

_MOST_SHARED_BYTES = 4 << 30
"""Of the weights that a process holds at once. They must leave room for a batch on a small GPU."""
_LOADED: dict[tuple[EncoderSpec, Path | None, object], Encoder] = {}


def loaded_encoder(
    spec: EncoderSpec, weights: Path | None, cores: int, device: str = CPU, maps: bool = False, *, beside: bool = False
) -> Encoder:
    """As `load_encoder`, but a process keeps it for the next slide. It first drops all others, unless `beside`."""
    stat = stat_signature([weights] if weights else [])
    name = spec, weights, (spec.gpu_dtype, spec.pins, stat, cores, device, maps)
    if name not in _LOADED:
        if not beside:
            unload_encoder()  # First, since two may not fit.
        _LOADED[name] = load_encoder(spec, weights, cores=cores, device=device, maps=maps)
    return _LOADED[name]


def fits_beside(spec: EncoderSpec, weights: Path | None) -> bool:
    """Tell whether there is room for this encoder beside those that are loaded."""
    together = {(spec, weights), *(name[:2] for name in _LOADED)}
    return sum(resolve(*one)[1].stat().st_size for one in together) <= min(_MOST_SHARED_BYTES, memory_bytes() // 8)


def unload_encoder() -> None:
    """Free the memory of every encoder, and of the processes that read for them."""
    if _LOADED:
        from wsi_assets.slides.readers import stop_readers

        stop_readers()
        _LOADED.clear()
        gc.collect()
        if torch := sys.modules.get("torch"):  # Importing it would take seconds.
            torch.cuda.empty_cache()


def load_encoder(
    spec: EncoderSpec, local_weights: Path | None, *, cores: int, device: str = CPU, maps: bool = False
) -> Encoder:
    """With `maps` it takes regions, and gives unpooled cells."""
    if spec.plugin:
        code_of(spec.plugin)  # A cached export would run without it, and so only on some machines.
    blueprint, weights = resolve(spec, local_weights)
    if device != CPU:
        encoder = _on_gpu(spec, blueprint, weights, device, maps=maps)
    elif spec.precision == "exact" or maps:
        encoder = _exact(blueprint, weights, cores=cores, maps=maps)
    else:
        encoder = _fast(blueprint, weights, cores=cores)
    encoder.is_fast = spec.precision == "fast"
    return encoder


def _exact(blueprint: Blueprint, weights: Path, *, cores: int, maps: bool) -> Encoder:
    from wsi_assets.encoders.onnx_encoder import NoExportError, OnnxEncoder, exported

    try:
        return OnnxEncoder(blueprint, exported(blueprint, weights, maps=maps), cores=cores, maps=maps)
    except NoExportError as error:
        from wsi_assets.encoders.network import TorchEncoder

        encoder = TorchEncoder(blueprint, weights, "float32", streams=1 if maps else cores, maps=maps)
        encoder.doubts[Doubt.RUNTIME] = (
            f"{blueprint.architecture} ran in PyTorch, since it does not export to ONNX: {error}"
        )
        return encoder


def _fast(blueprint: Blueprint, weights: Path, *, cores: int) -> Encoder:
    """Take the first that can run: int8, bfloat16, or float32 with a warning."""
    if platform.machine() not in {"x86_64", "AMD64"}:
        why_not_int8 = "int8 needs an x86 CPU"
    elif blueprint.plugin:
        why_not_int8 = "a plug-in has no 8-bit form"
    elif not find_spec("openvino"):
        raise missing_extra('On this CPU, precision = "fast"', "openvino")
    else:
        from wsi_assets.encoders.int8 import OpenVinoEncoder, quantised

        if model := quantised(blueprint, weights):
            return OpenVinoEncoder(blueprint, model, cores=cores)
        why_not_int8 = f"{blueprint.architecture} has no faithful 8-bit form"
    if has_bfloat16(CPU):
        from wsi_assets.encoders.network import TorchEncoder

        return TorchEncoder(blueprint, weights, "bfloat16", streams=cores)
    encoder = _exact(blueprint, weights, cores=cores, maps=False)
    encoder.doubts[Doubt.PRECISION] = f"Fast precision ran in float32: {why_not_int8}, and this CPU has no bfloat16."
    return encoder


def _on_gpu(spec: EncoderSpec, blueprint: Blueprint, weights: Path, gpu: str, *, maps: bool) -> Encoder:
    from wsi_assets.encoders.network import GpuEncoder

    lacks_dtype = spec.gpu_dtype == "bfloat16" and not has_bfloat16(gpu)
    dtype = "float32" if lacks_dtype else spec.gpu_dtype
    if dtype == "float32" and spec.precision == "fast":
        dtype = "float16"
    encoder = GpuEncoder(blueprint, weights, dtype, gpu=gpu, maps=maps)
    if lacks_dtype:
        encoder.doubts[Doubt.PRECISION] = f"{blueprint.architecture} is meant to run in bfloat16, which this GPU lacks."
    return encoder
