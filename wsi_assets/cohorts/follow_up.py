"""Each patient's time and event.

A time may come from several columns, of which only some can date an event. Registries and trials differ in which value
means that the event happened, so that is never guessed.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from wsi_assets.cohorts.clinical import read_numbers, stated, stated_in, unit_called
from wsi_assets.cohorts.sheet import SheetRow
from wsi_assets.cohorts.spellings import plain
from wsi_assets.cohorts.targets import FollowUp, Target, require_one_label
from wsi_assets.doubts import Doubt, RaisedDoubt
from wsi_assets.errors import StudyError, counted, some_of, suggest

_DEAD, _ALIVE = {"dead", "deceased", "died", "death", "1:deceased"}, {"alive", "living", "censored", "0:living"}
_VITAL = _DEAD | _ALIVE
_HAPPENED, _CENSORED = {"1", "true", "yes", *_DEAD}, {"0", "false", "no", *_ALIVE}
_MOSTLY = 0.8
_NAMES_AN_ABSENCE = re.compile(
    r"[cz]ens|cnso?r|alive|living|lebt|leben|vivant|vivo|survived|survivor|free|lost|without|remission|control"
    r"|cured|stable|benefit|success"
    r"|(?<![a-z])(no[nt]?|ned|live|c|cen|csr)(?![a-z])"
)
_NAMES_A_STATE = re.compile(r"surv|vital|outcome|stat(e|us)|follow|life|flag|indicator|code|^.?$")
_NAMES_THE_EVENT = re.compile(
    r"event|death|dead|died|deceased|mortality|recur|relaps|progress|metasta|^status$|(?<![a-z])bcr(?![a-z])"
)
_NAMES_AN_ENDPOINT = re.compile(r"(?<![a-z])(os|dss|css|pfs|pfi|dfs|dfi|rfs|efs)(?![a-z])")
"""By custom, 1 under such a name is the event. But a yes, or a 1 under `os_5yr`, may mean that they survived."""
_NAMES_A_HORIZON = re.compile(r"\d_?(y|m)|(year|month)s?_?\d")
_NAMES_A_DEATH = re.compile(r"death|died|dead|deceased|(?<![a-z])dod(?![a-z])")
_NAMES_A_VISIT = re.compile(r"follow|[ck]onta[ck]t|visit|seen|alive|[cz]ens|last|(?<![a-z])l?fup?(?![a-z])")
_NAMES_A_UNIT = re.compile(r"(?<![a-z])(day|week|month|year)s?(?![a-z])")
_NEARLY_ALL, _UNEVEN, _FEWEST_LOST = 0.9, 0.1, 2
_MOST_LIVING_LOST, _MOST_EVENTS_LOST = 0.25, 0.5
"""Deaths often lack a date. The living lack a visit when its column or file was overlooked."""
_TO_ACCEPT = "To study only the others, select them with `where`."


def read_follow_up(
    cohorts: Sequence[Sequence[SheetRow]], of_time: Sequence[str], of_event: str, positive: str | None
) -> Target:
    everyone = [row for rows in cohorts for row in rows]
    times = _read_times(cohorts, of_time)
    events = _read_events(everyone, of_event, positive)
    known = [(events[text], row) for row in everyone if (text := row.get(of_event)) in events]

    def times_of(row: SheetRow) -> dict[str, float]:
        """A reviewer's time outranks the others. A 0 beside a later time is how some programs fill a gap."""
        columns = [column for column in row.reviewed if column in of_time][:1] or of_time
        own = {column: times[text] for column in columns if (text := row.get(column)) in times}
        return {column: time for column, time in own.items() if time} or own

    for_events = _dating_the_event(of_time, [(event, times_of(row)) for event, row in known])
    of_death = set(filter(_NAMES_A_DEATH.search, for_events)) if len(for_events) < len(of_time) else set()
    _require_day_of_death([row for event, row in known if event], of_time, of_event)

    def label(row: SheetRow) -> FollowUp | None:
        status, own = row.get(of_event) or "", times_of(row)
        event = events.get(status)
        fitting = [column for column in own if column in (*for_events, *row.reviewed) or not event]
        has_day_of_death = any(map(own.get, of_death.difference(row.reviewed)))
        is_dead_and_alive = has_day_of_death and plain(status) in _ALIVE - {"censored"}
        return None if event is None or not fitting or is_dead_and_alive else FollowUp(own[fitting[0]], event)

    doubts: list[RaisedDoubt] = []
    for rows in cohorts:
        require_one_label(rows, label, "time and event")
        labels = {row.case_id: own for row in rows if (own := label(row))}
        _require_no_negative({row.slide_id: label(row) for row in rows}, of_time)
        lost = [row for row in rows if row.case_id not in labels]
        undated = {row.case_id: events[text] for row in lost if (text := row.get(of_event)) in events}
        doubts += _of_undated(labels, undated, {True: for_events, False: of_time})
        _require_some_living(labels, sorted({row.case_id for row in lost}), of_event)
    return Target((*of_time, of_event), label, doubts=doubts)


def _require_no_negative(by_slide: Mapping[str, FollowUp | None], columns: Sequence[str]) -> None:
    if negative := [f"{slide_id} ({own.time:g})" for slide_id, own in by_slide.items() if own and own.time < 0]:
        raise StudyError(
            f"{counted(len(negative), 'row has', 'rows have')} a negative {' or '.join(columns)}: {some_of(negative)}. "
            "Correct or empty each."
        )


