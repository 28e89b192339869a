"""Folders that are handed to a user, and never over anything of theirs."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from wsi_assets.digests import full_hash
from wsi_assets.drafts import replacing
from wsi_assets.errors import StudyError, some_of
from wsi_assets.store.small_files import read_cache, write_cache

_WRITTEN = ".wsi-assets.json"
"""Lists the name and hash of each file that we put into its folder."""


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """Yield a draft that becomes `target`."""
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise StudyError(f"{target} already holds something. Name a new folder.")
    with replacing(target.resolve()) as draft:
        draft.mkdir()
        yield draft


def copy_into(source: Path, target: Path) -> None:
    """Put the files of `source` in the place of those that the last call left in `target`.

    Any other file stays, as does one of ours that has been edited. If such a file is in the way, nothing is written.
    """
    new = {path.relative_to(source).as_posix(): full_hash([path]) for path in source.rglob("*") if path.is_file()}
    written = read_cache(target / _WRITTEN).get("files", []) if target.is_dir() else []
    known = [*written, *new.items()]
    ours = {name: own for name, own in known if (target / name).is_file() and full_hash([target / name]) == own}
    in_the_way = {target / name for name in new.keys() - ours.keys() if os.path.lexists(target / name)}
    in_the_way |= {target / folder for name in new for folder in Path(name).parents if (target / folder).is_file()}
    if in_the_way:
        raise StudyError(
            f"That would replace {some_of(sorted(in_the_way), 3)}, which may be yours. "
            "Move it, or name another folder with --out."
        )
    write_cache(target / _WRITTEN, {"files": [*ours.items(), *new.items()]})  # First, in case we are killed.
    for name in ours.keys() - new.keys():
        (target / name).unlink()
    for name in (name for name in new if ours.get(name) != new[name]):
        with replacing(target / name) as draft:
            shutil.copyfile(source / name, draft)
