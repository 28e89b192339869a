"""Folders that are handed to a user whole, and never over anything of theirs."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from wsi_assets.errors import StudyError


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """Yield a draft that becomes `target`."""
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise StudyError(f"{target} already holds something. Name a new folder.")
    (target := target.resolve()).parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".exporting-", dir=target.parent) as scratch:
        shutil.copymode(target.parent, scratch)  # What is exported into a shared folder belongs to its group.
        (draft := Path(scratch, "draft")).mkdir()
        yield draft
        draft.replace(target)
