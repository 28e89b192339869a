"""A worker keeps its last encoder loaded, for as long as its weights are the same."""

from functools import lru_cache
from pathlib import Path

from wsi_assets.digests import stat_signature
from wsi_assets.encoders.catalog import EncoderSpec
from wsi_assets.encoders.encoder import Encoder
from wsi_assets.encoders.loading import load_encoder


def loaded_encoder(spec: EncoderSpec, weights: Path | None, cores: int, maps: bool = False) -> Encoder:
    return _loaded(spec, weights, cores, maps, stat_signature([weights] if weights else []))


def unload_encoder() -> None:
    _loaded.cache_clear()


@lru_cache(maxsize=1)
def _loaded(spec: EncoderSpec, weights: Path | None, cores: int, maps: bool, _stat: str) -> Encoder:
    return load_encoder(spec, weights, cores=cores, maps=maps)