def _require_some_living(labels: Mapping[str, FollowUp], lost: Sequence[str], of_event: str) -> None:
    """Some sheets tick the dead, and leave the cell of the living empty."""
    if labels and all(own.event for own in labels.values()) and len(lost) > _UNEVEN * len(labels):
        raise Doubt.LOST_OUTCOMES.refusal(
            f"Every patient with an outcome had the event, and {counted(len(lost), 'other has', 'others have')} "
            f"no {of_event} or no time: {some_of(lost, 3)}. If those are the living, every one was lost. Give each "
            f"a value for no event, and a time of follow-up. {_TO_ACCEPT}"
        )


def _read_times(cohorts: Sequence[Sequence[SheetRow]], columns: Sequence[str]) -> dict[str, float]:
    """Return the number that each text in these columns stands for."""
    rows = [row for own in cohorts for row in own]
    named = {unit_called(found[1]): column for column in columns if (found := _NAMES_A_UNIT.search(column))}
    beside = (name for column in columns for name in (f"{column}u", f"{column}_unit", f"{column}_units"))  # As AVALU.
    named |= {unit_called(text): f"'{text}' in {name}" for name in beside for text in stated_in(rows, name).values()}
    if len(named) > 1:
        raise StudyError(f"The times are in different units: {' and '.join(named.values())}. Convert them to one.")
    return read_numbers(cohorts, *columns)


def _dating_the_event(columns: Sequence[str], rows: Sequence[tuple[bool, Mapping[str, float]]]) -> Sequence[str]:
    """Return the columns that may give an event's time. The last visit of a patient who died later does not."""
    sizes, own = Counter(event for event, _ in rows), []
    for column in columns:
        holders = Counter(event for event, times in rows if column in times)
        is_theirs = holders[True] >= _NEARLY_ALL * holders.total() and holders[False] <= sizes[False] / 2
        is_named = _NAMES_THE_EVENT.search(column) or _NAMES_A_DEATH.search(column)
        if is_theirs and (is_named or (holders[True] > sizes[True] / 2 and not _NAMES_A_VISIT.search(column))):
            own.append(column)
    return own or [column for column in columns if not _NAMES_A_VISIT.search(column)] or columns


def _require_day_of_death(dead: Sequence[SheetRow], of_time: Sequence[str], of_event: str) -> None:
    """Refuse to date deaths by the last visit, where the sheet has their own days in a column that is not used."""
    is_of_death = _NAMES_A_DEATH.search(of_event) or any(plain(row.get(of_event) or "") in _DEAD for row in dead)
    unit = _NAMES_A_UNIT.search(of_time[0])
    if not (is_of_death and unit and all("last" in column and not _NAMES_A_DEATH.search(column) for column in of_time)):
        return
    for other in sorted(
        {name for row in dead for name in row.values if _NAMES_A_DEATH.search(name) and unit[0] in name}
    ):
        if any(plain(day) != plain(row.get(of_time[0]) or "") for row in dead if (day := stated(row.get(other)))):
            raise StudyError(
                f"'{of_time[0]}' is the last visit, and '{other}' dates the deaths. Use both: "
                f'time = ["{other}", "{of_time[0]}"].'
            )


def _of_undated(
    labels: Mapping[str, FollowUp], undated: Mapping[str, bool], columns: Mapping[bool, Sequence[str]]
) -> Iterator[RaisedDoubt]:
    """Leaving patients out does no harm, unless it falls on the living more than on the dead, or the reverse."""
    kept, lost = Counter(own.event for own in labels.values()), Counter(undated.values())
    share = {event: lost[event] / max(1, kept[event] + lost[event]) for event in (True, False)}
    for event in lost if labels else ():
        who = "patients who had the event" if event else "living or event-free patients"
        names = some_of(patient for patient, own in undated.items() if own == event)
        count = counted(lost[event], "was", "were") if kept[event] else "every one was"
        lack = f"for want of a fitting {' or '.join(columns[event])}"
        said = f"Of the {lost[event] + kept[event]} {who}, {count} lost {lack}: {names}."
        excess = share[event] - share[not event] if lost[event] >= _FEWEST_LOST else 0
        if excess > (_MOST_EVENTS_LOST if event else _MOST_LIVING_LOST):
            raise Doubt.LOST_OUTCOMES.refusal(
                f"{said} Add the column that has their times to `time`. An export of the GDC needs its follow_up.tsv "
                f"beside the table of patients. {_TO_ACCEPT}"
            )
        yield Doubt.UNEVEN_FOLLOW_UP if excess > _UNEVEN else Doubt.LEFT_OUT, said


def _read_events(rows: Sequence[SheetRow], column: str, positive: str | None) -> dict[str, bool]:
    """Tell for each text in the column whether the event happened. `positive` is the value that says so."""
    cells = stated_in(rows, column)
    counts = Counter(map(plain, cells.values()))
    if positive is not None and plain(positive) not in counts:
        raise StudyError(
            f"No row has positive = '{positive}' in column '{column}'. {suggest(positive, cells.values())}"
        )
    if positive is not None and plain(positive) in _ALIVE:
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
    is_event, is_endpoint = _NAMES_THE_EVENT.search(column), _NAMES_AN_ENDPOINT.search(column)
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
    if vital := {text: text.casefold() in _DEAD for text in texts if text.casefold() in _VITAL}:
        return vital
    is_absence = bool(_NAMES_AN_ABSENCE.search(column))
    if not (is_absence or _NAMES_A_DEATH.search(column)):
        return {}
    given = {text: plain(text) for text in texts if stated(text)}
    if {*given.values()} <= _HAPPENED | _CENSORED:
        return {text: (own in _HAPPENED) != is_absence for text, own in given.items()}
    return {} if is_absence else {text: text[:1].isdigit() for text in texts}  # Only the dead have a date of death.
