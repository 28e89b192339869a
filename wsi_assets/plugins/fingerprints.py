"""Hash the source that one plug-in uses, and no other, so that two in one file go stale apart.

That is its own definition, whatever that names, and so on, through the owner's other modules too. Where it cannot be
told whom a statement concerns, it counts for all.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from wsi_assets.digests import cached_full_hash, digest
from wsi_assets.errors import StudyError
from wsi_assets.plugins.own_modules import OwnModules, module_file
from wsi_assets.plugins.registration import Registration
from wsi_assets.plugins.statements import Import, Statement, statements_of

_LOOKS_UP_BY_TEXT = {"globals", "eval", "exec"}


class Sources:
    """The files of one origin, each read once."""

    def __init__(self, modules: OwnModules, registrations: Collection[Registration]) -> None:
        self._modules, self._registrations = modules, registrations
        self._statements: dict[Path, list[Statement]] = {}

    @property
    def files(self) -> list[Path]:
        return list(self._statements)

    def fingerprint(self, plugin: Registration) -> str:
        used: dict[Path, set[Statement]] = defaultdict(set)
        self._enter(plugin.file, used)
        self._take(plugin.file, (one for one in self._of(plugin.file) if plugin.line in one.lines), used)
        if absent := [path for path in plugin.reads if not path.is_file()]:
            raise StudyError(f"'{plugin.name}' reads {absent[0]}, which is not a file. Correct the path.")
        texts = sorted(self._text(file, own) for file, own in used.items() if own)
        return digest(texts, [cached_full_hash([path]) for path in plugin.reads])

    def _of(self, file: Path) -> list[Statement]:
        if file not in self._statements:
            self._statements[file] = statements_of(file.read_bytes())
        return self._statements[file]

    def _text(self, file: Path, used: set[Statement]) -> list[str]:
        imports = {one.text for one in used if one.is_import}
        return [*sorted(imports), *(one.text for one in self._of(file) if one in used and not one.is_import)]

    def _enter(self, file: Path, used: dict[Path, set[Statement]]) -> None:
        """Take what merely importing the file may do to any plug-in."""
        if file in used:
            return
        used[file] = set()
        lines = {one.line for one in self._registrations if one.file == file}
        self._take(file, (one for one in self._of(file) if one.has_effects and lines.isdisjoint(one.lines)), used)
        for imported in (own for one in self._of(file) if one.is_import for own in one.imports):
            for other, _ in self._files_of(imported, file):
                self._enter(other, used)

    def _take(self, file: Path, statements: Iterable[Statement], used: dict[Path, set[Statement]]) -> None:
        waiting = list(statements)
        while waiting:
            if (statement := waiting.pop()) in used[file]:
                continue
            used[file].add(statement)
            takes_all = statement.uses & _LOOKS_UP_BY_TEXT
            waiting += (one for one in self._of(file) if takes_all or one.gives & statement.uses)
            for other, name in (found for own in statement.imports for found in self._files_of(own, file)):
                self._enter(other, used)
                self._take(other, (one for one in self._of(other) if name is None or name in one.gives), used)

    def _files_of(self, imported: Import, importer: Path) -> list[tuple[Path, str | None]]:
        """Return the owner's files that it reads, each with the name that it takes, or None for all."""

        def file_of(*parts: str) -> Path | None:
            if not imported.level:
                return self._modules.file_of(".".join(parts))
            return module_file(importer.parents[imported.level - 1].joinpath(*parts))

        parts = imported.module.split(".") if imported.module else []
        found: list[tuple[Path | None, str | None]]
        if imported.name is None:  # `import a.b` gives a as well.
            found = [(file_of(*parts[:end]), None) for end in range(bool(parts), len(parts) + 1)]
        else:
            found = [(file_of(*parts), imported.name), (file_of(*parts, imported.name), None)]
        return [(file, name) for file, name in found if file]
