"""Read each patient's time and event from a sheet."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from wsi_assets.cohorts.numbers import read_numbers, stated
from wsi_assets.cohorts.sheet import SheetRow
from wsi_assets.cohorts.spellings import plain
from wsi_assets.doubts import Doubt
from wsi_assets.errors import StudyError, some_of, suggest
from wsi_assets.plurals import counted

_DEAD, _ALIVE = {"dead", "deceased", "died", "1:deceased"}, {"alive", "living", "censored", "0:living"}
_HAPPENED, _CENSORED = {"1", "true", "yes", *_DEAD}, {"0", "false", "no", *_ALIVE}
_MOSTLY = 0.8
_USUAL_CODES = ((_HAPPENED, "1"), (_CENSORED, "0"))
_NAMES_AN_ABSENCE = re.compile(
    r"[cz]ens|cnsr|alive|living|lebt|leben|vivant|vivo|survived|survivor|free|lost|without|remission|controlled"
    r"|(?<![a-z])(no[nt]?|ned|live|c)(?![a-z])"
)
_NAMES_A_STATE = re.compile(r"surv|vital|outcome|stat(e|us)|follow|life|flag|indicator|code|^.?$")
_NAMES_THE_EVENT = re.compile(
    r"event|death|dead|died|deceased|mortality|recur|relaps|progress|metasta|^status$"
    r"|(?<![a-z])(os|dss|css|pfs|pfi|dfs|dfi|rfs|efs|bcr)(?![a-z])"
)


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
    if positive is not None and plain(positive) in _ALIVE:
        raise StudyError(f"positive names the event, such as death, and '{positive}' is its absence. Name the other.")
    if positive is None and counts.keys() <= _HAPPENED | _CENSORED:
        happened = {slide_id: plain(text) in _HAPPENED for slide_id, text in cells.items()}
        if why := not counts.keys() <= _DEAD | _ALIVE and _why_direction_is_unclear(rows, column, happened):
            yes, no = (min(counts.keys() & own - _DEAD - _ALIVE, default=usual) for own, usual in _USUAL_CODES)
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
    if _NAMES_AN_ABSENCE.search(column) or (_NAMES_A_STATE.search(column) and not _NAMES_THE_EVENT.search(column)):
        return "its name does not say that it marks the event"
    known = [row for row in rows if row.slide_id in happened]
    agrees: dict[str, Counter[bool]] = defaultdict(Counter)
    for row in known:
        for other, text in row.values.items():
            if text.casefold() in _DEAD or text.casefold() in _ALIVE:
                agrees[other][(text.casefold() in _DEAD) == happened[row.slide_id]] += 1
    opposed = (other for other, own in agrees.items() if own[False] > _MOSTLY * len(known))
    return next((f"column '{other}' says the opposite" for other in opposed), None)
