"""Notice what comes into an inbox, without a look at all that lies there already."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from wsi_assets.slides.dicom_series import is_dicom
from wsi_assets.slides.files import files_by_folder, is_zarr, scans_in
from wsi_assets.slides.formats import BAG_SUFFIXES, PHOTO_SUFFIXES, READABLE_SUFFIXES, SLIDE_SUFFIXES, UNREAD_SUFFIXES


class _Listing(NamedTuple):
    modified_ns: int
    entries: set[tuple[str, int]]
    """Each name with its inode, which changes when another file is renamed over it."""
    is_confirmed: bool = False
    """A folder's date is coarse, and may stay the same through a change just after it was listed."""


class FolderWatch:
    """Watches the dates of folders, since a network share sends no events.

    It misses a file that is rewritten in place.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self._listings: dict[Path, _Listing] = {}
        self._add(root)

    def changes(self) -> set[Path]:
        """Return the files and folders that have come since the last call."""
        if self.root not in self._listings:
            self._add(self.root)
            return {self.root} & self._listings.keys()
        new: set[Path] = set()
        for folder, last in list(self._listings.items()):
            try:
                if not (is_same := folder.stat().st_mtime_ns == last.modified_ns) or not last.is_confirmed:
                    self._listings[folder] = now = _listed(folder)._replace(is_confirmed=is_same)
                    new.update(folder / name for name, _ in now.entries - last.entries if not name.startswith("."))
            except OSError:
                del self._listings[folder]
        for folder in (path for path in new if os.path.isdir(path) and not _holds_parts(path)):  # noqa: PTH112
            self._add(folder)
        return new

    def _add(self, top: Path) -> None:
        for folder, _ in files_by_folder(top, SLIDE_SUFFIXES):
            with suppress(OSError):
                self._listings[folder] = _listed(folder)


def scans_near(root: Path, paths: Iterable[Path], *, photos: bool) -> Iterator[Path]:
    """Yield those of `scans_in` that these files and folders are, hold or belong to, and perhaps their neighbours."""
    found: set[Path] = set()
    folders: set[Path] = set()
    for path in paths:
        with suppress(OSError):
            above = (root / part for part in path.relative_to(root).parents[:-1])
            if not path.exists() or any(map(_holds_parts, above)):
                continue
            if path.is_dir() and not is_zarr(path):
                folders.update(() if _holds_parts(path) else [path])
            elif _depends_on_neighbours(path, photos=photos and path.parent != root):
                folders.add(path.parent)
            elif is_zarr(path) or path.suffix.lower() in READABLE_SUFFIXES | BAG_SUFFIXES:
                found.add(path)
    for folder in folders:
        found.update(scans_in(root, photos=photos, below=folder))
    return iter(sorted(found))


def _depends_on_neighbours(file: Path, *, photos: bool) -> bool:
    """Tell whether the file may be a part of a series, one photo of several, or the original of a converted copy."""
    suffix = file.suffix.lower()
    return suffix in UNREAD_SUFFIXES or (photos and suffix in PHOTO_SUFFIXES) or (file.is_file() and is_dicom(file))


def _holds_parts(folder: Path) -> bool:
    """Tell whether the folder is the inside of one slide: a Zarr store, or the data of an `.mrxs` or a `.vsi`."""
    owners = (f"{folder}.mrxs", f"{folder}.MRXS", folder.with_name(f"{folder.name[1:-1]}.vsi"))
    return is_zarr(folder) or any(os.access(owner, os.F_OK) for owner in owners)


def _listed(folder: Path) -> _Listing:
    modified_ns = folder.stat().st_mtime_ns
    with os.scandir(folder) as entries:
        return _Listing(modified_ns, {(entry.name, entry.inode()) for entry in entries})
