"""Read a sheet's clinical columns: numbers as people type them, follow-up, and covariates."""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from wsi_assets.cohorts.sheet import SheetRow
from wsi_assets.cohorts.spellings import is_placeholder, plain
from wsi_assets.doubts import Doubt
from wsi_assets.errors import StudyError, agreeing, counted, some_of, suggest

_NUMBER = re.compile(r"[+\N{MINUS SIGN}-]?(?:[0-9][0-9.,]*|[.,][0-9]+)(?:[Ee][+\N{MINUS SIGN}-]?[0-9]{1,3})?")
_MAY_BE_A_VALUE = {"none", "-"}
_DEAD, _ALIVE = {"dead", "deceased", "died", "1:deceased"}, {"alive", "living", "censored", "0:living"}
_VITAL = _DEAD | _ALIVE
_HAPPENED, _CENSORED = {"1", "true", "yes", *_DEAD}, {"0", "false", "no", *_ALIVE}
_MOSTLY = 0.8
_NAMES_AN_ABSENCE = re.compile(
    r"[cz]ens|cnsr|alive|living|lebt|leben|vivant|vivo|survived|survivor|free|lost|without|remission|control"
    r"|cured|stable|benefit|success"
    r"|(?<![a-z])(no[nt]?|ned|live|c)(?![a-z])"
)
_NAMES_A_STATE = re.compile(r"surv|vital|outcome|stat(e|us)|follow|life|flag|indicator|code|^.?$")
_NAMES_THE_EVENT = re.compile(
    r"event|death|dead|died|deceased|mortality|recur|relaps|progress|metasta|^status$|(?<![a-z])bcr(?![a-z])"
)
_NAMES_AN_ENDPOINT = re.compile(r"(?<![a-z])(os|dss|css|pfs|pfi|dfs|dfi|rfs|efs)(?![a-z])")
"""By custom, 1 under such a name is the event. But a yes, or a 1 under `os_5yr`, may mean that they survived."""
_NAMES_A_HORIZON = re.compile(r"\d_?(y|m)|(year|month)s?_?\d")
_NAMES_A_DEATH = re.compile(r"death|died|dead|deceased|(?<![a-z])dod(?![a-z])")
Value = float | str | None
Values = tuple[Value, ...]
"""One slide's, in the order of the experiment's covariates."""
_MOST_CATEGORIES = 50


def stated(value: str | None) -> str | None:
    """Return None for an empty cell, and for a mark such as `NA` or the GDC's `'--`."""
    return None if not value or (is_placeholder(value) and value.casefold() not in _MAY_BE_A_VALUE) else value


def stated_in(rows: Iterable[SheetRow], column: str) -> dict[str, str]:
    return {row.slide_id: text for row in rows if (text := stated(row.get(column)))}


def looks_like_a_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def read_numbers(cohorts: Iterable[Sequence[SheetRow]], column: str, *, is_target: bool = True) -> dict[str, float]:
    """Return the number that each text in the column stands for. Each cohort may have its own decimal mark."""
    remedy = "" if is_target else f' If it holds categories, set categorical = ["{column}"].'
    by_cohort = (numbers_among(stated_in(rows, column), column, remedy=remedy) for rows in cohorts)
    return {text: number for numbers in by_cohort for text, number in numbers.items()}


def numbers_among(cells: Mapping[str, str], column: str, *, remedy: str = "") -> dict[str, float]:
    """`cells` is keyed by the name of each row. The whole column decides what a comma or a point means."""

    def refuse(is_wrong: Callable[[str], object], fault: str) -> None:
        if wrong := [f"{row} ('{text}')" for row, text in cells.items() if is_wrong(text)]:
            rows = agreeing(len(wrong), "row", "rows")
            raise StudyError(f"In column '{column}', the {rows} {some_of(wrong)} {fault}")

    not_numbers = f"cannot be read as a number. Correct that, or list that text under the cohort's `missing`.{remedy}"
    refuse(lambda text: not looks_like_a_number(text), not_numbers)
    texts = {text: text.replace("\N{MINUS SIGN}", "-") for text in cells.values()}
    mark = _decimal_mark(set(texts.values()))
    if mark is None:
        fault = "could hold decimals or thousands. Save numbers with no mark for thousands, or with four decimals."
        refuse(lambda text: {".", ","} & set(text), fault)
    numbers = {text: _parsed(own, mark or ".") for text, own in texts.items()}
    refuse(lambda text: not math.isfinite(numbers[text]), f"cannot be read as a number with '{mark}' for decimals.")
    return numbers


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


def read_times(rows: Sequence[SheetRow], columns: Sequence[str]) -> dict[str, float]:
    """Return the number that each text in these columns stands for."""
    times = {text: time for column in columns for text, time in read_numbers([rows], column).items()}
    cells = ((row.slide_id, time_text(row, columns)) for row in rows)
    if negative := [f"{slide_id} ('{text}')" for slide_id, text in cells if text and times[text] < 0]:
        raise StudyError(
            f"{counted(len(negative), 'row has', 'rows have')} a negative {' or '.join(columns)}: {some_of(negative)}. "
            "Correct or empty each."
        )
    return times


