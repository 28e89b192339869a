"""Try a plug-in before any work, once for each version of its source."""

from collections.abc import Callable
from contextlib import suppress

from wsi_assets.digests import digest
from wsi_assets.plugins.plugin import Plugin
from wsi_assets.shipped import cache_folder


def try_once(plugin: Plugin, conditions: object, trial: Callable[[], object]) -> None:
    """Run the trial, unless it has passed before. Building a network may take a minute, too long for each `status`."""
    name = digest(plugin.as_json(), conditions)
    with suppress(OSError):
        if (cache_folder("plugins") / name).exists():
            return
    trial()
    with suppress(OSError):  # A full or read-only cache only costs time.
        (cache_folder("plugins") / name).touch()
