"""Answer a `run` that has nothing to do from the last one's receipt, with no plan, plug-in or heavy library.

A receipt holds a snapshot of all that its run read and wrote, and what that run printed of the results.
"""

import os
import shutil
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TextIO, cast

from wsi_assets.digests import digest, stat_signature
from wsi_assets.drafts import read_cache, write_cache
from wsi_assets.engine.snapshots import RECEIPT, Snapshot
from wsi_assets.shipped import PACKAGE
from wsi_assets.study import study_folder

_VARIABLES = ("WSI_ASSETS_", "HOME", "XDG_")
"""How the names begin of those that say where a file is."""


class Receipt:
    def __init__(self, path: Path, names: Collection[str]) -> None:
        self.folder = study_folder(path)
        self._file = self.folder / "store" / RECEIPT
        self._circumstances = digest(str(self.folder), sorted(names), _installation(), _terminal())
        self._printed: list[tuple[str, str]] = []

    def repeat(self, *, strict: bool) -> int | None:
        """Print what a whole run would, and return its exit code. Return None if anything may have changed."""
        last = read_cache(self._file)
        if last.get("circumstances") != self._circumstances or not Snapshot(**last["snapshot"]).is_current():
            return None
        for stream, text in last["printed"]:
            print(text, end="", file=getattr(sys, stream), flush=True)
        return int(strict and last["unusable"] > 0)

    @contextmanager
    def copying(self) -> Iterator[None]:
        """Keep what is printed within, to be repeated."""
        out, err = (cast(TextIO, _Copier(stream, self._printed)) for stream in ("stdout", "stderr"))
        with redirect_stdout(out), redirect_stderr(err):
            yield

    def save(self, snapshot: Snapshot, *, headline: str, unusable: int) -> None:
        printed = [("stderr", f"{headline}\n"), *self._printed]
        content = {"snapshot": asdict(snapshot), "printed": printed, "unusable": unusable}
        with suppress(OSError):  # A full disk only costs time.
            write_cache(self._file, {"circumstances": self._circumstances, **content})


class _Copier:
    def __init__(self, name: str, printed: list[tuple[str, str]]) -> None:
        self._name, self._stream, self._printed = name, getattr(sys, name), printed

    def write(self, text: str) -> int:
        self._printed.append((self._name, text))
        return int(self._stream.write(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _installation() -> object:
    """Any package may bring a plug-in, and another user may lack the right to a file."""
    packages = sorted(package for entry in sys.path for package in Path(entry).glob("*.*-info"))
    variables = {name: value for name, value in os.environ.items() if name.startswith(_VARIABLES)}
    return str(PACKAGE), sys.executable, os.environ.get("PYTHONPATH"), stat_signature(packages), variables, os.getuid()


def _terminal() -> object:
    return [stream.isatty() and shutil.get_terminal_size().columns for stream in (sys.stdout, sys.stderr)]
