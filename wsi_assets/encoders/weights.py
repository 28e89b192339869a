"""Find an encoder's weights, on disk or on the Hugging Face hub, and settle what its spec leaves open."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from wsi_assets.digests import fingerprint
from wsi_assets.encoders.catalog import EncoderSpec, Pooling, Rgb
from wsi_assets.errors import StudyError


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    """An encoder with nothing left open. Equal blueprints give equal features."""

    architecture: str
    arguments: dict[str, Any] = field(default_factory=dict)
    weights_fingerprint: str
    pooling: Pooling
    input_px: int
    mean: Rgb
    std: Rgb

    def as_json(self) -> dict[str, Any]:
        return {**asdict(self), "mean": list(self.mean), "std": list(self.std)}


def resolve(spec: EncoderSpec, local_weights: Path | None = None) -> tuple[Blueprint, Path]:
    """Return the blueprint and the file with its weights. Only what is not cached is downloaded."""
    blueprint = untrained(spec)
    weights = local_weights or _download(str(spec.hub_id), "model.safetensors")
    return replace(blueprint, weights_fingerprint=fingerprint([weights])), weights


def untrained(spec: EncoderSpec) -> Blueprint:
    config: dict[str, Any] = {}
    if spec.hub_id and not spec.architecture:
        config = json.loads(_download(spec.hub_id, "config.json").read_text(encoding="utf-8"))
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
        mean=spec.mean or tuple(stated["mean"]),
        std=spec.std or tuple(stated["std"]),
    )


def spec_of(blueprint: dict[str, Any]) -> EncoderSpec:
    """Return the spec that resolves to this stored blueprint, given the same weights, with no network."""
    stated = {name: value for name, value in blueprint.items() if name != "weights_fingerprint"}
    return replace(EncoderSpec(**stated), mean=tuple(stated["mean"]), std=tuple(stated["std"]))


def _timm_defaults(architecture: str) -> dict[str, Any]:
    import timm  # Takes seconds, and most runs never need it.

    defaults = timm.get_pretrained_cfg(architecture) or timm.models.PretrainedCfg()
    return dict(defaults.to_dict())


def _download(hub_id: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache  # Slow to import, like timm.

    try:
        cached = try_to_load_from_cache(hub_id, name)
        return Path(cached if isinstance(cached, str) else hf_hub_download(hub_id, name))
    except (OSError, ValueError) as error:  # The hub's HTTP, access and validation errors are all of these.
        raise StudyError(
            f"Cannot fetch {name} of {hub_id} from huggingface.co ({str(error).strip().splitlines()[0]}). "
            "Check the id and the network. For a gated model, accept its terms there and run `hf auth login`. "
            'Or give the encoder a local file: weights = "path/to/model.safetensors".'
        ) from None
