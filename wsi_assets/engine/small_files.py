"""Small JSON files that are replaced whole, and that show when they are damaged."""

import json
import zlib
from pathlib import Path
from typing import Any

from wsi_assets.drafts import replace_bytes

Json = dict[str, Any]
_HEAD, _TAIL = b'{"crc":"%08x","data":', b"}\n"
_HEAD_BYTES = len(_HEAD % 0)


def with_checksum(content: Json) -> bytes:
    """Return one line of JSON."""
    data = json.dumps(content, separators=(",", ":")).encode()
    return _HEAD % zlib.crc32(data) + data + _TAIL


def verified(line: bytes) -> Json | None:
    """Undo `with_checksum`. Return None if any byte has changed."""
    data = line[_HEAD_BYTES : -len(_TAIL)]
    return dict(json.loads(data)) if data and line == _HEAD % zlib.crc32(data) + data + _TAIL else None


def read_cache(path: Path) -> Json:
    """Return what `write_cache` wrote. An absent or damaged file reads as empty, so keep no record this way."""
    try:
        return verified(path.read_bytes()) or {}
    except FileNotFoundError:
        return {}


def write_cache(path: Path, content: Json) -> None:
    replace_bytes(path, with_checksum(content))


def replace_text(path: Path, text: str) -> None:
    replace_bytes(path, text.encode())
