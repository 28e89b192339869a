"""List and download objects through fsspec. Whatever goes wrong on the way is raised as `UnreachableError`."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from wsi_assets.digests import digest
from wsi_assets.errors import StudyError, UnreachableError, WsiAssetsError, is_full_disk, missing_extra

_S3 = ("s3://", "s3a://")
_CHUNK_BYTES = 32 << 20
_ATTEMPTS = 2
_HASH_OF_CONTENT = re.compile(r"(?!0{32})[0-9a-f]{32}(-\d+)?")
"""An MD5, or that of an upload's parts. Some gateways give zeros, or a date, for every ETag."""
_STAMPS = ("ETag", "etag", "generation", "LastModified", "last_modified", "mtime", "modify", "created")


class ServerError(UnreachableError):
    """The fault is not of one object, so others would meet it too."""


class RemoteObject(NamedTuple):
    url: str
    size: int
    version: str
    """Two objects of one version hold the same bytes."""


def list_objects(folder: str) -> dict[str, RemoteObject]:
    """Return every object below the URL, by its path within. A listing is whole, or it raises."""
    with _talking(f"{folder} cannot be listed"):
        files, root = _connect(folder)
        # s3fs pages through a prefix and raises. fsspec's own `find` takes a folder that fails for an empty one.
        found = files.find(root, detail=True).values() if folder.startswith(_S3) else _walk(files, root)
        within = {info["name"].removeprefix(f"{root}/"): info for info in found if info["name"] != root}
        return {name: _described(f"{folder}/{name}", info) for name, info in within.items() if name[-1:] not in "/"}


def download(listed: RemoteObject, target: Path, *, first_bytes: int | None = None) -> None:
    """Write the object as it was listed, or raise. s3fs asks for each chunk on condition of the same ETag."""
    wanted = min(listed.size, first_bytes or listed.size)
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("wb") as copy, _talking("A download failed", of=listed.url):
        files, path = _connect(listed.url)
        _require_same(listed, files.info(path))
        with files.open(path, "rb", cache_type="none") as original:
            while (left := wanted - copy.tell()) > 0 and (chunk := original.read(min(left, _CHUNK_BYTES))):
                copy.write(chunk)
        _require_same(listed, files.info(path))
        if copy.tell() != wanted:
            raise UnreachableError(f"{listed.url} arrived in part. Run again.")


def _connect(url: str) -> tuple[Any, str]:
    from fsspec.core import url_to_fs

    if url.startswith(_S3) and not find_spec("s3fs"):
        raise missing_extra("An s3:// URL", "s3")
    try:
        files, path = url_to_fs(url, use_listings_cache=False, **(_s3_options() if url.startswith(_S3) else {}))
    except (ImportError, ValueError) as error:
        raise StudyError(f"{url} cannot be opened: {error}. Correct the URL, or install its fsspec driver.") from None
    files.retries = _ATTEMPTS  # s3fs would take a minute to give up on a server that has stopped.
    return files, path.rstrip("/")


def _s3_options() -> dict[str, object]:
    """Give keys, or ask anonymously. Left to itself, botocore searches files and then the instance metadata address."""
    key, secret = os.environ.get("AWS_ACCESS_KEY_ID"), os.environ.get("AWS_SECRET_ACCESS_KEY")
    if bool(key) != bool(secret):
        raise ServerError("Only one of AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY is set. Set both, or neither.")
    keys = {"key": key, "secret": secret, "token": os.environ.get("AWS_SESSION_TOKEN") or None}
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    # The mode "auto" would ask the metadata address for its region.
    config = {"defaults_mode": "legacy", "retries": {"mode": "standard", "total_max_attempts": _ATTEMPTS}}
    return {"anon": not key, "config_kwargs": config, **keys} | ({"endpoint_url": endpoint} if endpoint else {})


def _walk(files: Any, folder: str) -> Iterator[Mapping[str, Any]]:
    for info in files.ls(folder, detail=True):
        if info["type"] != "directory":
            yield info
        elif info["name"].rstrip("/") != folder:
            yield from _walk(files, info["name"].rstrip("/"))


def _described(url: str, info: Mapping[str, Any]) -> RemoteObject:
    size, etag = info.get("size"), str(info.get("ETag", "")).strip('"').lower()
    if url.startswith(_S3) and _HASH_OF_CONTENT.fullmatch(etag):
        return RemoteObject(url, info["size"], digest(etag, size))
    stamps = [_stamp(name, info[name]) for name in _STAMPS if info.get(name)]
    if size is None or not stamps:
        raise StudyError(f"The server of {url} tells no size and date, so a change would go unseen. Copy the files.")
    return RemoteObject(url, size, digest(url, size, stamps))


def _stamp(name: str, value: object) -> str:
    """Spell it alike for a listing and for one object, whose header in S3 lacks the fractions of a second."""
    if isinstance(value, datetime):
        return str(int(value.timestamp()) if name == "LastModified" else value.timestamp())
    return str(value)


def _require_same(listed: RemoteObject, info: Mapping[str, Any]) -> None:
    if _described(listed.url, info) != listed:
        raise UnreachableError(f"{listed.url} changed during the run. Run again.")


@contextmanager
def _talking(failure: str, *, of: str | None = None) -> Iterator[None]:
    """`of` is the one object that is asked for."""
    try:
        yield
    except Exception as error:  # Each driver has errors of its own, and few descend from OSError.
        if isinstance(error, WsiAssetsError) or is_full_disk(error):
            raise
        said = str(error).rstrip(".") or type(error).__name__
        if of and isinstance(error, FileNotFoundError | PermissionError):
            raise UnreachableError(f"{of} is gone, or may not be read ({said}). Restore it, and run again.") from None
        raise ServerError(f"{failure}: {said}. Check the server and the credentials, and run again.") from None
