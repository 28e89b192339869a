"""Hash the source that one plug-in uses, and no other, so that two in one file go stale apart.

That is its own definition, whatever that names, and so on, through the owner's other modules too. Where it cannot be
told whom a statement concerns, it counts for all. Exported models hold these hashes, so their values must never change.
"""

import ast
import sys
from collections.abc import Collection, Iterator
from copy import copy
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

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
        self.sought: set[Path] = set()
        """Every file that was looked for. One that is absent now would change an import by appearing."""

    def file_of(self, module: str) -> Path | None:
        top, *below = module.split(".")
        if self._folder:
            self.file_at(self._folder / top)
        base = self._base_of(top)
        return self.file_at(base.joinpath(*below)) if base else None

    def file_at(self, path: Path) -> Path | None:
        """Return the source of the package or module that lies at `path`, given without a suffix."""
        files = (path / "__init__.py", path.with_suffix(".py"))
        self.sought.update(files)
        return next(filter(Path.is_file, files), None)

    def imported(self) -> dict[str, ModuleType]:
        modules = dict(sys.modules)
        tops = {self._package, *(path.stem for path in (self._folder.iterdir() if self._folder else ()))}
        own = {top for top in tops if top in modules and self._base_of(top)}
        return {name: module for name, module in modules.items() if module and name.partition(".")[0] in own}

    def _base_of(self, top: str) -> Path | None:
        """Return where a top-level module lies, less any suffix. A library of the same name comes first."""
        if top in {"wsi_assets", "__main__", *sys.stdlib_module_names}:
            return None
        spec = PathFinder.find_spec(top)
        if spec is None and top == self._package:
            spec = find_spec(top)  # An editable install has a finder of its own.
        if spec is None or not (place := next(iter(spec.submodule_search_locations or ()), spec.origin)):
            return None
        base = Path(place).with_name(top) if spec.submodule_search_locations is None else Path(place)
        return base if top == self._package or base.parent.resolve() == self._folder else None


@dataclass(frozen=True, eq=False)
class _Statement:
    text: str
    """The same whatever the layout, the comments, the docstrings and Python's version."""
    lines: range
    gives: set[str]
    uses: set[str]
    imports: list[tuple[Path, str | None]]
    """The owner's files that it imports from, each with the name that it takes, or None for all."""
    is_import: bool
    has_effects: bool
    """Whether it may change more than the names that it gives, as a call does."""


class Sources:
    """The files of one origin, each read once."""

    def __init__(self, modules: OwnModules, registrations: Collection[Registration]) -> None:
        self._modules, self._registrations = modules, registrations
        self.files: dict[Path, list[_Statement]] = {}

    def fingerprint(self, plugin: Registration) -> str:
        if absent := [path for path in plugin.reads if not path.is_file()]:
            raise StudyError(f"'{plugin.name}' reads {absent[0]}, which is not a file. Correct the path.")
        used: dict[Path, set[_Statement]] = {}
        self._take(plugin.file, [one for one in self._of(plugin.file) if plugin.line in one.lines], used)
        texts = [
            sorted({one.text for one in own if one.is_import})
            + [one.text for one in self.files[file] if one in own and not one.is_import]
            for file, own in used.items()
            if own
        ]
        return digest(sorted(texts), [cached_full_hash([path]) for path in plugin.reads])

    def _take(self, file: Path, waiting: list[_Statement], used: dict[Path, set[_Statement]]) -> None:
        """Add to `used` these statements of the file, and all that they use."""
        statements = self._of(file)
        if file not in used:  # Take what merely importing the file may do to any plug-in.
            used[file] = set()
            registering = {one.line for one in self._registrations if one.file == file}
            waiting += (one for one in statements if one.has_effects and registering.isdisjoint(one.lines))
            for other, _ in (imported for one in statements if one.is_import for imported in one.imports):
                self._take(other, [], used)
        while waiting:
            statement = waiting.pop()
            if statement not in used[file]:
                used[file].add(statement)
                takes_all = statement.uses & _LOOKS_UP_BY_TEXT
                waiting += (one for one in statements if takes_all or one.gives & statement.uses)
                for other, name in statement.imports:
                    self._take(other, [one for one in self._of(other) if name is None or name in one.gives], used)

    def _of(self, file: Path) -> list[_Statement]:
        if file not in self.files:
            self.files[file] = list(self._read(file))
        return self.files[file]

    def _read(self, file: Path) -> Iterator[_Statement]:
        body = list(_top_level(ast.parse(file.read_bytes())))
        assignments = (node for node in body if isinstance(node, ast.Assign | ast.AnnAssign))
        containers = {name for node in assignments if isinstance(node.value, _CONTAINERS) for name in _given(node)}
        for node in body:
            filled = containers & {_changed_in_place(node)}
            first = min(one.lineno for one in (node, *getattr(node, "decorator_list", ())))
            is_bare = isinstance(node, ast.Import) and not node.names[0].asname  # `import torch.nn` gives `torch`.
            yield _Statement(
                text=_text(ast.Import([ast.alias(*_given(node))]) if is_bare else node),
                lines=range(first, (node.end_lineno or first) + 1),
                gives={*_given(node), *filled},
                uses={one.id for one in ast.walk(node) if isinstance(one, ast.Name)},
                imports=[(other, name) for other, name in self._imports(node, file) if other],
                is_import=isinstance(node, ast.Import | ast.ImportFrom),
                has_effects=not filled and _has_effects(node),
            )

    def _imports(self, statement: ast.stmt, importer: Path) -> Iterator[tuple[Path | None, str | None]]:
        def file_of(level: int, *parts: str) -> Path | None:
            if level:
                return self._modules.file_at(importer.parents[level - 1].joinpath(*parts))
            return self._modules.file_of(".".join(parts))

        def whole(level: int, parts: list[str]) -> Iterator[tuple[Path | None, None]]:
            """`import a.b` gives a as well."""
            return ((file_of(level, *parts[:end]), None) for end in range(bool(parts), len(parts) + 1))

        for node in ast.walk(statement):
            if isinstance(node, ast.Import):
                yield from (one for alias in node.names for one in whole(0, alias.name.split(".")))
            elif isinstance(node, ast.ImportFrom):
                parts = node.module.split(".") if node.module else []
                for name in (alias.name for alias in node.names):
                    named = [(file_of(node.level, *parts), name), (file_of(node.level, *parts, name), None)]
                    yield from whole(node.level, parts) if name == "*" else named


def _top_level(module: ast.Module) -> Iterator[ast.stmt]:
    """Yield one import for each name, so that adding a name for one plug-in leaves the others alone."""
    for node in _without_docstring(module.body):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                single = copy(node)
                single.names = [alias]
                yield single
        elif not (isinstance(node, ast.If) and not node.orelse and ast.unparse(node.test) == "__name__ == '__main__'"):
            yield node


def _given(node: ast.AST) -> Iterator[str]:
    if isinstance(node, _DEFINITIONS):
        yield node.name
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        yield node.id
    else:
        yield from (name for child in ast.iter_child_nodes(node) for name in _given(child))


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
