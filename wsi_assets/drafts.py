"""Put a file or a folder in place whole or not at all, even if the power is cut. Every such write comes here."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield where to write a file or make a folder. That becomes `path`, unless the writing fails."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        yield draft
        put_in_place(draft, path)
    finally:
        discard(draft)


def put_in_place(draft: Path, path: Path, *, over_folder: bool = False) -> None:
    """Flush a draft to the disk, and only then rename it. A folder that holds anything needs `over_folder`."""
    for part in (*draft.rglob("*"), draft):
        if not part.is_symlink():
            sync(part)
    path.parent.mkdir(parents=True, exist_ok=True)
    replaced = draft.with_suffix(".replaced")
    if over_folder:
        discard(replaced)
        with suppress(FileNotFoundError):
            path.rename(replaced)
    draft.replace(path)
    sync(path.parent)
    if over_folder:
        discard(replaced)


def sync(path: Path) -> None:
    """Flush a file's bytes, or a folder's names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in {errno.EINVAL, errno.ENOTSUP}:  # Some network shares cannot flush a folder.
            raise
    finally:
        os.close(descriptor)


def discard(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)


def replace_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content)
