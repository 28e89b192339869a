"""List and download objects through fsspec. Whatever goes wrong on the way is raised as `UnreachableError`.

A listing is laid out as a skeleton of empty files, so that it is searched like a local folder.
"""

import errno
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from wsi_assets.digests import digest
from wsi_assets.drafts import replacing
from wsi_assets.errors import StudyError, UnreachableError, WsiAssetsError, is_full_disk, missing_extra
from wsi_assets.shipped import cache_folder
from wsi_assets.slides.dicom import DICOM_SUFFIXES, may_be_bare_dicom
from wsi_assets.slides.files import MIRAX_SETTINGS, SLIDE_SUFFIXES, files_by_folder, parts_of

if TYPE_CHECKING:  # A worker needs no pydantic.
    from wsi_assets.study.schema import Url

_S3, _SFTP = ("s3://", "s3a://"), ("sftp://", "ssh://")
_CHUNK_BYTES = 32 << 20
_ATTEMPTS, _WAITS_S = 2, (1, 2, 4, 8)
_SFTP_REQUESTS, _SFTP_TIMEOUT_S = 64, 60
_BUSY = (errno.EBUSY, errno.EIO, getattr(errno, "EREMOTEIO", errno.EIO))
"""What s3fs makes of the statuses 503, 502 or 504, and 500."""
_HASH_OF_CONTENT = re.compile(r"(?!0{32})[0-9a-f]{32}(-\d+)?")
"""An MD5, or that of an upload's parts. Some gateways give zeros, or a date, for every ETag."""
_STAMPS = ("ETag", "etag", "LastModified", "last_modified", "mtime", "modify", "created")
_DICOM_HEADER_BYTES, _MRXS_SETTINGS_BYTES = 32 << 10, 4 << 20
_LONGEST_NAME_BYTES = 255
_STREAMS = 8
_T = TypeVar("_T")


class ServerError(UnreachableError):
    """The fault is not of one object, so others would meet it too."""


class RemoteObject(NamedTuple):
    url: str
    size: int
    version: str
    """Two objects of one version hold the same bytes."""


def list_objects(folder: str) -> dict[str, RemoteObject]:
    """Return every object below the URL, by its path within. A listing is whole, or it raises."""

    def listing(files: Any, root: str) -> dict[str, RemoteObject]:
        # s3fs pages through a prefix and raises. fsspec's own `find` takes a folder that fails for an empty one.
        found = files.find(root, detail=True).values() if folder.startswith(_S3) else _walk(files, root)
        within = {info["name"].removeprefix(f"{root}/"): info for info in found if info["name"] != root}
        return {name: _described(f"{folder}/{name}", info) for name, info in within.items() if name[-1:] not in "/"}

    with _talking(f"{folder} cannot be listed"):
        return _patiently(listing, folder)


def download(listed: RemoteObject, target: Path, *, first_bytes: int | None = None) -> None:
    """Write the object as it was listed, or raise. s3fs asks for each chunk on condition of the same ETag."""
    wanted = min(listed.size, first_bytes or listed.size)

    def copy_the_rest(files: Any, path: str) -> None:
        _require_same(listed, files.info(path))
        with files.open(path, "rb", cache_type="none") as original:
            original.seek(copy.tell())
            if listed.url.startswith(_SFTP):  # Or else each 32 kB would wait for the last.
                original.prefetch(wanted, max_concurrent_requests=_SFTP_REQUESTS)
            while (left := wanted - copy.tell()) > 0 and (chunk := original.read(min(left, _CHUNK_BYTES))):
                copy.write(chunk)
        _require_same(listed, files.info(path))

    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("wb") as copy, _talking("A download failed", of=listed.url):
        _patiently(copy_the_rest, listed.url)
        if copy.tell() != wanted:
            raise UnreachableError(f"{listed.url} arrived in part. Run again.")


def _patiently(work: Callable[[Any, str], _T], url: str) -> _T:
    """Wait for a server that says that it is busy, as S3 does with 500 and 503. One that is silent fails at once."""
    with _connected(url) as (files, path):
        for wait_s in _WAITS_S:
            try:
                return work(files, path)
            except OSError as error:
                if error.errno not in _BUSY:
                    raise
            time.sleep(wait_s)
        return work(files, path)


def _connected(url: str) -> AbstractContextManager[tuple[Any, str]]:
    from fsspec.core import url_to_fs

    if url.startswith(_SFTP):
        return _over_sftp(url)
    if url.startswith(_S3) and not find_spec("s3fs"):
        raise missing_extra("An s3:// URL", "s3")
    try:
        files, path = url_to_fs(url, use_listings_cache=False, **(_s3_options() if url.startswith(_S3) else {}))
    except (ImportError, ValueError) as error:
        raise StudyError(f"{url} cannot be opened: {error}. Correct the URL, or install its fsspec driver.") from None
    files.retries = _ATTEMPTS  # s3fs would take a minute to give up on a server that has stopped.
    return nullcontext((files, path.rstrip("/")))


@contextmanager
def _over_sftp(url: str) -> Iterator[tuple[Any, str]]:
    """Connect as `ssh` would. Each use has a connection of its own, since fsspec would keep one that has been cut."""
    if not find_spec("paramiko"):
        raise missing_extra("An sftp:// URL", "sftp")
    import paramiko
    from fsspec.core import url_to_fs

    class KnownHostsOnly(paramiko.MissingHostKeyPolicy):
        """fsspec reads no `known_hosts`, and by default accepts any server."""

        def missing_host_key(self, client: paramiko.SSHClient, hostname: str, key: paramiko.PKey) -> None:
            known = Path("~/.ssh/known_hosts").expanduser()
            if not (known.is_file() and paramiko.HostKeys(str(known)).check(hostname, key)):
                raise paramiko.SSHException(f"{known} lacks this key of {hostname}. Connect with ssh once to add it")

    files, path = url_to_fs(url, skip_instance_cache=True, host_key_policy=KnownHostsOnly(), timeout=_SFTP_TIMEOUT_S)
    with closing(files.client):
        files.ftp.get_channel().settimeout(_SFTP_TIMEOUT_S)
        yield files, path.rstrip("/")


