"""A worker keeps its last encoder loaded, for as long as its weights are the same."""

import gc
import sys
from pathlib import Path

from wsi_assets.devices import CPU
from wsi_assets.digests import stat_signature
from wsi_assets.encoders.catalog import EncoderSpec
from wsi_assets.encoders.encoder import Encoder

_LOADED: dict[object, Encoder] = {}


def loaded_encoder(
    spec: EncoderSpec, weights: Path | None, cores: int, device: str = CPU, maps: bool = False
) -> Encoder:
    from wsi_assets.encoders.loading import load_encoder  # Slow to import, and unloading does not need it.

    name = spec, spec.gpu_arithmetic, weights, stat_signature([weights] if weights else []), cores, device, maps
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
