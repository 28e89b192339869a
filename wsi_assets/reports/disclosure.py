"""Which of a sheet's values may be printed in what is handed on, so that it names no patient."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from wsi_assets.cohorts.clinical import stated
from wsi_assets.cohorts.delimited import column_key
from wsi_assets.cohorts.sheet import SheetRow
from wsi_assets.cohorts.spellings import plain
from wsi_assets.reports.wording import listed

ID_COLUMNS = ("case_id", "slide_id")
FEWEST_HOLDERS = 5
"""So many patients must share a value before it is printed."""
_DIGITS = 3
"""A number of so few digits may be an age or a grade, and is no record number."""
_VALUE = r"'(?:[^']|'')*'|(?<![\w.])\d[\w.]*"
_BOUNDS = re.compile(
    rf"(?:<=|>=|<(?!>)|(?<!<)>|\bBETWEEN\s+(?:DATE\s*)?(?:{_VALUE})\s+AND)\s*(?:DATE\s*)?(?:-?\d[\d.]*|'\d{{4}}[-\d]*')",
    re.IGNORECASE,
)
_FREE_TEXT = re.compile(r"--|/\*|\$")
_NUMBER = r"-?\d[\d.e+-]*"
_THIRD = re.compile(rf"up to {_NUMBER}|over {_NUMBER}(, up to {_NUMBER})?")


def public_values(rows: Sequence[SheetRow], *columns: str) -> set[str]:
    """Return the plain spelling of each value that several patients share, and that holds no id."""
    shared = (value for value, patients in _holders(rows, columns).items() if len(patients) >= FEWEST_HOLDERS)
    ids = {plain(id_) for row in rows for id_ in (row.case_id, row.slide_id)}
    return {value for value in shared if not any(_holds(value, id_) for id_ in ids if id_ in value)}


def rounded(number: float) -> str:
    """Write a quantile, which may be one patient's own number."""
    return np.format_float_positional(number, _DIGITS, fractional=False, trim="-")


def public_group(name: str, public: set[str]) -> str | None:
    """Return what a category or a subgroup may be called, or None if it must be left out."""
    if plain(name) in public or name in {"(missing)", "(mixed)"}:
        return name
    return re.sub(_NUMBER, lambda cut: rounded(float(cut[0])), name) if _THIRD.fullmatch(name) else None


def condition_in_words(condition: str, rows: Sequence[SheetRow]) -> str:
    """Quote it only if it reads no id, and each value in it is public, or is a bound that is no patient's own."""
    words = {column_key(name.strip('"')) for name in re.findall(r'"[^"]+"|\w+', condition)}
    columns = sorted(words & {*ID_COLUMNS, *(name for row in rows for name in row.values)})
    public = public_values(rows, *columns) | {""}
    private = {value for value in _holders(rows, columns) if len(re.sub(r"\D", "", value)) > _DIGITS} - public
    is_general = _values_in(_BOUNDS.sub(" ", condition)) <= public and private.isdisjoint(_values_in(condition))
    if is_general and words.isdisjoint(ID_COLUMNS) and not _FREE_TEXT.search(condition):
        return f"the condition {condition}"
    return f"a condition on {listed(columns) or 'the sheet'}"


def _values_in(condition: str) -> set[str]:
    return {plain(value.strip("'")) for value in re.findall(_VALUE, condition)}


def _holders(rows: Sequence[SheetRow], columns: Sequence[str]) -> dict[str, set[str]]:
    """Return the patients who have each value."""
    holders = defaultdict(set)
    for row in rows:
        for value in filter(None, (stated(row.get(column)) for column in columns)):
            holders[plain(value)].add(row.case_id)
    return holders


def _holds(value: str, id_: str) -> bool:
    """A short id counts only as a word of its own, and not at all if it is a number: 2 is a grade too."""
    return len(id_) > _DIGITS or (not id_.isdecimal() and bool(re.search(rf"(?<!\w){re.escape(id_)}(?!\w)", value)))
