"""Which files are slides, and which files belong together as one. Nothing here decodes an image."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import product
from pathlib import Path

PHOTO_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff"})
WSI_SUFFIXES = frozenset({".svs", ".ndpi", ".mrxs", ".scn", ".bif", ".vms", ".vmu", ".svslide", ".czi", ".avs", ".dcm"})
SLIDE_SUFFIXES = PHOTO_SUFFIXES | WSI_SUFFIXES
BAG_SUFFIXES = frozenset({".pt", ".h5", ".hdf5"})


def without_suffix(name: str) -> str:
    """Strip a known extension only: TCGA's names hold dots of their own."""
    stem, dot, suffix = name.rpartition(".")
    if not stem or (dot + suffix).lower() not in SLIDE_SUFFIXES | BAG_SUFFIXES:
        return name
    return stem[:-4] if stem.lower().endswith(".ome") else stem


def files_by_folder(root: Path, suffixes: Collection[str]) -> Iterator[tuple[Path, list[Path]]]:
    """Walk `root`, passing over hidden names and the data folders of `.mrxs` files."""
    visited = set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in visited:
            subfolders.clear()
            continue
        visited.add(real)
        paths = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
        files = [path for path in paths if path.suffix.lower() in suffixes]
        data_folders = {path.stem for path in files if path.suffix.lower() == ".mrxs"}
        subfolders[:] = sorted(set(subfolders) - data_folders - {s for s in subfolders if s.startswith(".")})
        yield Path(folder), files


def is_one_slide(files: Collection[Path], *, photos: bool) -> bool:
    """Tell whether a folder's files make one slide: a DICOM series, or photographs of its fields."""
    suffixes = {file.suffix.lower() for file in files}
    return suffixes == {".dcm"} or (photos and bool(suffixes) and suffixes <= PHOTO_SUFFIXES)


def index_by_name(root: Path, suffixes: Collection[str], *, photos: bool = False) -> dict[str, list[Path]]:
    """Map every id that a sheet could use to the files or folders below `root` that carry it."""
    index = defaultdict(list)
    for folder, files in files_by_folder(root, suffixes):
        names = [without_suffix(file.name) for file in files]
        if is_one_slide(files, photos=photos) and folder != root:
            index[folder.name].append(folder)
            files = [file for file, name in zip(files, names, strict=True) if name != folder.name]
        # STAMP names a file by its path below the root.
        prefixes = [""] if folder == root else ["", f"{folder.relative_to(root).as_posix()}/"]
        for file, prefix in product(files, prefixes):
            index[without_suffix(prefix + file.name)].append(file)
    return dict(index)


def finished_bags(paths: list[Path]) -> list[Path]:
    """Pass over what TRIDENT is still writing, and CLAM's `pt_files` where its `h5_files` add coordinates."""
    done = [path for path in paths if not os.access(f"{path}.lock", os.F_OK)]
    placed = {path.parents[1] for path in done if path.parent.name == "h5_files"}
    return [path for path in done if not (placed and path.suffix == ".pt" and path.parents[1] in placed)]


def scans_in(root: Path, *, photos: bool) -> Iterator[Path]:
    """Yield every slide or bag below `root`. A subfolder of DICOM files, or of photographs if `photos`, is one."""
    for folder, files in files_by_folder(root, SLIDE_SUFFIXES | BAG_SUFFIXES):
        yield from [folder] if folder != root and is_one_slide(files, photos=photos) else files


def lacks_parts(path: Path) -> bool:
    """Tell whether an `.mrxs` lacks its `Slidedat.ini`, or a data file which that names."""
    if path.suffix.lower() != ".mrxs":
        return False
    if not (settings := path.with_suffix("") / "Slidedat.ini").is_file():
        return True
    named = re.findall(rb"^(?:INDEXFILE|FILE_\d+) *= *(\S+)", settings.read_bytes(), re.MULTILINE)
    return len(named) < 2 or not all((settings.parent / os.fsdecode(name)).exists() for name in named)


def parts_of(path: Path) -> list[Path]:
    """Return every file that holds a piece of the slide at `path`."""
    if path.is_dir():
        return [file for file in _visible_files(path) if file.suffix.lower() in SLIDE_SUFFIXES]
    if path.suffix.lower() == ".mrxs" and path.with_suffix("").is_dir():
        data = _visible_files(path.with_suffix(""))
        return [path, *(file for file in data if file.suffix.lower() in {".dat", ".ini"})]
    return [path]


def _visible_files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.iterdir() if file.is_file() and not file.name.startswith("."))
