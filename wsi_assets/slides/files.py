"""Which files are slides, which belong together as one, and which one a sheet's id names. Nothing here decodes."""

import gzip
import os
import re
import unicodedata
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from wsi_assets.digests import digest
from wsi_assets.errors import Status, StudyError, UnusableSlideError, some_of
from wsi_assets.grouping import grouped
from wsi_assets.slides import dicom

TIFF_SUFFIXES = frozenset({".tif", ".tiff", ".btf", ".tf2", ".tf8", ".qptiff", ".ptif"})
CAMERA_SUFFIXES = frozenset({".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp"})
PHOTO_SUFFIXES = CAMERA_SUFFIXES | {".tif", ".tiff"}
_SCANNER_SUFFIXES = frozenset({".svs", ".ndpi", ".mrxs", ".scn", ".bif", ".vms", ".vmu", ".svslide", ".czi", ".avs"})
READABLE_SUFFIXES = PHOTO_SUFFIXES | TIFF_SUFFIXES | dicom.DICOM_SUFFIXES | _SCANNER_SUFFIXES | {".zarr"}
BAG_SUFFIXES = frozenset({".pt", ".h5", ".hdf5"})
_TABLE_SUFFIXES = frozenset({".csv", ".tsv", ".txt", ".gz"})
OTHER_BAG_SUFFIXES = _TABLE_SUFFIXES | {".npy", ".npz", ".pth"}
"""Much else has these too, so they count only where there is no usual file of that name."""
_FEWEST_DECIMALS, _LONGEST_LINE = 6, 1 << 20
_DECIMAL = re.compile(rb"(?<![\w.:/-])-?\d+\.\d+(?:e[+-]?\d+)?(?![\w.])|(?<=;)-?\d+,\d+", re.IGNORECASE)
ANY_BAG_SUFFIXES = BAG_SUFFIXES | OTHER_BAG_SUFFIXES
BY_BIO_FORMATS = "Convert it to OME-Zarr with bioformats2raw, or export it from QuPath as OME-TIFF"
_BY_ITS_MAKER = "Export it from the scanner's own software as SVS, DICOM or a tiled TIFF"
_REMEDIES = {
    **dict.fromkeys((".vsi", ".oir", ".oib", ".nd2", ".lif", ".ims", ".zvi", ".afi", ".ndpis"), BY_BIO_FORMATS),
    **dict.fromkeys((".jp2", ".jpx"), BY_BIO_FORMATS),
    **dict.fromkeys((".i2syntax", ".kfb", ".sdpc", ".mds", ".mdsx", ".tmap", ".zif"), _BY_ITS_MAKER),
    ".isyntax": "Convert it to OME-Zarr with isyntax2raw, or export it as a Philips TIFF",
}
UNREAD_SUFFIXES = frozenset(_REMEDIES)
"""Known formats that nothing here reads. They are found all the same, so that they get a status."""
SLIDE_SUFFIXES = READABLE_SUFFIXES | UNREAD_SUFFIXES
_KNOWN_SUFFIXES = SLIDE_SUFFIXES | ANY_BAG_SUFFIXES
_ZARR_MARKS = (".zgroup", "zarr.json")
MIRAX_SETTINGS, _MIRAX_SUFFIXES = "Slidedat.ini", (".dat", ".ini")
_NO_CONVERSIONS = UNREAD_SUFFIXES | CAMERA_SUFFIXES | ANY_BAG_SUFFIXES
_DESKTOP_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}
_TCGA_NAME = re.compile(r"(tcga-\w{2}-\w{4})((?:-\w+)*)(?:\.[^/]*)?")


def without_suffix(name: str) -> str:
    """Strip a known extension only: TCGA's names hold dots of their own."""
    stem, dot, suffix = name.rpartition(".")
    if not stem or (dot + suffix).lower() not in _KNOWN_SUFFIXES:
        return name
    return stem[:-4] if stem.lower().endswith((".ome", ".csv", ".tsv", ".txt")) else stem


def files_by_folder(root: Path, suffixes: Collection[str]) -> Iterator[tuple[Path, list[Path]]]:
    """Walk `root`, passing over hidden names and scans' data folders. An OME-Zarr's folder counts as a file."""
    visited = set()
    for top, subfolders, names in os.walk(root, followlinks=True):
        if (real := os.path.realpath(top)) in visited:
            subfolders.clear()
            continue
        visited.add(real)
        folder = Path(top)
        zarrs = {name for name in subfolders if is_zarr(f"{top}/{name}")}
        visible = [folder / name for name in sorted([*names, *zarrs]) if not name.startswith(".")]
        files = [file for file in visible if (".zarr" in suffixes if file.name in zarrs else _is_among(file, suffixes))]
        passed_over = zarrs | {_data_folder(file) for file in files}
        subfolders[:] = sorted(name for name in subfolders if name not in passed_over and not name.startswith("."))
        yield folder, files


