"""Read `study.toml`, and turn whatever is wrong with it into one plain message."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from wsi_assets.errors import StudyError, blaming, suggest
from wsi_assets.recipes import ClamSettings, HiDiscSettings, NagcnSettings, OperatingPoint, Splits, Tiling, Training
from wsi_assets.study import STUDY_FILE, study_folder
from wsi_assets.study.experiment_table import ExperimentSettings
from wsi_assets.study.schema import (
    CohortColumns,
    CohortSettings,
    ComputeSettings,
    EncoderSettings,
    InboxSettings,
    StudySettings,
)
from wsi_assets.study.sweeps import expand, refuse_too_many, require_deployable

_DERIVED = ("folder", "sweeps")
_NAMED_TABLES = {
    "cohorts": CohortSettings,
    "encoders": EncoderSettings,
    "experiments": ExperimentSettings,
    "inboxes": InboxSettings,
}
_INNER_TABLES = {
    "tiling": Tiling,
    "compute": ComputeSettings,
    "columns": CohortColumns,
    "splits": Splits,
    "operating_point": OperatingPoint,
    "training": Training,
    "clam": ClamSettings,
    "nagcn": NagcnSettings,
    "hidisc": HiDiscSettings,
}


def load_study(path: Path) -> StudySettings:
    folder = study_folder(path)
    try:
        tables = tomllib.loads((folder / STUDY_FILE).read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise StudyError(f"{STUDY_FILE} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        hint = "Text needs straight quotes, and a path with backslashes needs single ones."
        raise StudyError(f"{STUDY_FILE} is not valid TOML: {error}. {hint}") from None
    if stray := [key for key in _DERIVED if key in tables]:
        raise StudyError(f"{STUDY_FILE}: {stray[0]} is not a known key. {suggest(stray[0], _keys_of([]))}")
    sweeps = _expand_sweeps(tables)
    try:
        study = StudySettings.model_validate({**tables, "folder": folder, "sweeps": sweeps}, context={"folder": folder})
    except ValidationError as error:
        # A misspelt key also shows as a missing one, and is the better thing to mention.
        faults = sorted(error.errors(), key=lambda fault: fault["type"] == "missing")
        written_as = {member: sweep for sweep, members in sweeps.items() for member in members}
        fault = {**faults[0], "loc": [written_as.get(str(key), key) for key in faults[0]["loc"]]}
        raise StudyError(f"{STUDY_FILE}: {_explain(fault)}") from None
    for name, inbox in study.inboxes.items():
        with blaming(f"inboxes.{name}"):
            require_deployable(study, inbox.experiment or "")
    return study


def _expand_sweeps(tables: dict[str, Any]) -> dict[str, list[str]]:
    """Put each sweep's experiments in its place, and return their names."""
    if not isinstance(written := tables.get("experiments"), dict):
        return {}
    refuse_too_many(written)
    sweeps, tables["experiments"] = {}, {}
    for name, table in written.items():
        members = expand(name, table) if isinstance(table, dict) else {name: table}
        if taken := sorted(members.keys() & tables["experiments"].keys()):
            raise StudyError(f"{STUDY_FILE}: two experiments are named {taken[0]}. Rename one.")
        tables["experiments"] |= members
        if name not in members:
            sweeps[name] = list(members)
    return sweeps


def _explain(fault: Mapping[str, Any]) -> str:
    keys = [key for key in fault["loc"] if isinstance(key, str) and key != "[key]"]
    where = ".".join(keys)
    may_be_secret = keys[-1:] == ["webhook"] or "://" in str(fault["input"])
    given = "not valid" if may_be_secret else repr(fault["input"])
    match fault["type"]:
        case "extra_forbidden" | "unexpected_keyword_argument" if keys[-1] == "plugins":
            return f"{where} is not a known key. Move plugins to the top of the file, above every table."
        case "extra_forbidden" | "unexpected_keyword_argument":
            return f"{where} is not a known key. {suggest(keys[-1], _keys_of(keys[:-1]))}"
        case "missing":
            return f"{where} is required. Add it."
        case "string_pattern_mismatch":
            return f"{where} is not a valid name. Use letters, digits, '_' and '-'."
        case "value_error":
            return f"{where}: {fault['ctx']['error']}."
        case "model_type" | "dict_type" | "dataclass_type":
            return f"{where} is {given}, but should be a table, as in [{where}]."
        case "tuple_type" | "list_type":
            return f"{where} is {given}, but should be a list in square brackets."
    return f"{where} is {given}. {fault['msg'].replace('Input', 'It')}."


def _keys_of(table: list[str]) -> list[str]:
    if not table:
        return [key for key in StudySettings.model_fields if key not in _DERIVED]
    named = len(table) == 2 and table[0] in _NAMED_TABLES
    return list((_NAMED_TABLES[table[0]] if named else _INNER_TABLES[table[-1]]).__annotations__)
