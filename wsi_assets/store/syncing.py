"""Writing that outlasts a power cut."""

import os
from pathlib import Path

from wsi_assets.drafts import replacing


def sync(path: Path) -> None:
    """Flush a file's bytes, or a folder's names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_synced(path: Path, content: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content)
        sync(draft)
    sync(path.parent)


def append_synced(path: Path, content: bytes) -> None:
    with path.open("ab") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