def is_one_slide(files: Collection[Path], *, photos: bool) -> bool:
    """Tell whether a folder's files make one slide: DICOM files, or photographs of its fields."""
    readable = [file for file in files if file.suffix.lower() not in UNREAD_SUFFIXES]
    are_photos = photos and all(file.suffix.lower() in PHOTO_SUFFIXES for file in readable)
    return bool(readable) and (are_photos or all(map(dicom.is_dicom, readable)))


def index_by_name(root: Path, suffixes: Collection[str], *, photos: bool = False) -> dict[str, list[Path]]:
    """Map every id that a sheet could use to the files or folders below `root` that carry it."""
    index, around_parts = defaultdict(list), defaultdict(set)
    for folder, files in files_by_folder(root, suffixes):
        within = folder.relative_to(root)
        if folder == root:
            for series in dicom.by_series(filter(dicom.is_dicom, files)):
                if (uid := dicom.series_uid(series[0])) and all(without_suffix(file.name) != uid for file in series):
                    index[uid].append(series[0])
        elif ".mrxs" in suffixes and is_mirax_folder(folder):
            for name in (folder.name, within.as_posix()):
                around_parts[name].add(folder)
        elif any(map(dicom.is_dicom, files)):
            for above in (within, *within.parents[:-1]):
                around_parts[above.name].add(root / above)
                around_parts[above.as_posix()].add(root / above)
        if folder != root and is_one_slide(files, photos=photos):
            index[folder.name].append(folder)
            files = [file for file in files if without_suffix(file.name) != folder.name]
        # STAMP names a file by its path below the root.
        for prefix in [""] if folder == root else ["", f"{within.as_posix()}/"]:
            for file in files:
                index[without_suffix(prefix + file.name)].append(file)
    # An archive's export nests its series in folders of its own, or puts a JPEG of the label beside it.
    fallbacks = {name: sorted(folders) for name, folders in around_parts.items() if name not in index}
    return {name: _rather_not(UNREAD_SUFFIXES, paths) for name, paths in index.items()} | fallbacks


def finished_bags(paths: list[Path]) -> list[Path]:
    """Pass over what TRIDENT is still writing, and CLAM's `pt_files` where its `h5_files` add coordinates."""
    paths = _rather_not(OTHER_BAG_SUFFIXES, paths)
    done = [path for path in paths if not os.access(f"{path}.lock", os.F_OK)]
    placed = {path.parents[1] for path in done if path.parent.name == "h5_files"}
    return [path for path in done if not (placed and path.suffix == ".pt" and path.parents[1] in placed)]


def may_be_bag(file: Path) -> bool:
    """Tell a table of features from a log or a list of slides, by the numbers that begin its second line."""
    if (suffix := file.suffix.lower()) not in _TABLE_SUFFIXES:
        return suffix in ANY_BAG_SUFFIXES
    with suppress(OSError, EOFError, zlib.error), (gzip.open if suffix == ".gz" else open)(file, "rb") as text:
        first, second = text.readline(_LONGEST_LINE), text.readline(_LONGEST_LINE)
        return len(_DECIMAL.findall((second.strip() or first)[:1000])) >= _FEWEST_DECIMALS
    return False


def scans_in(root: Path, *, photos: bool, below: Path | None = None) -> Iterator[Path]:
    """Yield one path for every slide or bag below `root`, or only for those `below` one of its folders.

    A subfolder of one DICOM series, of MIRAX data, or of photographs if `photos`, is one. Any other series is its first
    file by name.
    """
    for folder, found in files_by_folder(below or root, _KNOWN_SUFFIXES):
        files = [file for file in found if file.suffix.lower() not in OTHER_BAG_SUFFIXES]
        series = dicom.by_series(filter(dicom.is_dicom, files))
        if folder != root and is_mirax_folder(folder):
            yield folder
        elif folder != root and is_one_slide(files, photos=photos) and sum(map(dicom.has_levels, series)) <= 1:
            yield folder
            files = [file for file in files if file.suffix.lower() in UNREAD_SUFFIXES]
        elif len(files) < len(found):
            taken = {without_suffix(file.name) for file in files}
            files += [file for file in found if without_suffix(file.name) not in taken and may_be_bag(file)]
        followers = {file.name for members in series for file in members[1:]}
        readable = {without_suffix(file.name) for file in files if file.suffix.lower() not in _NO_CONVERSIONS}
        for file in files:
            is_converted = file.suffix.lower() in UNREAD_SUFFIXES and without_suffix(file.name) in readable
            if file.name not in followers and not is_converted:
                yield file


