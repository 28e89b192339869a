"""Read a sheet's clinical columns: numbers as people type them, and covariates."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

from wsi_assets.cohorts.sheet import SheetRow
from wsi_assets.cohorts.spellings import is_no_value, plain
from wsi_assets.errors import StudyError, agreeing, some_of
from wsi_assets.grouping import grouped

_NUMBER = re.compile(r"[+\N{MINUS SIGN}-]?(?:[0-9][0-9.,]*|[.,][0-9]+)(?:[Ee][+\N{MINUS SIGN}-]?[0-9]{1,3})?")
_WITH_UNIT = re.compile(rf"({_NUMBER.pattern})\s*((?:[%‰°]|[^\W\d_])(?:[^\d]|(?<=m)[23])*)?")
_OF_A_CODE = re.compile(r"[a-c]\d?|st|nd|rd|th")
"""What follows the number in a stage such as `2b`."""
_SAME_UNITS = {
    "year": "y yr yo y/o yearsold",
    "month": "mo mon mth",
    "week": "w wk",
    "day": "d",
    "%": "percent pct",
}
_UNIT_OF = {other: unit for unit, others in _SAME_UNITS.items() for other in (unit, *others.split())}
_FOR_UNKNOWN = re.compile(r"-9+|99+[78]?|7{3,}|8{3,}")
"""What registries and statistics programs write where a number is unknown."""
_IN_DAYS = re.compile(r"(?<![a-z])(days?|tage|jours|d[ií]as|giorni|dagen)(?![a-z])")
Value = float | str | None
Values = tuple[Value, ...]
"""One slide's, in the order of the experiment's covariates."""
_MOST_CATEGORIES, _MOST_CODES = 50, 10


def stated(value: str | None) -> str | None:
    """Return None for an empty cell, and for a mark such as `NA` or the GDC's `'--`."""
    return None if not value or is_no_value(value) else value


def stated_in(rows: Iterable[SheetRow], column: str) -> dict[str, str]:
    return {row.slide_id: text for row in rows if (text := stated(row.get(column)))}


def looks_like_a_number(text: str) -> bool:
    return _number_and_unit(text) is not None


@lru_cache(maxsize=1 << 17)  # Every experiment tries every column as a confounder.
def _number_and_unit(text: str) -> tuple[str, str] | None:
    found = _WITH_UNIT.fullmatch(text)
    if not found or _OF_A_CODE.fullmatch(plain(found[2] or "")):
        return None
    return found[1], unit_called(found[2] or "")


def unit_called(text: str) -> str:
    """Spell a unit one way, so that `y`, `Yrs.` and `years` are the same."""
    letters = re.sub(r"[\s.]", "", text.casefold())
    return _UNIT_OF.get(letters) or _UNIT_OF.get(letters.removesuffix("s"), letters)


def units_of(texts: Iterable[str]) -> dict[str, list[str]]:
    """Group the numbers by their unit, which is empty for a bare one. A bare 0 suits any."""
    parts = ((_number_and_unit(text), text) for text in texts if plain(text) != "0")
    return dict(grouped((own[1], text) for own, text in parts if own))


def read_numbers(cohorts: Sequence[Sequence[SheetRow]], *columns: str, is_target: bool = True) -> dict[str, float]:
    """Return the number that each text in these columns stands for. Each cohort may have its own decimal mark."""
    remedy = "" if is_target else f' If it holds categories, set categorical = ["{columns[0]}"].'
    names, numbers = " and ".join(columns), dict[str, float]()
    for column, rows in product(columns, cohorts):
        for text, number in numbers_among(stated_in(rows, column), column, remedy=remedy).items():
            if numbers.setdefault(text, number) != number:
                raise StudyError(
                    f"Among the numbers of '{names}', '{text}' is {numbers[text]:g} in one place and {number:g} in "
                    "another. Save all with one decimal mark, and no mark for thousands."
                )
    if len(units := units_of(numbers)) > 1:
        examples = " and ".join(f"'{own[0]}'" for own in units.values())
        raise StudyError(f"The numbers of '{names}' differ in their units, as {examples} do. Write all in one unit.")
    return numbers


def numbers_among(cells: Mapping[str, str], column: str, *, remedy: str = "") -> dict[str, float]:
    """`cells` is keyed by the name of each row. The whole column decides what a comma or a point means."""

    def refuse(is_wrong: Callable[[str], object], fault: str) -> None:
        if wrong := [f"{row} ('{text}')" for row, text in cells.items() if is_wrong(text)]:
            rows = agreeing(len(wrong), "row", "rows")
            raise StudyError(f"In column '{column}', the {rows} {some_of(wrong)} {fault}")

    not_numbers = f"cannot be read as a number. Correct that, or list that text under the cohort's `missing`.{remedy}"
    refuse(lambda text: not looks_like_a_number(text), not_numbers)
    usual, *odd = sorted(units_of(cells.values()).values(), key=len, reverse=True) or [[]]
    if odd:
        fault = f"cannot be read as a number in the same unit as '{usual[0]}'. Write all in one unit.{remedy}"
        refuse({text for own in odd for text in own}.__contains__, fault)
    texts = {text: own[0].replace("\N{MINUS SIGN}", "-") for text in cells.values() if (own := _number_and_unit(text))}
    is_in_days = bool(_IN_DAYS.search(column)) or "day" in units_of(usual)
    mark = _decimal_mark(set(texts.values()), is_whole=is_in_days)
    if mark is None:
        fault = "could hold decimals or thousands. Save numbers with no mark for thousands, or with four decimals."
        refuse(lambda text: {".", ","} & set(text), fault)
    numbers = {text: _parsed(own, mark or ".") for text, own in texts.items()}
    refuse(lambda text: not math.isfinite(numbers[text]), f"cannot be read as a number with '{mark}' for decimals.")
    codes = {text for text, own in texts.items() if _FOR_UNKNOWN.fullmatch(own)}
    others = {numbers[text] for text in numbers.keys() - codes}
    if len(others) > 1:
        low, high = plausible_range(others)
        fault = "may stand for unknown. List that text under the cohort's `missing`, or add .0 to a true value."
        refuse({text for text in codes if not low <= numbers[text] <= high}.__contains__, fault + remedy)
    return numbers


def plausible_range(numbers: Collection[float]) -> tuple[float, float]:
    return 2 * min(0, *numbers), 2 * max(0, *numbers)


def _decimal_mark(texts: set[str], *, is_whole: bool) -> str | None:
    """Return None where every number with a mark, such as `1,234`, might have it for thousands."""
    for mark, other in (".,", ",."):
        sure = (text for text in texts if text.count(mark) == 1 and text.rfind(mark) > text.rfind(other))
        if any(not _has_thousands(text, mark) for text in sure):
            return mark
    for mark, other in (".,", ",."):
        if any(text.count(other) > 1 for text in texts):
            return mark
    # `214` beside `1.234` may be days written the German way, where `3` beside `1.234` is surely a measurement.
    whole = [text for text in texts if re.fullmatch(r"[1-9]\d*", text)]
    is_whole = is_whole or any(len(text) == 3 for text in whole) or len(whole) > len(texts) / 2
    return None if any("," in text or ("." in text and is_whole) for text in texts) else "."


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


@dataclass(frozen=True)
class Covariates:
    """Each is a number or a category, and any value may be missing."""

    columns: tuple[str, ...]
    numbers: Mapping[str, Mapping[str, float]]
    """For each numeric column, the number that each of its texts stands for."""

    @property
    def units(self) -> dict[str, str]:
        return {column: unit for column, texts in self.numbers.items() for unit in units_of(texts) if unit}

    def of(self, row: SheetRow) -> Values:
        return tuple(self.value(column, row) for column in self.columns)

    def value(self, column: str, row: SheetRow) -> Value:
        if (text := stated(row.get(column))) is None:
            return None
        return self.numbers[column].get(text) if column in self.numbers else plain(text)


def read_covariates(
    cohorts: Sequence[Sequence[SheetRow]], columns: Sequence[str], *, categorical: Collection[str] = ()
) -> Covariates:
    """A column is numeric if most of its values in the first cohort are numbers. Then all must be."""
    numbers = {}
    for column in columns:
        texts = list(stated_in(cohorts[0], column).values())
        if not texts:
            raise StudyError(f"The covariate '{column}' has no value in these rows. Remove it from covariates.")
        by_unit = units_of(set(texts))
        are_codes = len(by_unit) > 1 and all(len(own) == 1 for own in by_unit.values())  # As `1 low` and `2 high`.
        is_numeric = sum(map(looks_like_a_number, texts)) > len(texts) / 2 and not are_codes
        if column not in categorical and is_numeric:
            numbers[column] = read_numbers(cohorts, column, is_target=False)
        elif column not in categorical and len({text for text in texts if re.match(r"\W*\d", text)}) > _MOST_CODES:
            raise StudyError(
                f"The covariate '{column}' has many values such as '{min(texts)}', which are not plainly numbers. "
                f'Give each a number. If they are categories, set categorical = ["{column}"].'
            )
        elif (count := len(set(map(plain, texts)))) > _MOST_CATEGORIES:
            raise StudyError(
                f"The covariate '{column}' has {count} different values, such as '{texts[0]}', and the limit for "
                f"categories is {_MOST_CATEGORIES}. Give bare numbers, or merge the categories."
            )
    return Covariates(tuple(columns), numbers)
