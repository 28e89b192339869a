"""A plug-in: how it is registered and tried, and how plans, tasks and models refer to it without its code."""

import inspect
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

from wsi_assets.digests import digest
from wsi_assets.errors import StudyError
from wsi_assets.shipped import cache_folder

Target = TypeVar("Target", bound=Callable[..., Any])
_NOTES = "__wsi_assets_plugins__"


class Origin(NamedTuple):
    """What to import: a file, or a module. It always comes from the user, and never from a model's folder."""

    name: str
    """A file's name, or a module's."""
    folder: Path | None = None
    """Where that lies, with any modules of the owner's that it imports. None for an installed package."""

    @property
    def is_file(self) -> bool:
        return self.name.endswith(".py")

    @property
    def package(self) -> str | None:
        return None if self.is_file else self.name.partition(".")[0]

    def __str__(self) -> str:
        return str(self.folder / self.name) if self.folder and self.is_file else self.name


@dataclass(frozen=True)
class Plugin:
    kind: str
    """Such as "encoder". Each kind has names of its own."""
    name: str
    fingerprint: str
    """Of all the source that it uses."""
    origin: Origin | None = field(default=None, compare=False)
    """It takes a worker to the code. None where nobody has said where that is."""

    def as_json(self) -> dict[str, str]:
        return {"kind": self.kind, "name": self.name, "fingerprint": self.fingerprint}

    def as_input(self) -> tuple[str, str]:
        return "plug-in", digest(self.as_json())

    def __str__(self) -> str:
        return f"{self.kind} plug-in '{self.name}'"


@dataclass(frozen=True, kw_only=True)
class Registration:
    kind: str
    name: str
    target: Callable[..., Any]
    options: object
    """Whatever its kind needs to know without calling it."""
    reads: tuple[Path, ...]
    file: Path
    line: int
    """Of the module's statement that registered it."""


def registering(
    kind: str,
    name: str,
    *,
    built_in: Collection[str],
    options: object = None,
    reads: Sequence[str | PathLike[str]] = (),
) -> Callable[[Target], Target]:
    """Return the decorator for one plug-in. It only leaves a note in the module, so importing one changes nothing."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]*", name):
        raise StudyError(f"register_{kind} takes a name of letters, digits, '_' and '-', as in (\"my_{kind}\").")
    if name in built_in:
        raise StudyError(f"'{name}' is a built-in {kind}. Give the plug-in another name.")

    def register(target: Target) -> Target:
        if not callable(target):
            raise StudyError(f"register_{kind} goes above a function or a class.")
        frame = inspect.currentframe()
        while frame and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        if frame:
            file = Path(frame.f_code.co_filename)
            files = tuple(file.parent / one for one in ([reads] if isinstance(reads, str | PathLike) else reads))
            note = Registration(
                kind=kind, name=name, target=target, options=options, reads=files, file=file, line=frame.f_lineno
            )
            frame.f_globals.setdefault(_NOTES, []).append(note)
        return target

    return register


def registered_in(module: ModuleType) -> list[Registration]:
    return list(vars(module).get(_NOTES, ()))


def try_once(plugin: Plugin, conditions: object, trial: Callable[[], object]) -> None:
    """Run the trial, unless it has passed before. Building a network may take a minute, too long for each `status`."""
    name = digest(plugin.as_json(), conditions)
    with suppress(OSError):
        if (cache_folder("plugins") / name).exists():
            return
    trial()
    with suppress(OSError):  # A full or read-only cache only costs time.
        (cache_folder("plugins") / name).touch()
