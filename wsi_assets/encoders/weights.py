"""Find an encoder's weights, on disk or on the Hugging Face hub, and settle what its spec leaves open."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, get_args

from wsi_assets.digests import cached_full_hash, digest, sample_hash
from wsi_assets.drafts import read_cache, write_cache
from wsi_assets.encoders.catalog import TRANSFORMERS, Blueprint, EncoderSpec, FloatType
from wsi_assets.encoders.plugged_in import own_weights
from wsi_assets.errors import StudyError
from wsi_assets.plugins.finding import stated_plugin
from wsi_assets.recipes import Tiling
from wsi_assets.shipped import cache_folder

_CONFIG, _WEIGHT_FILES = "config.json", ("model.safetensors", "pytorch_model.bin")
_USUAL, _OPTIONS = EncoderSpec(), ("colour_profile", "stain", "max_patches", "storage")
"""Features state these options only where they are not as usual."""
_LOCAL_HINT = 'Give the encoder a local file: weights = "path/to/model.safetensors".'


def resolve(spec: EncoderSpec, local_weights: Path | None = None) -> tuple[Blueprint, Path]:
    """Return the blueprint and the file with its weights. Only what is not cached is downloaded."""
    if not (local_weights or spec.hub_id or spec.plugin):
        raise StudyError(f"This encoder ({spec.architecture}) is not on the hub. {_LOCAL_HINT}")
    blueprint = untrained(spec, local_weights)
    if spec.plugin:
        weights = local_weights or own_weights(spec.plugin, blueprint.input_px)
    else:
        weights = local_weights or _pinned_file(spec, *([spec.hub_file] if spec.hub_file else _WEIGHT_FILES))
    hashes = spec.original_hashes or (sample_hash([weights]), cached_full_hash([weights]))
    return replace(blueprint, weights_fingerprint=hashes[0], weights_hash=hashes[1]), weights


def untrained(spec: EncoderSpec, local_weights: Path | None = None) -> Blueprint:
    config: dict[str, Any] = {}
    if spec.hub_id and not spec.architecture:
        beside = local_weights and local_weights.with_name(_CONFIG)
        config = json.loads((beside if beside and beside.exists() else _pinned_file(spec, _CONFIG)).read_bytes())
    if "model_type" in config:
        if None in (spec.input_px, spec.mean, spec.std):
            raise StudyError(
                f"{spec.hub_id} is a transformers model. Give it an encoder table: input_px, mean and std."
            )
        config = {"architecture": TRANSFORMERS + config["model_type"], "model_args": config}
    architecture = spec.architecture or config.get("architecture")
    if architecture is None:
        raise StudyError(f"{spec.hub_id} is not a timm model: its config.json names no architecture.")
    stated = config.get("pretrained_cfg", config)
    if not stated and None in (spec.input_px, spec.mean, spec.std):
        stated = _timm_defaults(architecture)
    pool = {"global_pool": config["global_pool"]} if "global_pool" in config else {}
    return Blueprint(
        architecture=architecture,
        arguments=pool | config.get("model_args", {}) | (spec.arguments or {}),
        weights_fingerprint="",
        pooling=spec.pooling,
        input_px=spec.input_px or stated["input_size"][-1],
        crop_px=spec.crop_px,
        mean=spec.mean or tuple(stated["mean"]),
        std=spec.std or tuple(stated["std"]),
        plugin=spec.plugin,
    )


def provenance_of(blueprint: Blueprint, tiling: Tiling, spec: EncoderSpec = _USUAL) -> dict[str, Any]:
    """Return what features record, and a model compares before it takes them."""
    return {
        "encoder": blueprint.as_json(),
        "weights_hash": blueprint.weights_hash,
        "mpp": tiling.mpp,
        "patch_px": tiling.patch_px,
        "precision": spec.precision,
        **{name: getattr(spec, name) for name in _OPTIONS if getattr(spec, name) != getattr(_USUAL, name)},
        **({"overlap": tiling.overlap} if tiling.overlap else {}),
    }


def tiling_of(provenance: dict[str, Any]) -> Tiling:
    return Tiling(mpp=provenance["mpp"], patch_px=provenance["patch_px"], overlap=provenance.get("overlap", 0.0))


def spec_of(provenance: dict[str, Any]) -> EncoderSpec:
    """Return the spec that gives features of this provenance, given the same weights, with no network."""
    stated = {name: value for name, value in provenance["encoder"].items() if name != "weights_fingerprint"}
    hashes = provenance["encoder"]["weights_fingerprint"], provenance.get("weights_hash", "")
    ran_in = provenance.get("arithmetic", "")
    return replace(
        EncoderSpec(**stated),
        mean=tuple(stated["mean"]),
        std=tuple(stated["std"]),
        precision=provenance["precision"],
        gpu_dtype=ran_in if ran_in in get_args(FloatType) else "float32",
        plugin=stated_plugin(stated["plugin"]) if "plugin" in stated else None,
        original_hashes=hashes if all(hashes) else None,
        **{name: provenance[name] for name in _OPTIONS if name in provenance},
    )


def _timm_defaults(architecture: str) -> dict[str, Any]:
    """They are cached, since timm takes seconds to import and an exported encoder runs without it."""
    name = digest(architecture, version("timm"))
    with suppress(OSError):  # A full or read-only cache only costs time.
        if cached := read_cache(cache_folder("timm") / name):
            return cached
    import timm

    usual = timm.get_pretrained_cfg(architecture) or timm.models.PretrainedCfg()
    defaults = {"input_size": usual.input_size, "mean": usual.mean, "std": usual.std}
    with suppress(OSError):
        write_cache(cache_folder("timm") / name, defaults)
    return defaults


def _pinned_file(spec: EncoderSpec, *names: str) -> Path:
    hub_id, pins = str(spec.hub_id), spec.pins
    revision = spec.revision or (pins.revision_of(hub_id) if pins else None)
    if pins and not revision:  # The hub's cache keeps each file in a folder that is named after its commit.
        revision = pins.settle(hub_id, _download(hub_id, None, names).parent.name)
    return _download(hub_id, revision, names)


def _download(hub_id: str, revision: str | None, names: Sequence[str]) -> Path:
    """Return the first of these files that the repository has."""
    from huggingface_hub import constants

    # This is the documented layout of the hub's cache. Its own function for that imports a whole HTTP client.
    model, commit = Path(constants.HF_HUB_CACHE, f"models--{hub_id.replace('/', '--')}"), revision or "main"
    with suppress(OSError):  # A branch or a tag names its commit.
        commit = (model / "refs" / commit).read_text(encoding="utf-8")
    snapshot = model / "snapshots" / commit
    for name in names:
        with suppress(OSError):
            if (snapshot / name).is_file():
                return snapshot / name
    from huggingface_hub import errors, hf_hub_download  # Slow to import, like timm.

    try:
        for name in names[:-1]:
            with suppress(errors.RemoteEntryNotFoundError):
                return Path(hf_hub_download(hub_id, name, revision=revision))
        return Path(hf_hub_download(hub_id, names[-1], revision=revision))
    except Exception as error:  # The hub lets its HTTP client's own errors through, as from a proxy or a cut download.
        beside = f" Put its {_CONFIG} beside it." if _CONFIG in names else ""
        source = f"{hub_id} at the study's revision {revision}" if revision else hub_id
        raise StudyError(
            f"Cannot fetch {names[0]} of {source} ({str(error.__cause__ or error).strip().partition(chr(10))[0]}). "
            f"Check the id and the network. If the model is gated, ask for access at https://huggingface.co/{hub_id} "
            f"and run `hf auth login`. Or else: {_LOCAL_HINT}{beside}"
        ) from None
