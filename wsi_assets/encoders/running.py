"""Load an encoder into the runtime that suits its device and precision, and stream a slide's patches through it.

Each runtime is imported only once it is chosen: PyTorch takes seconds, and OpenVINO is an extra.
"""

import gc
import platform
import sys
from collections.abc import Generator
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from wsi_assets.digests import stat_signature
from wsi_assets.doubts import Doubt
from wsi_assets.encoders.catalog import Blueprint, EncoderSpec
from wsi_assets.encoders.encoder import Encoder, Features
from wsi_assets.encoders.weights import resolve
from wsi_assets.errors import missing_extra
from wsi_assets.machine import CPU, has_bfloat16, map_ahead
from wsi_assets.plugins.finding import code_of
from wsi_assets.slides.slide import Pixels, Slide

if TYPE_CHECKING:
    from wsi_assets.slides.patches import PatchBag

_MAX_READERS = 16
_LOADED: dict[object, Encoder] = {}


def encode_patches(slide: Slide, bag: "PatchBag", encoder: Encoder, *, cores: int) -> Generator[Features]:
    """Yield the bag's features in order, a batch at a time. Close it before closing the slide."""

    def read_batch(start: int) -> Pixels:
        indices = range(start, min(start + encoder.batch_size, len(bag)))
        return np.stack([bag.read(slide, index, size_px=encoder.blueprint.input_px) for index in indices])

    starts = range(0, len(bag), encoder.batch_size)
    with closing(map_ahead(read_batch, starts, threads=min(cores, _MAX_READERS))) as batches:
        yield from map_ahead(encoder, batches, threads=encoder.streams)


def loaded_encoder(
    spec: EncoderSpec, weights: Path | None, cores: int, device: str = CPU, maps: bool = False
) -> Encoder:
    """As `load_encoder`, but a process keeps its last one for the next slide."""
    name = spec, spec.gpu_dtype, spec.pins, weights, stat_signature([weights] if weights else []), cores, device, maps
    if name not in _LOADED:
        unload_encoder()  # First, since two may not fit.
        _LOADED[name] = load_encoder(spec, weights, cores=cores, device=device, maps=maps)
    return _LOADED[name]


def unload_encoder() -> None:
    if _LOADED:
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
        return _on_gpu(spec, blueprint, weights, device, maps=maps)
    if spec.precision == "exact" or maps:
        return _exact(blueprint, weights, cores=cores, maps=maps)
    return _fast(blueprint, weights, cores=cores)


def _exact(blueprint: Blueprint, weights: Path, *, cores: int, maps: bool) -> Encoder:
    from wsi_assets.encoders.onnx_encoder import NoExportError, OnnxEncoder, exported

    try:
        return OnnxEncoder(blueprint, exported(blueprint, weights, maps=maps), cores=cores, maps=maps)
    except NoExportError as error:
        from wsi_assets.encoders.torch_encoders import TorchEncoder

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
        from wsi_assets.encoders.torch_encoders import TorchEncoder

        return TorchEncoder(blueprint, weights, "bfloat16", streams=cores)
    encoder = _exact(blueprint, weights, cores=cores, maps=False)
    encoder.doubts[Doubt.PRECISION] = f'precision = "fast" ran as exact: {why_not_int8}, and this CPU has no bfloat16.'
    return encoder


def _on_gpu(spec: EncoderSpec, blueprint: Blueprint, weights: Path, gpu: str, *, maps: bool) -> Encoder:
    from wsi_assets.encoders.torch_encoders import GpuEncoder

    lacks_dtype = spec.gpu_dtype == "bfloat16" and not has_bfloat16(gpu)
    dtype = "float32" if lacks_dtype else spec.gpu_dtype
    if dtype == "float32" and spec.precision == "fast":
        dtype = "float16"
    encoder = GpuEncoder(blueprint, weights, dtype, gpu=gpu, maps=maps)
    if lacks_dtype:
        encoder.doubts[Doubt.PRECISION] = f"{blueprint.architecture} is meant to run in bfloat16, which this GPU lacks."
    return encoder
