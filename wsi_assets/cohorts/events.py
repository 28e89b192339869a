"""Which value of a column means that the event happened. Registries and trials differ, so it is never guessed."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from wsi_assets.cohorts.clinical import stated, stated_in
from wsi_assets.cohorts.sheet import SheetRow
from wsi_assets.cohorts.spellings import plain
from wsi_assets.doubts import Doubt
from wsi_assets.errors import StudyError, counted, some_of, suggest

DEAD, ALIVE = {"dead", "deceased", "died", "death", "1:deceased"}, {"alive", "living", "censored", "0:living"}
_VITAL = DEAD | ALIVE
_HAPPENED, _CENSORED = {"1", "true", "yes", *DEAD}, {"0", "false", "no", *ALIVE}
_MOSTLY = 0.8
_NAMES_AN_ABSENCE = re.compile(
    r"[cz]ens|cnso?r|alive|living|lebt|leben|vivant|vivo|survived|survivor|free|lost|without|remission|control"
    r"|cured|stable|benefit|success"
    r"|(?<![a-z])(no[nt]?|ned|live|c|cen|csr)(?![a-z])"
)
_NAMES_A_STATE = re.compile(r"surv|vital|outcome|stat(e|us)|follow|life|flag|indicator|code|^.?$")
NAMES_THE_EVENT = re.compile(
    r"event|death|dead|died|deceased|mortality|recur|relaps|progress|metasta|^status$|(?<![a-z])bcr(?![a-z])"
)
_NAMES_AN_ENDPOINT = re.compile(r"(?<![a-z])(os|dss|css|pfs|pfi|dfs|dfi|rfs|efs)(?![a-z])")
"""By custom, 1 under such a name is the event. But a yes, or a 1 under `os_5yr`, may mean that they survived."""
_NAMES_A_HORIZON = re.compile(r"\d_?(y|m)|(year|month)s?_?\d")
NAMES_A_DEATH = re.compile(r"death|died|dead|deceased|(?<![a-z])dod(?![a-z])")


def read_events(rows: Sequence[SheetRow], column: str, positive: str | None) -> dict[str, bool]:
    """Tell for each text in the column whether the event happened. `positive` is the value that says so."""
    cells = stated_in(rows, column)
    counts = Counter(map(plain, cells.values()))
    if positive is not None and plain(positive) not in counts:
        raise StudyError(
            f"No row has positive = '{positive}' in column '{column}'. {suggest(positive, cells.values())}"
        )
    if positive is not None and plain(positive) in ALIVE:
        raise StudyError(f"positive names the event, such as death, and '{positive}' is its absence. Name the other.")
    # In CDISC's CNSR, 0 is the event, and each other number is a reason for censoring.
    is_cdisc = column.rpartition(".")[2] == "cnsr" and positive is None
    if "cnsr" in column and all(map(str.isdecimal, counts)) and (is_cdisc or plain(positive or "") == "0"):
        happened = {slide_id: plain(text) == "0" for slide_id, text in cells.items()}
        if not (is_cdisc and _contradiction(rows, column, happened)):
            return {text: happened[slide_id] for slide_id, text in cells.items()}
    # cBioPortal writes `1:Recurred/Progressed` and `0:DiseaseFree`. The words must bear the numbers out.
    coded = {(value[:2], bool(_NAMES_AN_ABSENCE.search(value))) for value in counts}
    if positive is None and len(counts) == 2 and coded == {("0:", True), ("1:", False)}:
        return {text: plain(text).startswith("1") for text in cells.values()}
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
        raise StudyError(f"Column '{column}' has {values}. Name the one that is the event: positive = \"…\".")
    return {text: plain(text) == plain(positive) for text in cells.values()}


def _why_direction_is_unclear(rows: Sequence[SheetRow], column: str, happened: Mapping[str, bool]) -> str | None:
    """Registries write 1 for alive under `vital_status`, and others write 1 for no event under `censorship`."""
    known = [row for row in rows if row.slide_id in happened]
    is_event, is_endpoint = NAMES_THE_EVENT.search(column), _NAMES_AN_ENDPOINT.search(column)
    if _NAMES_AN_ABSENCE.search(column) or (_NAMES_A_STATE.search(column) and not (is_event or is_endpoint)):
        return "its name does not say that it marks the event"
    is_in_words = any(plain(row.get(column) or "") in {"yes", "true"} for row in known)
    if is_endpoint and not is_event and (is_in_words or _NAMES_A_HORIZON.search(column)):
        return "it may say who has survived"
    return _contradiction(rows, column, happened)


def _contradiction(rows: Sequence[SheetRow], column: str, happened: Mapping[str, bool]) -> str | None:
    known = [row for row in rows if row.slide_id in happened]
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
    if vital := {text: text.casefold() in DEAD for text in texts if text.casefold() in _VITAL}:
        return vital
    is_absence = bool(_NAMES_AN_ABSENCE.search(column))
    if not (is_absence or NAMES_A_DEATH.search(column)):
        return {}
    given = {text: plain(text) for text in texts if stated(text)}
    if {*given.values()} <= _HAPPENED | _CENSORED:
        return {text: (own in _HAPPENED) != is_absence for text, own in given.items()}
    return {} if is_absence else {text: text[:1].isdigit() for text in texts}  # Only the dead have a date of death.
