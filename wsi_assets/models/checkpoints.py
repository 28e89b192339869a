"""A trained aggregator on disk: safetensors, with the JSON that rebuilds its network beside it."""

import json
from dataclasses import asdict, is_dataclass
from functools import lru_cache
from pathlib import Path

from safetensors.torch import load_file, save_file

from wsi_assets.digests import stat_signature
from wsi_assets.models.aggregator import Aggregator, best_device, build_model
from wsi_assets.recipes import ModelRecipe


def save_model(model: Aggregator, path: Path) -> None:
    save_file(model.state_dict(), path)
    description = {"width": model.width, "recipe": asdict(model.recipe)}
    path.with_suffix(".json").write_text(json.dumps(description, indent=2), encoding="utf-8")


def load_model(path: Path) -> Aggregator:
    description = json.loads(path.with_suffix(".json").read_text(encoding="utf-8"))
    stored = description["recipe"]
    tables = {
        name: table(**stored[name])
        for name, table in ModelRecipe.__annotations__.items()
        if is_dataclass(table) and callable(table) and name in stored
    }
    recipe = ModelRecipe(**(stored | tables | {"classes": tuple(stored["classes"])}))
    model = build_model(description["width"], recipe)
    model.load_state_dict(load_file(path))
    return model.to(best_device()).eval()


def cached_model(path: Path) -> Aggregator:
    return _cached_model(path, stat_signature([path, path.with_suffix(".json")]))


@lru_cache(maxsize=16)
def _cached_model(path: Path, _stat: str) -> Aggregator:
    return load_model(path)