def _s3_options() -> dict[str, object]:
    """Give keys, or ask anonymously. Left to itself, botocore searches files and then the instance metadata address."""
    key, secret = os.environ.get("AWS_ACCESS_KEY_ID"), os.environ.get("AWS_SECRET_ACCESS_KEY")
    if bool(key) != bool(secret):
        raise ServerError("Only one of AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY is set. Set both, or neither.")
    keys = {"key": key, "secret": secret, "token": os.environ.get("AWS_SESSION_TOKEN") or None}
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    # The mode "auto" would ask the metadata address for its region.
    config = {"defaults_mode": "legacy", "retries": {"mode": "standard", "total_max_attempts": _ATTEMPTS}}
    if region := os.environ.get("AWS_REGION"):  # botocore reads only AWS_DEFAULT_REGION.
        config["region_name"] = region
    return {"anon": not key, "config_kwargs": config, **keys} | ({"endpoint_url": endpoint} if endpoint else {})


def _walk(files: Any, folder: str) -> Iterator[Mapping[str, Any]]:
    for info in files.ls(folder, detail=True):
        if info["type"] == "link":  # A listing describes the link, and a download what it leads to.
            with suppress(FileNotFoundError):
                info = files.info(info["name"])
        if info["type"] != "directory":
            yield info
        elif info["name"].rstrip("/") != folder:
            yield from _walk(files, info["name"].rstrip("/"))


def _described(url: str, info: Mapping[str, Any]) -> RemoteObject:
    size, etag = info.get("size"), str(info.get("ETag", "")).strip('"').lower()
    if url.startswith(_S3) and _HASH_OF_CONTENT.fullmatch(etag):
        return RemoteObject(url, info["size"], digest(etag, size))
    if info.get("generation"):  # On GCS, the ETag and the date change with an object's metadata too.
        return RemoteObject(url, info["size"], digest(info.get("md5Hash") or (url, info["generation"]), size))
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


@dataclass(frozen=True)
class Listing:
    url: "Url"
    root: Path
    """The skeleton. It lasts as long as `listed` is open."""
    objects: Mapping[Path, RemoteObject]
    passed_over: Sequence[str]
    """Objects whose names no file can have."""

    def address(self, path: Path) -> str:
        return f"{self.url}/{path.relative_to(self.root).as_posix()}"

    def parts(self, path: Path) -> tuple[RemoteObject, ...]:
        return tuple(self.objects[part] for part in parts_of(path))

    def signature(self, path: Path) -> str:
        """Hash the parts' versions. Only the names within a folder count, since they place a Zarr's chunks."""
        inside = f"{self.address(path)}/"
        parts = self.parts(path)
        return digest([(part.version, part.url.startswith(inside) and part.url.removeprefix(inside)) for part in parts])


@contextmanager
def listed(url: "Url", *, still_filling: bool = False) -> Iterator[Listing]:
    """With `still_filling`, as for an inbox, the skeleton also tells whether an `.mrxs` lacks parts."""
    found = list_objects(url)
    usable = {name: own for name, own in found.items() if all(map(_is_file_name, name.split("/")))}
    folders = {folder for name in usable for folder in Path(name).parents}
    # Some tools mark a folder with an empty object of its name.
    passed_over = [name for name, own in found.items() if own.size and (name not in usable or Path(name) in folders)]
    with TemporaryDirectory(prefix="wsi-assets-listing-") as temporary:
        root = Path(temporary)
        for folder in sorted(folders):
            (root / folder).mkdir(exist_ok=True)
        objects = {root / name: own for name, own in usable.items() if Path(name) not in folders}
        for path in objects:
            path.touch()
        _add_headers(root, objects, still_filling=still_filling)
        yield Listing(url, root, objects, passed_over)


def _is_file_name(name: str) -> bool:
    return name not in {"", ".", ".."} and "\0" not in name and len(name.encode()) <= _LONGEST_NAME_BYTES


def _add_headers(root: Path, objects: Mapping[Path, RemoteObject], *, still_filling: bool) -> None:
    """Names alone do not tell which DICOM files are one series, nor which files an `.mrxs` should have."""
    searched = {folder for folder, _ in files_by_folder(root, SLIDE_SUFFIXES)}  # A Zarr's chunks are named like DICOM.
    sizes = {
        path: _DICOM_HEADER_BYTES
        for path in objects
        if (path.suffix.lower() in DICOM_SUFFIXES or may_be_bare_dicom(path.name)) and path.parent in searched
    }
    sizes |= {path: _MRXS_SETTINGS_BYTES for path in objects if still_filling and path.name == MIRAX_SETTINGS}

    def link_to_first_bytes(path: Path) -> None:
        kept = cache_folder("headers") / objects[path].version
        if not kept.exists():
            with replacing(kept) as draft:
                download(objects[path], draft, first_bytes=sizes[path])
        path.unlink()
        path.symlink_to(kept)

    side_by_side(link_to_first_bytes, list(sizes))


def side_by_side(work: Callable[[_T], None], items: Sequence[_T]) -> None:
    """Work on the items in threads. After the first error, those that have not begun are dropped."""
    with ThreadPoolExecutor(_STREAMS) as pool:
        # Python waits for a pool's threads at exit, so Ctrl-C would wait for a whole slide.
        list(pool.map(work, items) if len(items) > 1 else map(work, items))
