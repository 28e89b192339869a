"""The kinds of file that slides and bags come in, and which DICOM files make one series. Nothing here decodes."""

import os
import re
import time
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from wsi_assets.errors import Status, UnusableSlideError

TIFF_SUFFIXES = frozenset({".tif", ".tiff", ".btf", ".tf2", ".tf8", ".qptiff", ".ptif"})
CAMERA_SUFFIXES = frozenset({".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp"})
PHOTO_SUFFIXES = CAMERA_SUFFIXES | {".tif", ".tiff"}
DICOM_SUFFIXES = frozenset({".dcm", ".dicom"})
_SCANNER_SUFFIXES = frozenset({".svs", ".ndpi", ".mrxs", ".scn", ".bif", ".vms", ".vmu", ".svslide", ".czi", ".avs"})
READABLE_SUFFIXES = PHOTO_SUFFIXES | TIFF_SUFFIXES | DICOM_SUFFIXES | _SCANNER_SUFFIXES | {".zarr"}
BAG_SUFFIXES = frozenset({".pt", ".h5", ".hdf5"})
BY_BIO_FORMATS = "Convert it to OME-Zarr with bioformats2raw, or export it from QuPath as OME-TIFF"
_BY_ITS_MAKER = "Export it from the scanner's own software as SVS, DICOM or a tiled TIFF"
_UNREAD = {
    ".vsi": ("Olympus VSI", BY_BIO_FORMATS),
    ".oir": ("Olympus OIR", BY_BIO_FORMATS),
    ".oib": ("Olympus OIB", BY_BIO_FORMATS),
    ".nd2": ("Nikon ND2", BY_BIO_FORMATS),
    ".lif": ("Leica LIF", BY_BIO_FORMATS),
    ".ims": ("Imaris IMS", BY_BIO_FORMATS),
    ".zvi": ("Zeiss ZVI", BY_BIO_FORMATS),
    ".afi": ("Aperio AFI", BY_BIO_FORMATS),
    ".ndpis": ("Hamamatsu NDPIS", BY_BIO_FORMATS),
    ".jp2": ("plain JPEG 2000", BY_BIO_FORMATS),
    ".jpx": ("plain JPEG 2000", BY_BIO_FORMATS),
    ".isyntax": ("Philips iSyntax", "Convert it to OME-Zarr with isyntax2raw, or export it as a Philips TIFF"),
    ".i2syntax": ("Philips iSyntax", _BY_ITS_MAKER),
    ".kfb": ("KFBIO", _BY_ITS_MAKER),
    ".sdpc": ("Sqray SDPC", _BY_ITS_MAKER),
    ".mds": ("Motic MDS", _BY_ITS_MAKER),
    ".mdsx": ("Motic MDSX", _BY_ITS_MAKER),
    ".tmap": ("UNIC TMAP", _BY_ITS_MAKER),
    ".zif": ("Zoomify ZIF", _BY_ITS_MAKER),
}
UNREAD_SUFFIXES = frozenset(_UNREAD)
"""Known formats that nothing here reads. They are found all the same, so that they get a status."""
SLIDE_SUFFIXES = READABLE_SUFFIXES | UNREAD_SUFFIXES
_KNOWN_SUFFIXES = SLIDE_SUFFIXES | BAG_SUFFIXES
_PREAMBLE_BYTES = 128
_SERIES_UID_TAG = 0x0020000E
_WHOLE_SLIDE_CLASS = "1.2.840.10008.5.1.4.1.1.77.1.6"
_REMEMBERED_FILES = 1 << 17
_CLOCK_TICK_NS = 50_000_000


def without_suffix(name: str) -> str:
    """Strip a known extension only: TCGA's names hold dots of their own."""
    stem, dot, suffix = name.rpartition(".")
    if not stem or (dot + suffix).lower() not in _KNOWN_SUFFIXES:
        return name
    return stem[:-4] if stem.lower().endswith(".ome") else stem


def require_readable_format(path: Path) -> None:
    if known := _UNREAD.get(path.suffix.lower()):
        name, remedy = known
        reason = f"Its format, {name} ({path.suffix.lower()}), cannot be read. {remedy}."
        raise UnusableSlideError(Status.UNSUPPORTED, reason)


