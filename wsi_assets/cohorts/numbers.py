"""Read a column of numbers as people type them, and refuse what could be read in two ways."""

import math
import re
from collections.abc import Callable, Iterable, Mapping

from wsi_assets.cohorts.sheet import SheetRow
from wsi_assets.cohorts.spellings import is_placeholder
from wsi_assets.errors import StudyError, some_of
from wsi_assets.plurals import agreeing

_NUMBER = re.compile(r"[+-]?(?:\d[\d.,]*|[.,]\d+)(?:e[+-]?\d{1,3})?", re.IGNORECASE | re.ASCII)
_MAY_BE_A_VALUE = {"none", "-"}


def stated(value: str | None) -> str | None:
    """Return None for an empty cell, and for a mark such as `NA` or the GDC's `'--`."""
    return None if not value or (is_placeholder(value) and value.casefold() not in _MAY_BE_A_VALUE) else value


def looks_like_a_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(_with_minus(text)))


def read_numbers(rows: Iterable[SheetRow], column: str, *, remedy: str = "") -> dict[str, float]:
    """Return the number that each text in the column stands for."""
    cells = {row.slide_id: text for row in rows if (text := stated(row.get(column)))}
    return numbers_among(cells, column, remedy=remedy)


def numbers_among(cells: Mapping[str, str], column: str, *, remedy: str = "") -> dict[str, float]:
    """`cells` is keyed by the name of each row. The whole column decides what a comma or a point means."""

    def refuse(is_wrong: Callable[[str], object], fault: str) -> None:
        if wrong := [f"{row} ('{text}')" for row, text in cells.items() if is_wrong(text)]:
            rows = agreeing(len(wrong), "row", "rows")
            raise StudyError(f"In column '{column}', the {rows} {some_of(wrong)} {fault}")

    not_numbers = f"cannot be read as a number. Correct that, or list that text under the cohort's `missing`.{remedy}"
    refuse(lambda text: not looks_like_a_number(text), not_numbers)
    texts = {text: _with_minus(text) for text in cells.values()}
    if (mark := _decimal_mark(set(texts.values()))) is None:
        fault = "could hold decimals or thousands. Save numbers with no mark for thousands, or with four decimals."
        refuse(lambda text: {".", ","} & set(text), fault)
    numbers = {text: _parsed(own, mark or ".") for text, own in texts.items()}
    refuse(lambda text: not math.isfinite(numbers[text]), f"cannot be read as a number with '{mark}' for decimals.")
    return numbers


def _with_minus(text: str) -> str:
    return text.replace("\N{MINUS SIGN}", "-")


def _decimal_mark(texts: set[str]) -> str | None:
    """Return None where every number with a mark, such as `1,234`, might have it for thousands."""
    for mark, other in (".,", ",."):
        sure = (text for text in texts if text.count(mark) == 1 and text.rfind(mark) > text.rfind(other))
        if any(not _has_thousands(text, mark) for text in sure):
            return mark
    for mark, other in (".,", ",."):
        if any(text.count(other) > 1 for text in texts):
            return mark
    # `214` beside `1.234` may be days written the German way, where `3` beside `1.234` is surely a measurement.
    has_hundreds = any(re.fullmatch(r"\d{3}", text) for text in texts)
    return None if any("," in text or ("." in text and has_hundreds) for text in texts) else "."


def _has_thousands(text: str, mark: str) -> bool:
    return bool(re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}(?:{re.escape(mark)}\d{{3}})+", text))


def _parsed(text: str, mark: str) -> float:
    thousands = "." if mark == "," else ","
    if _has_thousands(text.partition(mark)[0], thousands):
        text = text.replace(thousands, "")
    try:
        return math.nan if thousands in text else float(text.replace(mark, "."))
    except ValueError:
        return math.nan
