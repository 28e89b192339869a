"""From a name in a study to a plug-in, and from a plug-in in a task or a model to its code."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from importlib.metadata import entry_points
from os import PathLike, fspath
from pathlib import Path
from typing import NamedTuple

from wsi_assets.errors import StudyError
from wsi_assets.plugins.importing import Found, imported_so_far, plugins_in
from wsi_assets.plugins.plugin import Origin, Plugin

ENTRY_POINT_GROUP = "wsi_assets.plugins"


class Installed(NamedTuple):
    found: list[Found]
    faults: list[StudyError]
    """One broken package must not stop a study that uses another."""


class Plugins:
    """The files and modules that a user has named, imported at once, and behind them the installed packages."""

    def __init__(self, sources: Iterable[str | PathLike[str]] = (), folder: Path = Path()) -> None:
        self.named = [found for source in sources for found in plugins_in(_origin_of(source, folder))]
        for plugin, _ in self.named:
            _only(self.named, plugin.kind, plugin.name)

    def names(self, kind: str) -> list[str]:
        return list(dict.fromkeys(plugin.name for plugin, _ in self.named if plugin.kind == kind))

    def find(self, kind: str, name: str) -> Found | None:
        """Find a plug-in.

        Ask only for a name that is not built in, since importing installed packages may take seconds.
        """
        if found := _only(self.named, kind, name):
            return found
        offered, faults = installed()
        if (found := _only(offered, kind, name)) is None and faults:
            raise StudyError(
                f"There is no {kind} '{name}', unless it is in an installed package that fails. {faults[0]}"
            )
        return found


def installed() -> Installed:
    result = Installed([], [])
    for module in sorted({point.module for point in entry_points(group=ENTRY_POINT_GROUP)}):
        try:
            result.found.extend(plugins_in(Origin(module)))
        except StudyError as fault:
            result.faults.append(fault)
    return result


def stated_plugin(stated: Mapping[str, str]) -> Plugin:
    """Read `Plugin.as_json`. This imports nothing: it gets an origin only from what the user has had imported."""
    plugin = Plugin(stated["kind"], stated["name"], stated["fingerprint"])
    rivals = _rivals(imported_so_far(), plugin.kind, plugin.name)
    best = next((one for one in rivals if one.plugin == plugin), rivals[-1] if rivals else None)
    return replace(plugin, origin=best.plugin.origin if best else None)


def code_of(plugin: Plugin) -> Found:
    """Import a plug-in in this process, and refuse it unless its source is the one that was fingerprinted."""
    offered, faults = (plugins_in(plugin.origin), []) if plugin.origin else installed()
    rivals = _rivals(offered, plugin.kind, plugin.name)
    if same := [found for found in rivals if found.plugin == plugin]:
        return same[0]
    if rivals:
        other = rivals[0].plugin
        raise StudyError(
            f"The {plugin} in {other.origin} has changed: its source is {other.fingerprint[:8]}, and this needs "
            f"{plugin.fingerprint[:8]}. A model works only with the source that trained it: restore that, or deploy a "
            "model that was trained since. If it was edited during this run, run again."
        )
    raise StudyError(
        f"This needs the {plugin}, and a model never loads code by itself. Name its file with --plugin FILE, or in "
        f"the plugins of study.toml or of `score`, or install its package.{''.join(f' {one}' for one in faults[:1])}"
    )


def _origin_of(source: str | PathLike[str], folder: Path) -> Origin:
    if not (text := fspath(source)).endswith(".py") and all(part.isidentifier() for part in text.split(".")):
        return Origin(text, folder.resolve())
    path = (folder / Path(text).expanduser()).resolve()
    if path.suffix != ".py" or not path.is_file():
        raise StudyError(f"The plug-in {path} is not a Python file that exists. Name a .py file, or a module.")
    return Origin(path.name, path.parent)


def _rivals(offered: Iterable[Found], kind: str, name: str) -> list[Found]:
    return [found for found in offered if (found.plugin.kind, found.plugin.name) == (kind, name)]


def _only(offered: Iterable[Found], kind: str, name: str) -> Found | None:
    """Return the one plug-in of this name, and refuse two.

    The same one may be offered twice, by a file that imports it.
    """
    distinct = list({found.plugin: found for found in _rivals(offered, kind, name)}.values())
    if len(distinct) > 1:
        places = " and ".join(f"{one.registration.file}, line {one.registration.line}" for one in distinct[:2])
        raise StudyError(f"Two plug-ins register the {kind} '{name}': {places}. Rename one.")
    return distinct[0] if distinct else None