def time_text(row: SheetRow, columns: Sequence[str]) -> str | None:
    return next(filter(None, (stated(row.get(column)) for column in columns)), None)


def read_events(rows: Sequence[SheetRow], column: str, positive: str | None) -> dict[str, bool]:
    """Tell for each text in the column whether the event happened. `positive` is the value that says so."""
    cells = stated_in(rows, column)
    counts = Counter(map(plain, cells.values()))
    if positive is not None and plain(positive) not in counts:
        raise StudyError(
            f"No row has positive = '{positive}' in column '{column}'. {suggest(positive, cells.values())}"
        )
    if positive is not None and plain(positive) in _ALIVE:
        raise StudyError(f"positive names the event, such as death, and '{positive}' is its absence. Name the other.")
    if positive is None and counts.keys() <= _HAPPENED | _CENSORED:
        happened = {slide_id: plain(text) in _HAPPENED for slide_id, text in cells.items()}
        why = None if counts.keys() <= _VITAL else _why_direction_is_unclear(rows, column, happened)
        if why:
            yes = min(counts.keys() & _HAPPENED - _VITAL, default="1")
            no = min(counts.keys() & _CENSORED - _VITAL, default="0")
            raise Doubt.CENSORSHIP.refusal(
                f"Column '{column}' may be read either way round: {why}. Name the value that means that the event "
                f'happened: positive = "{yes}", or positive = "{no}" if {yes} means censored.'
            )
        return {text: happened[slide_id] for slide_id, text in cells.items()}
    expected = {plain(positive)} if positive else _HAPPENED | _CENSORED
    usual = sorted(counts, key=lambda value: (value not in expected, -counts[value]))[:2]
    if third := [f"{slide_id} ('{text}')" for slide_id, text in cells.items() if plain(text) not in usual]:
        raise StudyError(
            f"Column '{column}' must have one value for the event and one for none, but "
            f"{counted(len(third), 'row has', 'rows have')} a third: {some_of(third)}. "
            "Correct each, or list that value under the cohort's `missing`."
        )
    if positive is None:
        values = " and ".join(f"'{text}'" for text in sorted(set(cells.values())))
        raise StudyError(f"Column '{column}' has {values}. Name the one that is the event, as in positive = \"Dead\".")
    return {text: plain(text) == plain(positive) for text in cells.values()}


def _why_direction_is_unclear(rows: Sequence[SheetRow], column: str, happened: Mapping[str, bool]) -> str | None:
    """Registries write 1 for alive under `vital_status`, and others write 1 for no event under `censorship`."""
    known = [row for row in rows if row.slide_id in happened]
    is_event, is_endpoint = _NAMES_THE_EVENT.search(column), _NAMES_AN_ENDPOINT.search(column)
    if _NAMES_AN_ABSENCE.search(column) or (_NAMES_A_STATE.search(column) and not (is_event or is_endpoint)):
        return "its name does not say that it marks the event"
    is_in_words = any(plain(row.get(column) or "") in {"yes", "true"} for row in known)
    if is_endpoint and not is_event and (is_in_words or _NAMES_A_HORIZON.search(column)):
        return "it may say who has survived"
    sizes = Counter(happened.values())
    for other in sorted({name for row in known for name in row.values} - {column}):
        cells = [row.values.get(other, "") for row in known]
        events = _events_by(other, set(cells))
        sides = zip((happened[row.slide_id] for row in known), map(events.get, cells), strict=True)
        opposed = Counter(ours for ours, theirs in sides if theirs == (not ours)) if events else Counter()
        if sizes and all(opposed[side] > _MOSTLY * size for side, size in sizes.items()):
            return f"column '{other}' says the opposite"
    return None


def _events_by(column: str, texts: set[str]) -> dict[str, bool]:
    """Tell for those texts of another column that speak of an event whether it happened."""
    if vital := {text: text.casefold() in _DEAD for text in texts if text.casefold() in _VITAL}:
        return vital
    is_absence = bool(_NAMES_AN_ABSENCE.search(column))
    if not (is_absence or _NAMES_A_DEATH.search(column)):
        return {}
    given = {text: plain(text) for text in texts if stated(text)}
    if {*given.values()} <= _HAPPENED | _CENSORED:
        return {text: (own in _HAPPENED) != is_absence for text, own in given.items()}
    return {} if is_absence else {text: text[:1].isdigit() for text in texts}  # Only the dead have a date of death.


@dataclass(frozen=True)
class Covariates:
    """Each is a number or a category, and any value may be missing."""

    columns: tuple[str, ...]
    numbers: Mapping[str, Mapping[str, float]]
    """For each numeric column, the number that each of its texts stands for."""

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
        if column not in categorical and sum(map(looks_like_a_number, texts)) > len(texts) / 2:
            numbers[column] = read_numbers(cohorts, column, is_target=False)
        elif (count := len(set(map(plain, texts)))) > _MOST_CATEGORIES:
            raise StudyError(
                f"The covariate '{column}' has {count} different values, such as '{texts[0]}', and the limit for "
                f"categories is {_MOST_CATEGORIES}. Give bare numbers, or merge the categories."
            )
    return Covariates(tuple(columns), numbers)
