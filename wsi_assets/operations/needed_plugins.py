"""Which plug-ins a model needs, and whether they are at hand."""

from collections.abc import Iterable
from pathlib import Path

from wsi_assets.plugins.finding import code_of, stated_plugin
from wsi_assets.plugins.plugin import Plugin
from wsi_assets.scoring.model_folder import ModelFolder
from wsi_assets.serving.bag_folders import files_at
from wsi_assets.slides.files import BAG_SUFFIXES


def needed_plugins(model: ModelFolder, *, encodes: bool = True) -> list[Plugin]:
    """Return the plug-ins of the model and its encoder.

    Without `encodes` it is given only bags, and needs no encoder.
    """
    encoders = (member.provenance["encoder"] for member in model.members if encodes and member.encoder_weights)
    stated = [model.plugin, *(encoder.get("plugin") for encoder in encoders)]
    return list(dict.fromkeys(map(stated_plugin, filter(None, stated))))


def require_plugins(model: ModelFolder, paths: Iterable[Path]) -> None:
    """Raise before any work if a plug-in that the model needs for these files is not at hand."""
    if needed_plugins(model):
        encodes = any(file.path.suffix.lower() not in BAG_SUFFIXES for path in paths for file in files_at(path))
        for plugin in needed_plugins(model, encodes=encodes):
            code_of(plugin)
