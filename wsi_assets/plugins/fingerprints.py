"""Hash the source that one plug-in uses, and no other, so that two in one file go stale apart.

That is its own definition, whatever that names, and so on, through the owner's other modules too. Where it cannot be
told whom a statement concerns, it counts for all.
"""

import ast
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from wsi_assets.digests import cached_full_hash, digest
from wsi_assets.errors import StudyError
from wsi_assets.plugins.plugin import Registration

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_CONTAINERS = (ast.Dict, ast.List, ast.Set)
_HARMLESS_DECORATORS = {"dataclass", "cache", "lru_cache", "contextmanager", "no_grad", "inference_mode"}
_LOOKS_UP_BY_TEXT = {"globals", "eval", "exec"}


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


class Import(NamedTuple):
    module: str
    level: int
    name: str | None
    """What is taken from the module. None for all of it."""


@dataclass(frozen=True, eq=False)
class Statement:
    text: str
    """The same whatever the layout, the comments, the docstrings and Python's version."""
    lines: range
    gives: frozenset[str]
    uses: frozenset[str]
    imports: tuple[Import, ...]
    is_import: bool
    has_effects: bool
    """Whether it may change more than the names that it gives, as a call does."""


def statements_of(source: bytes) -> list[Statement]:
    body = [one for node in _without_docstring(ast.parse(source).body) for one in _split(node) if not _is_script(one)]
    containers = {name for node in body if _holds_container(node) for name in _given(node)}
    return [_statement(node, containers) for node in body]


def _statement(node: ast.stmt, containers: set[str]) -> Statement:
    filled = {name} & containers if (name := _changed_in_place(node)) else set()
    first = min(one.lineno for one in (node, *getattr(node, "decorator_list", ())))
    return Statement(
        text=_text(_bare_import(node)),
        lines=range(first, (node.end_lineno or first) + 1),
        gives=frozenset(_given(node)) | filled,
        uses=frozenset(one.id for one in ast.walk(node) if isinstance(one, ast.Name)),
        imports=tuple(_imports(node)),
        is_import=isinstance(node, ast.Import | ast.ImportFrom),
        has_effects=not filled and _has_effects(node),
    )


def _split(node: ast.stmt) -> Iterator[ast.stmt]:
    """One import for each name, so that adding a name for one plug-in leaves the others alone."""
    if not isinstance(node, ast.Import | ast.ImportFrom):
        yield node
        return
    for alias in node.names:
        (single := deepcopy(node)).names = [alias]
        yield single


def _bare_import(node: ast.stmt) -> ast.stmt:
    """`import torch.nn` gives the same name as `import torch`."""
    if isinstance(node, ast.Import) and not node.names[0].asname:
        return ast.Import([ast.alias(node.names[0].name.partition(".")[0])])
    return node


def _given(node: ast.AST) -> Iterator[str]:
    if isinstance(node, _DEFINITIONS):
        yield node.name
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        yield node.id
    else:
        yield from (name for child in ast.iter_child_nodes(node) for name in _given(child))


def _imports(node: ast.stmt) -> Iterator[Import]:
    for one in ast.walk(node):
        if isinstance(one, ast.Import):
            yield from (Import(alias.name, 0, None) for alias in one.names)
        elif isinstance(one, ast.ImportFrom):
            yield from (Import(one.module or "", one.level, None if own.name == "*" else own.name) for own in one.names)


def _has_effects(node: ast.stmt) -> bool:
    match node:
        case ast.Import() | ast.ImportFrom():
            return node.names[0].name == "*"
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            called = (one.func if isinstance(one, ast.Call) else one for one in node.decorator_list)
            return any(ast.unparse(one).rpartition(".")[2] not in _HARMLESS_DECORATORS for one in called)
        case ast.Assign() | ast.AnnAssign():
            return _changed_in_place(node) is not None
        case ast.Expr(value=ast.Constant()):
            return False
    return True


def _changed_in_place(node: ast.stmt) -> str | None:
    """Return the name in `name[key] = …`, `name.key = …` or `name.method(…)`, or "" if it is harder to tell."""
    match node:
        case ast.Assign(targets=targets):
            stored = [one for target in targets for one in ast.walk(target)]
        case ast.AnnAssign(target=target):
            stored = list(ast.walk(target))
        case ast.Expr(value=ast.Call(func=ast.Attribute() as method)):
            stored = [method]
        case _:
            return None
    match [one.value for one in stored if isinstance(one, ast.Attribute | ast.Subscript)]:
        case []:
            return None
        case [ast.Name(id=name)]:
            return name
    return ""


def _holds_container(node: ast.stmt) -> bool:
    return isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, _CONTAINERS)


def _is_script(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and not node.orelse and ast.unparse(node.test) == "__name__ == '__main__'"


def _without_docstring(body: list[ast.stmt]) -> list[ast.stmt]:
    match body:
        case [ast.Expr(value=ast.Constant(value=str())), *rest]:
            return rest
    return body


def _text(value: object) -> str:
    """`ast.dump` differs between versions of Python, which add fields that are usually empty."""
    if isinstance(value, list):
        return f"[{','.join(map(_text, value))}]"
    if not isinstance(value, ast.AST):
        return ascii(value)
    stated = dict(ast.iter_fields(value))
    if isinstance(value, _DEFINITIONS):
        stated["body"] = _without_docstring(value.body)
    kept = (f"{name}={_text(own)}" for name, own in sorted(stated.items()) if own is not None and own != [])
    return f"{type(value).__name__}({','.join(kept)})"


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