def scan_id_of(root: Path, path: Path) -> str:
    """Name what `scans_in` found. Several loose DICOM files go by their series' UID, whichever of them came first."""
    within = path.relative_to(root)
    if path.is_dir():
        return without_suffix(within.as_posix()) if is_zarr(path) else within.as_posix()
    if dicom.is_dicom(path) and len(dicom.series_of(path)) > 1 and (uid := dicom.series_uid(path)):
        return (within.parent / uid).as_posix()
    return without_suffix(within.as_posix())


def is_zarr(path: str | Path) -> bool:
    is_marked = str(path).lower().endswith(".zarr") or any(os.access(f"{path}/{mark}", os.F_OK) for mark in _ZARR_MARKS)
    return is_marked and Path(path).is_dir()


def is_mirax_folder(path: Path) -> bool:
    """It holds the whole scan. The `.mrxs` file beside it is only a thumbnail, and is often left behind."""
    return os.access(path / MIRAX_SETTINGS, os.F_OK)


def has_czi_reader() -> bool:
    return find_spec("pylibCZIrw") is not None


def lacks_parts(path: Path) -> bool:
    """Tell whether an `.mrxs` lacks its `Slidedat.ini` or a data file which that names, or a Zarr its metadata."""
    if path.suffix.lower() == ".zarr":
        return not any((path / mark).exists() for mark in (*_ZARR_MARKS, ".zarray"))
    if path.suffix.lower() != ".mrxs" and not is_mirax_folder(path):
        return False
    settings = (path if path.is_dir() else path.with_suffix("")) / MIRAX_SETTINGS
    if not settings.is_file():
        return True
    named = re.findall(rb"^(?:INDEXFILE|FILE_\d+) *= *(\S+)", settings.read_bytes(), re.MULTILINE)
    return len(named) < 2 or not all((settings.parent / os.fsdecode(name)).exists() for name in named)


def parts_of(path: Path) -> list[Path]:
    """Return every file that holds a piece of the slide at `path`."""
    if path.is_dir():
        if is_zarr(path):
            return _all_below(path)
        if is_mirax_folder(path):
            return _files_in(path, _MIRAX_SUFFIXES)
        own = _files_in(path, READABLE_SUFFIXES)
        return own or [file for _, files in files_by_folder(path, dicom.DICOM_SUFFIXES) for file in files]
    if path.suffix.lower() == ".mrxs" and path.with_suffix("").is_dir():
        return [path, *_files_in(path.with_suffix(""), _MIRAX_SUFFIXES)]
    return dicom.series_of(path) if dicom.is_dicom(path) else [path]


def readable_parts(path: Path) -> list[Path]:
    """As `parts_of`, but refuse an empty folder and a format that nothing here reads."""
    parts = parts_of(path)
    if not parts:
        raise UnusableSlideError(Status.UNREADABLE, "The folder holds no image.")
    suffix = parts[0].suffix.lower()
    if suffix in _REMEDIES:
        raise UnusableSlideError(Status.UNSUPPORTED, f"Its format, {suffix}, cannot be read. {_REMEDIES[suffix]}.")
    return parts


def _rather_not(suffixes: Collection[str], paths: list[Path]) -> list[Path]:
    """Prefer any other file of the same name, such as a converted copy of one that cannot be read."""
    return [path for path in paths if path.suffix.lower() not in suffixes] or paths


def _is_among(file: Path, suffixes: Collection[str]) -> bool:
    """A DICOM file may have no suffix."""
    return file.suffix.lower() in suffixes or (".dcm" in suffixes and dicom.is_dicom(file))


def _data_folder(file: Path) -> str | None:
    return {".mrxs": file.stem, ".vsi": f"_{file.stem}_"}.get(file.suffix.lower())


def _files_in(folder: Path, suffixes: Collection[str]) -> list[Path]:
    visible = (file for file in folder.iterdir() if file.is_file() and not file.name.startswith("."))
    return sorted(file for file in visible if _is_among(file, suffixes))


def _all_below(folder: str | Path) -> list[Path]:
    """Zarr keeps its metadata in hidden files, so only a desktop's own are passed over."""
    entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    own = [Path(one) for one in entries if not (one.is_dir() or one.name in _DESKTOP_LITTER or one.name[:2] == "._")]
    return own + [file for one in entries if one.is_dir(follow_symlinks=False) for file in _all_below(one.path)]


def slide_hash(path: Path, parts: Sequence[Path], hash_of: Callable[[Sequence[Path]], str]) -> str:
    """Names count only within a Zarr, where they say where each chunk lies."""
    if parts != [path] and is_zarr(path):
        return digest(hash_of(parts), [part.relative_to(path).as_posix() for part in parts])
    return hash_of(parts)


class Match(NamedTuple):
    paths: list[Path]
    """Empty if no name matches, or several do."""
    doubt: str | None = None
    """Why none was chosen, or what was assumed."""


