"""Read `study.toml`, and turn whatever is wrong with it into one plain message."""

import inspect
import re
import tomllib
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

from pydantic import ValidationError

from wsi_assets.errors import StudyError, blaming, suggest
from wsi_assets.recipes import Training
from wsi_assets.study import STUDY_FILE, study_folder
from wsi_assets.study.schema import StudySettings
from wsi_assets.study.sweeps import expand_sweeps, require_deployable

_DERIVED = ("folder", "sweeps")


def read_tables(folder: Path) -> dict[str, Any]:
    try:
        text = (folder / STUDY_FILE).read_text(encoding="utf-8-sig")
        return tomllib.loads(text)
    except UnicodeDecodeError:
        raise StudyError(f"{STUDY_FILE} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise StudyError(f"{STUDY_FILE} is not valid TOML: {error}. {_syntax_hint(text, str(error))}") from None


def load_study(path: Path, *, instead: Mapping[str, Any] | None = None) -> StudySettings:
    """`instead` holds tables that take the place of the file's own."""
    folder = study_folder(path)
    tables = {**read_tables(folder), **(instead or {})}
    if stray := [key for key in _DERIVED if key in tables]:
        raise StudyError(f"{STUDY_FILE}: {stray[0]} is not a known key. {suggest(stray[0], _keys_of([]))}")
    sweeps: dict[str, list[str]] = {}
    if isinstance(tables.get("experiments"), dict):
        tables["experiments"], sweeps = expand_sweeps(tables["experiments"])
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


def _syntax_hint(text: str, error: str) -> str:
    """Name what pasting from a page or a word processor may have left on the line."""
    place = re.search(r"at line (\d+)", error)
    line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
    if line.lstrip().startswith(("```", "~~~")):
        return "That line is the fence of a code block. Delete it."
    if unseen := [sign for sign in line if sign != " " and unicodedata.category(sign) in {"Zs", "Cf"}]:
        return f"That line has a {unicodedata.name(unseen[0]).lower()}, which cannot be seen. Type the line again."
    if error.startswith(("Cannot declare", "Cannot overwrite")):
        return "That table or key is there twice. Keep one."
    return "Text needs straight quotes, and a path with backslashes needs single ones."


def _explain(fault: Mapping[str, Any]) -> str:
    keys = [key for key in fault["loc"] if isinstance(key, str) and key not in {"[key]", ""}]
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


def _keys_of(path: list[str]) -> list[str]:
    """Return the keys that the table at this path takes."""
    table: Any = StudySettings
    for key in path:
        if get_origin(table) is dict:  # The key is a name that the user chose.
            table = get_args(table)[1]
        else:
            hint = Training if key == "training" else get_type_hints(table)[key]
            table = get_args(hint)[0] if type(None) in get_args(hint) else hint
    return [key for key in inspect.signature(table).parameters if path or key not in _DERIVED]
