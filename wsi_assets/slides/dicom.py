"""What DICOM headers say: which files make one series. Nothing here decodes.

An inbox asks often, so answers are remembered.
"""

import os
import re
import time
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

DICOM_SUFFIXES = frozenset({".dcm", ".dicom"})
_PREAMBLE_BYTES = 128
_SERIES_UID_TAG = 0x0020000E
_WHOLE_SLIDE_CLASS = "1.2.840.10008.5.1.4.1.1.77.1.6"
_REMEMBERED_FILES = 1 << 17
_CLOCK_TICK_NS = 50_000_000


class DicomHeader(NamedTuple):
    is_dicom: bool = False
    series_uid: str | None = None
    """None where the header is damaged, or has not all been copied yet."""
    patient_id: str = ""
    is_level: bool = False
    """Whether it is part of a pyramid, and not a label, an overview or another kind of DICOM."""


def is_dicom(path: Path) -> bool:
    """Archives export files with no extension, or named by a UID, whose last number looks like one."""
    return path.suffix.lower() in DICOM_SUFFIXES or (may_be_bare_dicom(path.name) and header_of(path).is_dicom)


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


def header_of(path: Path) -> DicomHeader:
    """What cannot be reached now counts as no DICOM."""
    try:
        stat = path.stat()
        return _header(str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) if stat.st_size else DicomHeader()
    except OSError:
        return DicomHeader()


def by_series(files: Iterable[Path]) -> list[list[Path]]:
    """Group files that share a folder and a series, as OpenSlide does. A damaged file stands alone."""
    groups = defaultdict(list)
    for file in files:
        groups[os.path.dirname(file), series_uid(file) or file.name].append(file)  # noqa: PTH120 (far quicker)
    return list(groups.values())


def series_uid(path: Path) -> str | None:
    return header_of(path).series_uid


def has_levels(series: Iterable[Path]) -> bool:
    return any(header_of(file).is_level for file in series)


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
def _header(path: str, *_stat: int) -> DicomHeader:
    with Path(path).open("rb") as file:
        if file.read(_PREAMBLE_BYTES + 4)[_PREAMBLE_BYTES:] != b"DICM":
            return DicomHeader()
        from pydicom.filereader import read_partial  # Slow to import, and most studies have no DICOM.

        file.seek(0)
        with if_stated():
            tags = read_partial(file, stop_when=lambda tag, *_: tag > _SERIES_UID_TAG)
            uid, patient_id = str(tags.get("SeriesInstanceUID") or ""), str(tags.get("PatientID", ""))
            is_level = tags.get("SOPClassUID") == _WHOLE_SLIDE_CLASS and "VOLUME" in (tags.get("ImageType") or ())
            return DicomHeader(True, uid or None, patient_id, is_level)
    return DicomHeader(is_dicom=True)


@contextmanager
def if_stated() -> Iterator[None]:
    """Pass over optional tags that are absent or damaged."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:  # Damage surfaces from pydicom as nearly any error.
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
