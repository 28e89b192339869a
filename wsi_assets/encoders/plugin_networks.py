"""Build a plug-in's network, try it, and keep the weights that it comes with as a file like any other encoder's."""

import hashlib
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save
from torch import nn

from wsi_assets.digests import cached_full_hash, digest
from wsi_assets.drafts import replace_bytes
from wsi_assets.errors import StudyError, some_of
from wsi_assets.plugins.finding import code_of
from wsi_assets.plugins.importing import blaming_plugin
from wsi_assets.plugins.plugin import Plugin
from wsi_assets.shipped import cache_folder

_TRIAL_BATCHES = (1, 2)
_OWN_WEIGHTS: dict[Plugin, tuple[Path, str]] = {}


def build_plugin(plugin: Plugin, input_px: int, weights: Path | None) -> nn.Module:
    """What it leaves at random is the same in every process. It is tried, so that a fault is told in plain words."""
    found = code_of(plugin)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        with blaming_plugin(f"The {plugin} cannot be built", found.plugin.origin):
            if not isinstance(network := found.registration.target(), nn.Module):
                raise StudyError(f"it gives a {type(network).__name__}, and should give a torch.nn.Module")
            network.cpu().float().eval()
        for count in _TRIAL_BATCHES:
            _try(found.plugin, network, torch.randn(count, 3, input_px, input_px))
    if weights:
        with blaming_plugin(f"{weights} does not load into the {plugin}", found.plugin.origin):
            absent, extra = network.load_state_dict(_read_state(weights), strict=False)
            if odd := [*absent, *extra]:
                raise StudyError(f"only one of them has {some_of(odd, 3)}")
    return network


def own_weights(plugin: Plugin, input_px: int) -> Path:
    """Return a file of the weights that it has once built. Features record its hash, and a model takes a copy."""
    path, known = _OWN_WEIGHTS.get(plugin, (None, None))
    if path and path.is_file() and cached_full_hash([path]) == known:
        return path
    network = build_plugin(plugin, input_px, None)
    with blaming_plugin(f"The weights of the {plugin} cannot be saved", plugin.origin):
        # Cloned, since safetensors refuses tied weights.
        content = save({name: value.contiguous().clone() for name, value in network.state_dict().items()})
    path = cache_folder("plugins") / f"{digest(hashlib.sha256(content).hexdigest())}.safetensors"
    if not path.is_file() or path.read_bytes() != content:
        replace_bytes(path, content)
    _OWN_WEIGHTS[plugin] = path, cached_full_hash([path])
    return path


def _try(plugin: Plugin, network: nn.Module, images: torch.Tensor) -> None:
    shape = list(images.shape)
    with blaming_plugin(f"The {plugin} fails on images shaped {shape}", plugin.origin), torch.no_grad():
        features = network(images)
    if not isinstance(features, torch.Tensor):
        given = f"a {type(features).__name__}"
    elif features.ndim != 2 or len(features) != len(images) or not features.numel():
        given = f"the shape {list(features.shape)}"
    elif not features.is_floating_point() or not features.isfinite().all():
        given = "whole numbers, NaN or infinity"
    else:
        return
    raise StudyError(
        f"The {plugin} gives {given} for images shaped {shape}. "
        f"It should give one tensor of finite floats, shaped [{len(images)}, feature_dim]."
    )


def _read_state(weights: Path) -> Any:
    if weights.suffix == ".safetensors":
        return load_file(weights)
    return torch.load(weights, map_location="cpu", weights_only=True)
