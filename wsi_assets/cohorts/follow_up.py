"""Read each patient's time and event from a sheet."""

from collections import Counter
from collections.abc import Sequence

from wsi_assets.cohorts.numbers import read_numbers, stated
from wsi_assets.cohorts.sheet import SheetRow
from wsi_assets.cohorts.spellings import plain
from wsi_assets.errors import StudyError, some_of, suggest
from wsi_assets.plurals import counted

_HAPPENED = {"1", "true", "yes", "dead", "deceased", "died", "1:deceased"}
_CENSORED = {"0", "false", "no", "alive", "living", "censored", "0:living"}


def read_times(rows: Sequence[SheetRow], columns: Sequence[str]) -> dict[str, float]:
    """Return the number that each text in these columns stands for."""
    times = {text: time for column in columns for text, time in read_numbers(rows, column).items()}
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
    cells = {row.slide_id: text for row in rows if (text := stated(row.get(column)))}
    counts = Counter(map(plain, cells.values()))
    if positive is not None and plain(positive) not in counts:
        raise StudyError(
            f"No row has positive = '{positive}' in column '{column}'. {suggest(positive, cells.values())}"
        )
    if positive is None and counts.keys() <= _HAPPENED | _CENSORED:
        return {text: plain(text) in _HAPPENED for text in cells.values()}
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
