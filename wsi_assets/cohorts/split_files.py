"""Read the splits that another tool drew: lists of slides or patients, or tables that give each one's part."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path

from wsi_assets.cohorts import spellings
from wsi_assets.cohorts.delimited import AbsentColumnError, read_table
from wsi_assets.cohorts.splits import Part, patients_on_both_sides
from wsi_assets.errors import PatientOverlapError, StudyError, counted, some_of
from wsi_assets.grouping import grouped
from wsi_assets.slides.files import without_suffix

_NUMBERED = re.compile(r"(?:splits?|fold|.*k=)[_-]?(\d+)(?:(?:_bool)?\.(?:csv|tsv))?", re.IGNORECASE)
_OF_ALL_FOLDS = ("splits.json", "k=all.tsv", "splits.csv")
_PARTS: dict[str, Part] = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
Listed = list[tuple[str, Part]]
Parts = Mapping[Part, list[str]]


def read_split_folder(
    folder: Path, patient_of: Mapping[str, str], is_forgotten: Callable[[str], bool] = lambda _: False
) -> list[dict[str, Part]]:
    """Return each slide's part in each fold. `patient_of` holds every slide of the cohort."""
    files: dict[int, Path] = {}
    for path in sorted(folder.glob("*"), key=lambda path: (not path.name.lower().startswith("splits_"), path)):
        if named := _NUMBERED.fullmatch(path.name):
            files.setdefault(int(named[1]), path)  # The list form sorts before its `_bool` twin.
    if absent := [fold for fold in range(len(files)) if fold not in files]:
        raise StudyError(f"{folder} has no splits_{absent[0]}.csv. Number the files from 0, without gaps.")
    paths = [files[at] for at in sorted(files)] or [folder / own for own in _OF_ALL_FOLDS if (folder / own).exists()][
        :1
    ]
    if not paths:
        raise StudyError(f"{folder} holds no splits_0.csv. Correct splits.folder.")
    folds = [(path, _listed(parts)) for path in paths for parts in _read_folds(path)]
    known = {*patient_of, *patient_of.values()}
    folds = [(path, [one for one in own if one[0] in known or not is_forgotten(one[0])]) for path, own in folds]
    ids = {id_ for _, listed in folds for id_, _ in listed}
    are_patients = paths[0].suffix == ".json" or _are_patients(folder, ids, patient_of)
    return [_as_slides(path, listed, patient_of, are_patients=are_patients) for path, listed in folds]


def _listed(parts: Parts) -> Listed:
    """Many papers hold out one part, and call it `val` or give it both names. It is tested, and so chooses nothing."""
    if "val" in parts and set(parts.get("test", parts["val"])) == set(parts["val"]):
        parts = {"train": parts.get("train", []), "test": parts["val"]}
    return [(id_, part) for part, ids in parts.items() for id_ in ids]


def _read_folds(path: Path) -> list[Parts]:
    if path.is_dir():  # As MMP and PANTHER have them.
        files = {part: file for name, part in _PARTS.items() if (file := path / f"{name}.csv").exists()}
        if "train" not in files:
            raise StudyError(f"{path} holds no train.csv. Correct splits.folder.")
        return [{part: [id_ for id_, _ in _rows_by_id(file)] for part, file in files.items()}]
    if path.suffix == ".json":
        return _read_stamps(path)
    with suppress(AbsentColumnError):
        if folds := _read_by_row(path):
            return folds
    return [_read_by_part(path)]


def _read_stamps(path: Path) -> list[Parts]:
    try:
        return [
            {part: list(map(str, ids)) for name, part in _PARTS.items() if (ids := fold.get(f"{name}_patients"))}
            for fold in json.loads(path.read_bytes())["splits"]
        ]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise StudyError(f"{path} is not STAMP's list of train_patients and test_patients. Copy it again.") from None


def _rows_by_id(path: Path) -> list[tuple[str, dict[str, str]]]:
    try:
        return [(cells["slide_id"], cells) for _, cells in read_table(path, required=["slide_id"]).rows]
    except AbsentColumnError:
        return [(cells["case_id"], cells) for _, cells in read_table(path, required=["case_id"]).rows]


