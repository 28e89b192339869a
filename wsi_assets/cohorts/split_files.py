"""Read a folder of CLAM's split files."""

import re
from collections.abc import Mapping
from pathlib import Path

from wsi_assets.cohorts.delimited import read_table
from wsi_assets.cohorts.splits import Part, patients_on_both_sides
from wsi_assets.errors import PatientOverlapError, StudyError, some_of
from wsi_assets.plurals import counted
from wsi_assets.slides.files import without_suffix

_PARTS: tuple[Part, ...] = ("train", "val", "test")
_NAME = re.compile(r"splits_(\d+)(_bool)?\.csv", re.IGNORECASE)


def read_split_folder(folder: Path, patient_of: Mapping[str, str]) -> list[dict[str, Part]]:
    """Return each slide's part in each fold. `patient_of` holds every slide of the cohort."""
    files: dict[int, Path] = {}
    for path in sorted(folder.glob("*")):
        if named := _NAME.fullmatch(path.name):
            files.setdefault(int(named[1]), path)  # The list form sorts before its `_bool` twin.
    if not files:
        raise StudyError(f"{folder} holds no splits_0.csv. Correct splits.folder.")
    if absent := [fold for fold in range(len(files)) if fold not in files]:
        raise StudyError(f"{folder} has no splits_{absent[0]}.csv. Number the files from 0, without gaps.")
    return [_checked(files[fold], _read_pairs(files[fold]), patient_of) for fold in range(len(files))]


def _read_pairs(path: Path) -> list[tuple[str, Part]]:
    columns, rows = read_table(path, required=["train"])
    parts = [part for part in _PARTS if part in columns]
    if unknown := [column for column in columns[1:] if column and column not in parts]:
        raise StudyError(f"{path} has a column '{unknown[0]}'. The parts are train, val and test.")
    if all(cells[part].lower() in {"true", "false"} for _, cells in rows for part in parts):
        return [(cells[columns[0]], part) for _, cells in rows for part in parts if cells[part].lower() == "true"]
    return [(cells[part], part) for _, cells in rows for part in parts if cells[part]]


def _checked(path: Path, pairs: list[tuple[str, Part]], patient_of: Mapping[str, str]) -> dict[str, Part]:
    pairs = [(without_suffix(slide_id), part) for slide_id, part in pairs]
    faults = []
    known = [(patient_of[slide_id], part) for slide_id, part in pairs if slide_id in patient_of]
    if shared := patients_on_both_sides(known):
        faults.append(
            f"{counted(len(shared), 'patient is', 'patients are')} in more than one part: {some_of(shared)}. "
            "Keep all of a patient's slides together."
        )
    if unknown := [slide_id for slide_id, _ in pairs if slide_id not in patient_of]:
        faults.append(
            f"{counted(len(unknown), 'slide is', 'slides are')} not in the label sheet: {some_of(unknown, 3)}. "
            "Add or remove each."
        )
    if faults:
        raise (PatientOverlapError if shared else StudyError)(f"{path}: {' '.join(faults)}")
    return dict(pairs)
