"""Tell what could name a patient, which the methods and a paper's tables must leave out."""

import re
from collections import defaultdict
from collections.abc import Sequence

from wsi_assets.cohorts.delimited import column_key
from wsi_assets.cohorts.numbers import looks_like_a_number, stated
from wsi_assets.cohorts.sheet import SheetRow
from wsi_assets.reports.wording import listed

_IDS = ("case_id", "slide_id")
_CROWD = 5
"""So many patients must share a value before a condition may be quoted with it."""
_VALUE = r"'(?:[^']|'')*'|(?<![\w.])\d[\w.]*"
_BOUNDS = re.compile(
    rf"(?:<=|>=|<(?!>)|(?<!<)>|\bBETWEEN\s+(?:DATE\s*)?(?:{_VALUE})\s+AND)\s*(?:DATE\s*)?(?:-?\d[\d.]*|'\d{{4}}[-\d]*')",
    re.IGNORECASE,
)
_FREE_TEXT = re.compile(r"--|/\*|\$")


def singles_out(rows: Sequence[SheetRow], column: str, *, is_a_code: bool) -> bool:
    """Tell whether it is a column of ids or names: most patients have a value to themselves, which is no measure."""
    holders = _holders(rows, [column])
    if column in _IDS or (not is_a_code and sum(map(looks_like_a_number, holders)) > len(holders) / 2):
        return column in _IDS
    alone = {patient for own in holders.values() if len(own) == 1 for patient in own}
    return len(alone) > len(set().union(*holders.values())) / 2


def condition_in_words(condition: str, rows: Sequence[SheetRow]) -> str:
    """Quote it only if it reads no id, and each value in it is a bound or is shared by several patients."""
    words = {column_key(name.strip('"')) for name in re.findall(r'"[^"]+"|\w+', condition)}
    columns = sorted(words & {*_IDS, *(name for row in rows for name in row.values)})
    common = {value.casefold() for value, own in _holders(rows, columns).items() if len(own) >= _CROWD}
    values = re.findall(_VALUE, _BOUNDS.sub(" ", condition))
    is_general = all(value.strip("'").casefold() in {*common, ""} for value in values)
    if is_general and words.isdisjoint(_IDS) and not _FREE_TEXT.search(condition):
        return f"the condition {condition}"
    return f"a condition on {listed(columns) or 'the sheet'}"


def _holders(rows: Sequence[SheetRow], columns: Sequence[str]) -> dict[str, set[str]]:
    """Return the patients who have each value."""
    holders = defaultdict(set)
    for row in rows:
        for value in filter(None, (stated(row.get(column)) for column in columns)):
            holders[value].add(row.case_id)
    return holders
