"""Write a file or a folder whole or not at all, even if the power is cut. Every such write comes here.

It is made as a draft under another name, flushed to the disk, and renamed. Small JSON files carry a checksum too.
"""

import errno
import json
import os
import shutil
import subprocess
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import gettempdir
from typing import Any

Json = dict[str, Any]
_HEAD, _TAIL = b'{"crc":"%08x","data":', b"}\n"
_HEAD_BYTES = len(_HEAD % 0)


@contextmanager
def replacing(path: Path, *, over_folder: bool = False) -> Iterator[Path]:
    """Yield where to write a file or make a folder. That becomes `path`, unless the writing fails.

    With `over_folder` the draft is an empty folder, which replaces whatever folder is there. The caller must then hold
    a lock, and so the draft can have a fixed name, under which the next writer clears what a killed one left.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft") if over_folder else path.with_name(f".{uuid.uuid4().hex}.draft")
    if over_folder:
        discard(draft)
        draft.mkdir()
    try:
        yield draft
        put_in_place(draft, path, over_folder=over_folder)
    finally:
        discard(draft)


def replace_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content)


def put_in_place(draft: Path, path: Path, *, over_folder: bool = False) -> None:
    """End `replacing`, or a draft that had to be made elsewhere: flush it to the disk, and only then rename it."""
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
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def removed_afterwards(path: Path) -> Iterator[Path]:
    """Have a shell remove it when we say so, or when `kill -9` closes our end of its pipe."""
    command = ["sh", "-c", 'read _; rm -rf -- "$0"', str(path)]
    remover = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    try:
        yield path
    finally:
        remover.communicate(b"\n")


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with removed_afterwards(Path(gettempdir(), f"wsi-assets-{uuid.uuid4().hex[:12]}")) as folder:
        folder.mkdir(mode=0o700)
        yield folder


def write_cache(path: Path, content: Json, *, flush: bool = True) -> None:
    """Leave out the `flush` where there are thousands of such files, and a torn one only costs work."""
    if flush:
        replace_bytes(path, with_checksum(content))
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(with_checksum(content))


def read_cache(path: Path) -> Json:
    """Return what `write_cache` wrote. An absent or damaged file reads as empty, so keep no record this way."""
    try:
        return verified(path.read_bytes()) or {}
    except FileNotFoundError:
        return {}


def with_checksum(content: Json) -> bytes:
    """Return one line of JSON."""
    data = json.dumps(content, separators=(",", ":")).encode()
    return _HEAD % zlib.crc32(data) + data + _TAIL


def verified(line: bytes) -> Json | None:
    """Undo `with_checksum`. Return None if any byte has changed."""
    data = line[_HEAD_BYTES : -len(_TAIL)]
    return dict(json.loads(data)) if data and line == _HEAD % zlib.crc32(data) + data + _TAIL else None
