"""Choose how to run an encoder on this machine."""

from pathlib import Path

import torch

from wsi_assets.encoders.catalog import EncoderSpec
from wsi_assets.encoders.encoder import Encoder
from wsi_assets.encoders.instructions import has_bfloat16
from wsi_assets.encoders.weights import resolve


def load_encoder(spec: EncoderSpec, local_weights: Path | None, *, cores: int, maps: bool = False) -> Encoder:
    """Use CUDA where there is one, else the CPU. With `maps` it takes regions, and gives unpooled cells."""
    blueprint, weights = resolve(spec, local_weights)
    if torch.cuda.is_available():
        from wsi_assets.encoders.torch_encoder import TorchEncoder

        gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
        return TorchEncoder(blueprint, weights, gpus, maps=maps)
    fast = spec.precision == "fast" and not maps
    if fast and has_bfloat16(torch.device("cpu")) and "resnet" not in blueprint.architecture:  # Integers gain more.
        from wsi_assets.encoders.bfloat16_encoder import Bfloat16Encoder

        return Bfloat16Encoder(blueprint, weights, cores=cores)
    from wsi_assets.encoders.onnx_encoder import OnnxEncoder

    return OnnxEncoder(blueprint, weights, cores=cores, maps=maps, fast=fast)
