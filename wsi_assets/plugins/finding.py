"""Find a plug-in by its name or its reference, and import it afresh once its source has changed.

Sensors, notebooks and Dask workers outlive many edits, and must never run old code under a new fingerprint.
"""

import importlib
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from importlib.metadata import entry_points
from os import PathLike, fspath
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from wsi_assets.digests import cached_full_hash, text_hash
from wsi_assets.errors import StudyError, describe, is_full_disk
from wsi_assets.plugins.fingerprints import OwnModules, Sources
from wsi_assets.plugins.plugin import Origin, Plugin, Registration, registered_in

_ADDED_TO_PATH: set[str] = set()
_LOCK = threading.RLock()


class Found(NamedTuple):
    plugin: Plugin
    registration: Registration


class _Imported(NamedTuple):
    found: list[Found]
    hashes: dict[Path, str | None]
    modules: set[str]


_IMPORTED: dict[Origin, _Imported] = {}


def _plugins_in(origin: Origin) -> list[Found]:
    with _LOCK:
        last = _IMPORTED.get(origin)
        if last is None or last.hashes != _hashes(last.hashes):
            with blaming_plugin(f"The plug-in {origin} cannot be loaded", origin):
                _IMPORTED[origin] = _import(origin)
        return _IMPORTED[origin].found


@contextmanager
def blaming_plugin(fault: str, origin: Origin | None) -> Iterator[None]:
    """Run the owner's code. What it raises becomes one message, with its line, and what it prints spoils no CSV."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        if is_full_disk(error) or isinstance(error, MemoryError):
            raise
        detail = " ".join(describe(error).split())[:400].rstrip(".")
        raise StudyError(f"{fault}: {detail}{_place_of(error, origin)}.") from error


def _import(origin: Origin) -> _Imported:
    _prefer_folder(origin.folder)
    importlib.invalidate_caches()
    own = OwnModules(origin.folder, origin.package)
    for name in _outdated_modules(origin):
        sys.modules.pop(name, None)
    # Python would trust bytecode after an edit within the same second that keeps the file's size.
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        module = _run_file(Path(str(origin))) if origin.is_file else importlib.import_module(origin.name)
    finally:
        sys.dont_write_bytecode = before
    modules = own.imported() | {module.__name__: module}
    registrations = [one for own_module in modules.values() for one in registered_in(own_module)]
    sources = Sources(own, registrations)
    found = [Found(Plugin(one.kind, one.name, sources.fingerprint(one), origin), one) for one in registrations]
    if not found:
        raise StudyError("it registers nothing. Put a decorator such as @wsi_assets.register_encoder(NAME) in it")
    files = [Path(file) for one in modules.values() if (file := getattr(one, "__file__", None))]
    files += [*sources.files, *own.sought, *(path for one in registrations for path in one.reads)]
    return _Imported(found, _hashes(files), set(modules))


def _outdated_modules(origin: Origin) -> set[str]:
    """Return the modules to import anew: this origin's may be edited, and other folders' may have the same names."""
    earlier = (own for other, own in _IMPORTED.items() if other == origin or (other.folder and origin.folder))
    in_its_folder = OwnModules(origin.folder).imported()  # A failed import leaves some, as does a notebook.
    return {*in_its_folder, *(name for own in earlier for name in own.modules)}


def _prefer_folder(folder: Path | None) -> None:
    """Put the folder on `sys.path`: after the libraries, so that it hides none, and before other plug-ins' folders."""
    if folder is None or (str(folder) in sys.path and str(folder) not in _ADDED_TO_PATH):
        return
    _ADDED_TO_PATH.add(str(folder))
    others = [entry for entry in sys.path if entry in _ADDED_TO_PATH and entry != str(folder)]
    sys.path[:] = [*(entry for entry in sys.path if entry not in _ADDED_TO_PATH), str(folder), *others]


def _run_file(path: Path) -> ModuleType:
    module = ModuleType(f"wsi_assets_plugin_{text_hash(str(path))}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _hashes(files: Iterable[Path]) -> dict[Path, str | None]:
    return {file: cached_full_hash([file]) if file.is_file() else None for file in files}


def _place_of(error: BaseException, origin: Origin | None) -> str:
    """Name the owner's last line before the error. A SyntaxError names its own."""
    if origin is None:
        return ""
    modules = OwnModules(origin.folder, origin.package).imported().values()
    files = {str(origin), *(getattr(one, "__file__", None) for one in modules)}
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in files]
    return f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""


class Plugins:
    """The files and modules that a user has named, imported at once, and behind them the installed packages."""

    def __init__(self, sources: Iterable[str | PathLike[str]] = (), folder: Path = Path()) -> None:
        self.named = [found for source in sources for found in _plugins_in(_origin_of(source, folder))]
        for plugin, _ in self.named:
            _only(self.named, plugin.kind, plugin.name)

    def names(self, kind: str) -> list[str]:
        return list(dict.fromkeys(plugin.name for plugin, _ in self.named if plugin.kind == kind))

    def find(self, kind: str, name: str) -> Found | None:
        """Ask only for a name that is not built in, since importing installed packages may take seconds."""
        if found := _only(self.named, kind, name):
            return found
        offered, faults = installed()
        found = _only(offered, kind, name)
        if not found and faults:
            raise StudyError(
                f"There is no {kind} '{name}', unless it is in an installed package that fails. {faults[0]}"
            )
        return found


def installed() -> tuple[list[Found], list[StudyError]]:
    """Return the plug-ins of installed packages, and their faults. A broken one must not stop users of another."""
    found, faults = [], []
    for module in sorted({point.module for point in entry_points(group="wsi_assets.plugins")}):
        try:
            found += _plugins_in(Origin(module))
        except StudyError as fault:
            faults.append(fault)
    return found, faults


def imported_files() -> list[Path]:
    """Return every file that the plug-ins of this process were fingerprinted from."""
    with _LOCK:
        return [file for one in _IMPORTED.values() for file in one.hashes]


def stated_plugin(stated: Mapping[str, str]) -> Plugin:
    """Read `Plugin.as_json`. This imports nothing: it gets an origin only from what the user has had imported."""
    plugin = Plugin(stated["kind"], stated["name"], stated["fingerprint"])
    with _LOCK:
        rivals = _rivals((found for one in _IMPORTED.values() for found in one.found), plugin.kind, plugin.name)
    best = next((one for one in rivals if one.plugin == plugin), rivals[-1] if rivals else None)
    return replace(plugin, origin=best.plugin.origin if best else None)


def code_of(plugin: Plugin) -> Found:
    """Import a plug-in in this process, and refuse it unless its source is the one that was fingerprinted."""
    offered, faults = (_plugins_in(plugin.origin), []) if plugin.origin else installed()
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
    text = fspath(source)
    if not text.endswith(".py") and all(part.isidentifier() for part in text.split(".")):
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
