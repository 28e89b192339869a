"""Stable hashes of settings and of file contents."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from wsi_assets.drafts import read_cache, write_cache
from wsi_assets.shipped import cache_folder

_LENGTH = 32
_SMALL_FILE_BYTES = 4 << 20
_WORTH_CACHING_BYTES = 256 << 10
_SAMPLES, _SAMPLE_BYTES = 32, 32 << 10


def digest(*parts: object) -> str:
    """Hash JSON values and dataclasses of them, alike on every machine."""
    return text_hash(_JSON.encode(parts))


def in_digest_order(names: Iterable[str], salt: object) -> list[str]:
    """Sort as by `digest(salt, name)`, but quickly enough to draw ten folds of 10,000 patients for every `status`."""
    head, quoted = _JSON.encode([salt]).removesuffix("]"), json.encoder.encode_basestring_ascii
    return sorted(names, key=lambda name: hashlib.sha256(f"{head}, {quoted(name)}]".encode()).digest())


def text_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:_LENGTH]


def _chosen_fields(record: Any) -> dict[str, object]:
    # Defaults are left out, so that a release which adds a setting leaves stored keys valid.
    values = ((field, getattr(record, field.name)) for field in fields(record) if field.compare)
    return {field.name: value for field, value in values if value != field.default}


_JSON = json.JSONEncoder(sort_keys=True, default=_chosen_fields)


def full_hash(files: Iterable[Path]) -> str:
    """Hash sizes and every byte, never names or times."""
    hasher = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            hasher.update(path.stat().st_size.to_bytes(8))
            hashlib.file_digest(file, lambda: hasher)
    return hasher.hexdigest()[:_LENGTH]


def cached_full_hash(files: Sequence[Path]) -> str:
    """As `full_hash`, but a large file is read once per user, until it changes."""
    if sum(path.stat().st_size for path in files) < _WORTH_CACHING_BYTES:
        return full_hash(files)
    before = stat_signature(files)
    name = digest([str(path.absolute()) for path in files], before)
    with suppress(OSError, KeyError):
        return str(read_cache(cache_folder("hashes") / name)[name])
    found = full_hash(files)
    with suppress(OSError):  # A full or read-only cache only costs time.
        if stat_signature(files) == before:
            write_cache(cache_folder("hashes") / name, {name: found}, flush=False)
    return found


def sample_hash(files: Iterable[Path]) -> str:
    """Hash a sample of each large file. It tells that files differ, and never that they are the same.

    For small files it equals `full_hash`.
    """
    hasher = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            size = file.seek(0, 2)
            hasher.update(size.to_bytes(8))
            if size <= _SMALL_FILE_BYTES:
                file.seek(0)
                hasher.update(file.read())
                continue
            for sample in range(_SAMPLES):
                file.seek((size - _SAMPLE_BYTES) * sample // (_SAMPLES - 1))
                hasher.update(file.read(_SAMPLE_BYTES))
    return hasher.hexdigest()[:_LENGTH]


def is_small(files: Iterable[Path]) -> bool:
    return all(path.stat().st_size <= _SMALL_FILE_BYTES for path in files)


def stat_signature(files: Iterable[Path]) -> str:
    """Hash what `stat` says. The change time catches a copy that kept size and date.

    A link goes by its target, since small bags that were written in one tick of the clock agree in all else.
    """
    stats = [(str(path.readlink()) if path.is_symlink() else path.name, path.stat()) for path in files]
    return digest([(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats])


def random_seed(*parts: object) -> int:
    """Derive a seed from what a task is, so that the order of work cannot change its result."""
    return int(digest(*parts)[:8], 16)
