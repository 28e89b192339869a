"""Which modules belong to a plug-in's owner, as opposed to the libraries that it uses."""

import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType


class OwnModules:
    """The modules in one folder, and all those of one package. Nothing here imports them."""

    def __init__(self, folder: Path | None, package: str | None = None) -> None:
        self._folder, self._package = folder, package

    def file_of(self, module: str) -> Path | None:
        top, *below = module.split(".")
        if (base := self._base_of(top)) is None:
            return None
        return module_file(base.joinpath(*below))

    def imported(self) -> dict[str, ModuleType]:
        modules = dict(sys.modules)
        tops = {self._package, *(path.stem for path in (self._folder.iterdir() if self._folder else ()))}
        own = {top for top in tops if top in modules and self._base_of(top)}
        return {name: module for name, module in modules.items() if module and name.partition(".")[0] in own}

    def _base_of(self, top: str) -> Path | None:
        """Return where a top-level module lies, less any suffix. A library of the same name comes first."""
        if top in {"wsi_assets", "__main__", *sys.stdlib_module_names}:
            return None
        if (spec := PathFinder.find_spec(top)) is None and top == self._package:
            spec = find_spec(top)  # An editable install has a finder of its own.
        if spec is None or not (place := next(iter(spec.submodule_search_locations or ()), spec.origin)):
            return None
        base = Path(place).with_name(top) if spec.submodule_search_locations is None else Path(place)
        return base if top == self._package or base.parent.resolve() == self._folder else None


def module_file(path: Path) -> Path | None:
    """Return the source of the package or module that lies at `path`, given without a suffix."""
    return next((file for file in (path / "__init__.py", path.with_suffix(".py")) if file.is_file()), None)