def _read_by_row(path: Path) -> list[Parts]:
    """Each column that holds the names of parts is a fold, as in Patho-Bench."""
    rows = _rows_by_id(path)
    folds: list[Parts] = []
    for column in dict.fromkeys(name for _, cells in rows for name in cells if cells[name].lower() == "train"):
        ids = grouped((cells[column].lower(), id_) for id_, cells in rows if cells[column])
        if unknown := sorted(ids.keys() - _PARTS.keys()):
            raise StudyError(f"{path} has '{unknown[0]}' under '{column}'. The parts are train, val and test.")
        folds.append(dict(grouped((_PARTS[name], id_) for name, own in ids.items() for id_ in own)))
    return folds


def _read_by_part(path: Path) -> Parts:
    columns, rows = read_table(path, required=["train"])
    parts = {name: part for name, part in _PARTS.items() if name in columns}
    if unknown := [name for name in columns[1:] if name and name.removesuffix("_label") not in parts]:
        raise StudyError(f"{path} has a column '{unknown[0]}'. The parts are train, val and test.")
    if all(own[name].lower() in {"true", "false"} for _, own in rows for name in parts):
        return {
            part: [own[columns[0]] for _, own in rows if own[name].lower() == "true"] for name, part in parts.items()
        }
    return {part: [own[name] for _, own in rows if own[name]] for name, part in parts.items()}


def _are_patients(folder: Path, ids: Collection[str], patient_of: Mapping[str, str]) -> bool:
    """Where slides and patients are both numbered from 1, the reading that leaves no slide out is meant."""
    as_slides, as_patients = (_named(ids, patient_of, are_patients=own) for own in (False, True))
    if not as_slides:
        return bool(as_patients)
    whole_ids = [id_ for id_ in as_patients if spellings.patient_of(id_) == id_ == without_suffix(id_)]
    if len(whole_ids) != len(as_slides):
        return len(whole_ids) > len(as_slides)
    covered = [len({slide for own in found.values() for slide in own}) for found in (as_slides, as_patients)]
    is_plain = all(as_slides[id_][0] in as_patients.get(id_, ()) for id_ in as_slides)
    if len(patient_of) not in covered and not is_plain:
        raise StudyError(
            f"The ids in {folder}, such as '{min(ids)}', may be those of slides or of patients. "
            f"List slides, with their files' extension, as in '{min(patient_of)}.svs'."
        )
    return covered[0] < covered[1] == len(patient_of)


def _named(ids: Collection[str], patient_of: Mapping[str, str], *, are_patients: bool) -> dict[str, list[str]]:
    """Return the slides of each id that the sheet has. pandas writes 007 as 7, or as 7.0 in a shorter column."""

    def as_read(id_: str) -> str:
        return re.sub(r"^0+(?=\d+$)", "", spellings.plain(id_))

    slides_of = grouped((patient if are_patients else slide, slide) for slide, patient in patient_of.items())
    alike = grouped((as_read(own), own) for own in slides_of)
    found = {}
    for id_ in ids:
        own = spellings.patient_of(id_) if are_patients else without_suffix(id_)
        matches = [own] if own in slides_of else alike.get(as_read(own), [])
        if len(matches) == 1:
            found[id_] = slides_of[matches[0]]
    return found


def _as_slides(path: Path, listed: Listed, patient_of: Mapping[str, str], *, are_patients: bool) -> dict[str, Part]:
    found = _named({id_ for id_, _ in listed}, patient_of, are_patients=are_patients)
    pairs = [(slide, part) for id_, part in listed for slide in found.get(id_, ())]
    if shared := patients_on_both_sides((patient_of[slide], part) for slide, part in pairs):
        raise PatientOverlapError(
            f"{path}: {counted(len(shared), 'patient is', 'patients are')} in more than one part: {some_of(shared)}. "
            "Keep all of a patient's slides together."
        )
    # R fills a shorter column with NA.
    if unknown := [id_ for id_, _ in listed if id_ not in found and not spellings.is_placeholder(id_)]:
        noun = "patient" if are_patients else "slide"
        they_are = counted(len(unknown), f"{noun} is", f"{noun}s are")
        raise StudyError(f"{path}: {they_are} not in the label sheet: {some_of(unknown, 3)}. Add or remove each.")
    return dict(pairs)