# Which DICOM files make one series, by the start of their headers. An inbox asks often, so answers are remembered.


class DicomHeader(NamedTuple):
    series_uid: str | None = None
    """None where the header is damaged, or has not all been copied yet."""
    patient_id: str = ""
    is_level: bool = False
    """Whether it is part of a pyramid, and not a label, an overview or another kind of DICOM."""


def is_dicom(path: Path) -> bool:
    """Archives export files with no extension, or named by a UID, whose last number looks like one."""
    suffix = path.suffix.lower()
    if suffix in DICOM_SUFFIXES:
        return True
    return may_be_bare_dicom(path.name) and header_of(path) is not None


def may_be_bare_dicom(name: str) -> bool:
    return ("." not in name or name.rpartition(".")[2].isdigit()) and name.upper() != "DICOMDIR"


def lost_beside(files: Sequence[Path]) -> list[Path]:
    """Return files that are named like those DICOM `files` which have no extension, but are empty or lack a header."""
    bare = [file for file in files if may_be_bare_dicom(file.name)]
    patterns = {_pattern(file.name) for file in bare}
    return [
        other
        for folder in sorted({file.parent for file in bare})
        for other in sorted(folder.iterdir())
        if _pattern(other.name) in patterns and not is_dicom(other) and other.is_file()
    ]


def _pattern(name: str) -> str:
    """Exports name their files by a counter, a UID or a hash."""
    return re.sub(r"[\da-f-]{8,}|\d[\d.]*", "0", name, flags=re.IGNORECASE)


def header_of(path: Path) -> DicomHeader | None:
    """Return None for what is not DICOM, or cannot be reached now."""
    try:
        stat = path.stat()
        return _header(str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) if stat.st_size else None
    except OSError:
        return None


def by_series(files: Iterable[Path]) -> list[list[Path]]:
    """Group files that share a folder and a series, as OpenSlide does. A damaged file stands alone."""
    groups = defaultdict(list)
    for file in files:
        groups[os.path.dirname(file), series_uid(file) or file.name].append(file)  # noqa: PTH120 (far quicker)
    return list(groups.values())


def series_uid(path: Path) -> str | None:
    return (header_of(path) or DicomHeader()).series_uid


def has_levels(series: Iterable[Path]) -> bool:
    return any((header_of(file) or DicomHeader()).is_level for file in series)


def series_of(path: Path) -> list[Path]:
    """Return the files of `path`'s series that lie beside it, itself included."""
    changed_ns, now_ns = path.parent.stat().st_mtime_ns, time.time_ns()
    # A folder is listed at most once a second while its time stays the same, or a thousand series would list it a
    # thousand times. A change within one tick of the clock would not move that time.
    moment = now_ns if abs(now_ns - changed_ns) < _CLOCK_TICK_NS else now_ns // 10**9
    return list(_series_by_name(path.parent, changed_ns, moment).get(path.name, [path]))


@lru_cache(16)
def _series_by_name(folder: Path, *_when: int) -> dict[str, list[Path]]:
    files = (folder / name for name in sorted(os.listdir(folder)) if not name.startswith("."))  # noqa: PTH208
    return {file.name: series for series in by_series(filter(is_dicom, files)) for file in series}


@lru_cache(_REMEMBERED_FILES)
def _header(path: str, *_stat: int) -> DicomHeader | None:
    with Path(path).open("rb") as file:
        if file.read(_PREAMBLE_BYTES + 4)[_PREAMBLE_BYTES:] != b"DICM":
            return None
        from pydicom.filereader import read_partial  # Slow to import, and most studies have no DICOM.

        file.seek(0)
        try:
            with warnings.catch_warnings(action="ignore"):
                tags = read_partial(file, stop_when=lambda tag, *_: tag > _SERIES_UID_TAG)
                is_level = tags.get("SOPClassUID") == _WHOLE_SLIDE_CLASS and "VOLUME" in (tags.get("ImageType") or ())
                return DicomHeader(
                    str(tags.get("SeriesInstanceUID") or "") or None, str(tags.get("PatientID", "")), is_level
                )
        except Exception as error:  # Damage surfaces from pydicom as nearly any built-in error.
            if isinstance(error, MemoryError) or getattr(error, "errno", None):
                raise
            return DicomHeader()