def look_up(index: Mapping[str, list[Path]], slide_ids: Collection[str]) -> dict[str, Match]:
    """Match each id to its own name in `index`, or else to the only one that it is a barcode or a spelling of."""
    names = defaultdict(list)
    if not all(slide_id in index for slide_id in slide_ids):
        for name in index:
            for alias in set(_aliases(name)):
                names[alias].append(name)
    return {slide_id: _match(slide_id, names[_folded(slide_id)], index) for slide_id in slide_ids}


def _match(slide_id: str, names: list[str], index: Mapping[str, list[Path]]) -> Match:
    if slide_id in index or not names:
        return Match(index.get(slide_id, []))
    if len(names) > 1:
        return Match([], f"'{slide_id}' could be any of {some_of(sorted(names), 4)}. Give the whole name in the sheet.")
    # A slide's barcode names its file beyond doubt. A patient's may just be the only one that has been downloaded.
    if names[0].startswith(f"{slide_id}."):
        return Match(index[names[0]])
    return Match(index[names[0]], f"No file is named '{slide_id}', so '{names[0]}' is taken for it.")


def _aliases(name: str) -> Iterator[str]:
    folded = _folded(name)
    yield folded
    if found := _TCGA_NAME.fullmatch(folded):
        patient, parts = found[1], found[2].split("-")
        yield from (patient + "-".join(parts[:count]) for count in range(1, len(parts) + 1))
        yield patient + found[2][:3]  # The sample without its vial, as cBioPortal gives it.


def _folded(name: str) -> str:
    """macOS stores an accent apart from its letter, and a sheet stores them as one."""
    return unicodedata.normalize("NFC", name).casefold()


def scans_near(root: Path, paths: Iterable[Path], *, photos: bool) -> Iterator[Path]:
    """Yield those of `scans_in` that these files and folders are, hold or belong to, and perhaps their neighbours."""
    found: set[Path] = set()
    folders: set[Path] = set()
    for path in paths:
        with suppress(OSError):
            above = (root / part for part in path.relative_to(root).parents[:-1])
            if not path.exists() or any(map(holds_parts, above)):
                continue
            if path.is_dir() and not is_zarr(path):
                folders.update(() if holds_parts(path) else [path])
            elif _depends_on_neighbours(path, photos=photos and path.parent != root):
                folders.add(path.parent)
            elif is_zarr(path) or path.suffix.lower() in READABLE_SUFFIXES | BAG_SUFFIXES:
                found.add(path)
    for folder in folders:
        found.update(scans_in(root, photos=photos, below=folder))
    return iter(sorted(found))


def _depends_on_neighbours(file: Path, *, photos: bool) -> bool:
    """Tell whether the file may be a part of a scan, one photo of several, or a second file of one scan."""
    suffixes = UNREAD_SUFFIXES | OTHER_BAG_SUFFIXES | (PHOTO_SUFFIXES if photos else set())
    return file.suffix.lower() in suffixes or file.name == MIRAX_SETTINGS or (file.is_file() and dicom.is_dicom(file))


def holds_parts(folder: Path) -> bool:
    """Tell whether the folder is the inside of one slide: a Zarr store, or the data of an `.mrxs` or a `.vsi`."""
    owners = (f"{folder}.mrxs", f"{folder}.MRXS", folder.with_name(f"{folder.name[1:-1]}.vsi"))
    return is_zarr(folder) or any(os.access(owner, os.F_OK) for owner in owners)


class NamedBag(NamedTuple):
    scan_id: str
    path: Path
    is_finished: bool = True


def files_at(path: Path) -> list[NamedBag]:
    """A folder stands for the bags below it, unless it holds none or is itself one slide."""
    if not path.exists():
        raise StudyError(f"{path} does not exist.")
    bags = [bag for _, own in files_by_folder(path, ANY_BAG_SUFFIXES) for bag in own]
    if any(bag.suffix.lower() in BAG_SUFFIXES for bag in bags):
        bags = list(filter(may_be_bag, bags))
    elif parts_of(path):
        bags = []
    if not bags or (parts_of(path) and all(bag.parent != path for bag in bags)):
        return [NamedBag(without_suffix(path.absolute().name), path)]
    by_name = grouped((without_suffix(bag.name), bag) for bag in bags)
    named = []
    for name, rivals in sorted(by_name.items()):
        finished = finished_bags([bag.absolute() for bag in rivals])
        kept = [bag for bag in rivals if bag.absolute() in finished or not finished_bags([bag])]
        for bag in kept:
            scan_id = name if len(kept) == 1 else bag.relative_to(path).as_posix()
            named.append(NamedBag(scan_id, bag, bag.absolute() in finished))
    return named
