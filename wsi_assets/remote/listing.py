"""A remote folder as a local skeleton of empty files, so that `slides.files` alone says what makes a slide."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from wsi_assets.digests import digest
from wsi_assets.drafts import replacing
from wsi_assets.remote.client import RemoteObject, download, list_objects
from wsi_assets.shipped import cache_folder
from wsi_assets.slides.dicom_series import may_be_bare_dicom
from wsi_assets.slides.files import files_by_folder, parts_of
from wsi_assets.slides.formats import DICOM_SUFFIXES, SLIDE_SUFFIXES
from wsi_assets.study.urls import Url

_DICOM_HEADER_BYTES, _MRXS_SETTINGS_BYTES = 32 << 10, 4 << 20
_LONGEST_NAME_BYTES = 255
_STREAMS = 8


@dataclass(frozen=True)
class Listing:
    url: Url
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
def listed(url: Url, *, still_filling: bool = False) -> Iterator[Listing]:
    """With `still_filling`, as for an inbox, the skeleton also tells whether an `.mrxs` lacks parts."""
    found = list_objects(str(url))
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
    sizes |= {path: _MRXS_SETTINGS_BYTES for path in objects if still_filling and path.name == "Slidedat.ini"}
    with ThreadPoolExecutor(_STREAMS) as pool:
        for path, head in zip(
            sizes, pool.map(_head_of, [objects[path] for path in sizes], sizes.values()), strict=True
        ):
            path.unlink()
            path.symlink_to(head)


def _head_of(listed: RemoteObject, size: int) -> Path:
    """Return a file with the object's first bytes, which are downloaded once."""
    if not (kept := cache_folder("headers") / listed.version).exists():
        with replacing(kept) as draft:
            download(listed, draft, first_bytes=size)
    return kept
