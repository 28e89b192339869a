"""A trained aggregator on disk: safetensors, with the JSON that rebuilds its network beside it."""

import json
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from safetensors.torch import load_file, save_file

from wsi_assets.digests import stat_signature
from wsi_assets.models.aggregator import Aggregator, build_model
from wsi_assets.models.descriptions import description_of, read_description
from wsi_assets.plugins.plugin import Plugin


def save_model(model: Aggregator, path: Path) -> None:
    # A plug-in's layers may share a tensor, which safetensors refuses.
    save_file({name: tensor.cpu().contiguous().clone() for name, tensor in model.state_dict().items()}, path)
    path.with_suffix(".json").write_text(
        json.dumps(description_of(model.width, model.recipe), indent=2), encoding="utf-8"
    )


def load_model(path: Path, plugin: Plugin | None = None) -> Aggregator:
    """`plugin` says where the code of a plug-in's model is. The checkpoint itself never does."""
    width, recipe = read_description(path)
    if plugin and recipe.plugin:
        recipe = replace(recipe, plugin=replace(recipe.plugin, origin=plugin.origin))
    model = build_model(width, recipe)
    model.load_state_dict(load_file(path))
    return model.eval()


def cached_model(path: Path, plugin: Plugin | None) -> Aggregator:
    return _cached_model(path, plugin, stat_signature([path, path.with_suffix(".json")]))


def start_from(model: Aggregator, path: Path) -> None:
    """Take a checkpoint's weights and feature scaling, but no layer whose shape follows the number of outputs."""
    more_classes = tuple(map(str, range(model.objective.outputs + 2)))
    wider = build_model(model.width, replace(model.recipe, classes=more_classes, outcome=None)).state_dict()
    own = model.state_dict()
    inner = {name for name, tensor in wider.items() if name in own and tensor.shape == own[name].shape}
    kept = {
        name: tensor for name, tensor in load_file(path).items() if name in inner and tensor.shape == own[name].shape
    }
    model.load_state_dict(kept, strict=False)
    model.has_its_scaling = True


@lru_cache(maxsize=16)
def _cached_model(path: Path, plugin: Plugin | None, _stat: str) -> Aggregator:
    return load_model(path, plugin)
