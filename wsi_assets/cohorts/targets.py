"""What an experiment predicts: the label of each row, and how a column's values become classes."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from wsi_assets.cohorts.clinical import stated
from wsi_assets.cohorts.sheet import SheetRow
from wsi_assets.cohorts.spellings import (
    is_placeholder,
    numeric_twins,
    point_zero_twins,
    quoted,
    refuse_point_zero,
    require_one_spelling,
)
from wsi_assets.doubts import Doubt, RaisedDoubt
from wsi_assets.errors import StudyError, some_of, suggest

_NEGATIONS = ("non", "not", "no", "un")
_ABSENT = re.compile(
    r"wt|wild(type)?|normal(tissue)?|benign|healthy|controls?|neg(ative)?|-|no|false|0|00|absent|none|low(grade)?"
    r"|intact|retained|mss|msil(ow)?|pmmr|mmrp|hrp|proficient|alive|living"
)
_PRESENT = re.compile(
    r"mut(ant|ated|ation)?|altered|amp(lified)?|(co)?del(eted|etion)?|loss|lost|methylated|fusion|rearranged"
    r"|tumou?r(tissue)?|cancer|malignant|metasta(sis|tic)|abnormal|pos(itive)?|\+|yes|true|present|high(grade)?"
    r"|msi(h|high)?|dmmr|mmrd|hrd|deficient|dead|deceased"
)
_MERGE = "Spell them one way, or merge them with `classes`."


def positive_of(first: str, second: str) -> str | None:
    """Return the mutant beside a wildtype, or the tumour beside normal tissue. Of two subtypes, neither is positive."""
    words = [re.findall(r"[^\W_]+|\+|-$", name.casefold()) for name in (first, second)]
    whole = ["".join(own) for own in words]
    for name, own, other in ((first, *whole), (second, *reversed(whole))):
        if other in {negation + own for negation in _NEGATIONS}:
            return name
    unshared = ["".join(word for word in own if not all(word in one for one in words)) for own in words]
    stem = re.match(r"(.*).* \1", " ".join(whole))  # As in IDHmut and IDHwt.
    endings = [own.removeprefix(stem[1] if stem else "") for own in whole]
    for one, other in (whole, unshared, endings):
        if lead := _sign(one) - _sign(other):
            return first if lead > 0 else second
    return None


def _sign(name: str) -> int:
    return bool(_PRESENT.fullmatch(name)) - bool(_ABSENT.fullmatch(name))


class FollowUp(NamedTuple):
    time: float
    event: bool

    def __str__(self) -> str:
        return f"{'event' if self.event else 'censored'} at {self.time:g}"


Label = str | float | FollowUp


class Target(NamedTuple):
    """The labels of one experiment's rows."""

    columns: tuple[str, ...]
    """For survival, those of the time, and then that of the event."""
    label: Callable[[SheetRow], Label | None]
    classes: tuple[str, ...] = ()
    """With two classes, the second is the positive one."""
    class_of_value: Mapping[str, str] = {}
    """Keyed by the case-folded value."""
    doubts: Sequence[RaisedDoubt] = ()


def choose_target(
    rows: Collection[SheetRow],
    column: str,
    *,
    classes: Mapping[str, Sequence[str]] | None = None,
    positive: str | None = None,
    external: Iterable[SheetRow] = (),
) -> Target:
    """Map the column's values to `classes`, or make each value a class."""
    values = sorted({value for row in rows if (value := row.get(column)) is not None})
    is_listed, subject = classes is not None, f"In column '{column}', the values"
    if classes is None:
        values = list(filter(stated, values))
        if unclear := [value for value in values if is_placeholder(value) and "+" not in values]:
            raise Doubt.PLACEHOLDER_LABEL.refusal(
                f"In column '{column}', {quoted([unclear])} may be a class. If it is, list all the classes in "
                "`classes`. If it means that nothing is known, add it to the cohort's `missing`."
            )
        require_one_spelling(values, subject=subject, remedy=_MERGE)
        classes = {value: [value] for value in values}
    present = {value.casefold() for value in values}
    class_of_value: dict[str, str] = {}
    for name, members in classes.items():
        if not present & {member.casefold() for member in members}:
            raise StudyError(f"No slide has class '{name}' in column '{column}'. {suggest(name, values)}")
        for member in members:
            if (other := class_of_value.setdefault(member.casefold(), name)) != name:
                raise StudyError(f"The value '{member}' is in classes '{other}' and '{name}'. Keep it in one.")
    if len(classes) < 2:
        raise StudyError(
            f"Column '{column}' gives fewer than two classes: {some_of(classes) or 'it is empty'}. A mark such as NA "
            "is a class only if `classes` lists it."
        )
    if positive is not None and positive not in classes:
        raise StudyError(f"positive = '{positive}' is not a class. {suggest(positive, classes)}")
    if positive is not None and len(classes) > 2:
        raise StudyError(f"positive needs two classes, not {some_of(classes)}. Merge them with `classes`.")
    if positive is None and len(classes) == 2:
        positive = positive_of(*classes)
    # `1` may stand beside `1.0` or `01` only if one class takes both, or none takes either.
    spellings = {*class_of_value, *((row.get(column) or "").casefold() for row in (*rows, *external))}
    divided = [twins for twins in point_zero_twins(spellings) if len({*map(class_of_value.get, twins)}) > 1]
    refuse_point_zero(divided, subject=subject, remedy=_MERGE)
    classes_of = [(twins, set(map(class_of_value.get, twins))) for twins in numeric_twins(spellings)]
    if divided := [twins for twins, own in classes_of if len(own) > 1 and (None in own or not is_listed)]:
        raise Doubt.TWIN_LABELS.refusal(f"{subject} {quoted(divided)} are the same number. {_MERGE}")

    def label(row: SheetRow) -> str | None:
        return class_of_value.get((row.get(column) or "").casefold())

    return Target((column,), label, tuple(sorted(classes, key=lambda name: name == positive)), class_of_value)


def require_one_label(rows: Iterable[SheetRow], label_of: Callable[[SheetRow], object], what: str) -> None:
    """Refuse a patient whose slides disagree. A slide with no value disagrees with none."""
    slides: dict[str, dict[str, object]] = defaultdict(dict)
    for row in rows:
        if (label := label_of(row)) is not None:
            slides[row.case_id][row.slide_id] = label
    if divided := [patient for patient, own in slides.items() if len(set(own.values())) > 1]:
        first = some_of(f"{slide_id} ({label})" for slide_id, label in slides[divided[0]].items())
        others = f" So do those of {some_of(divided[1:])}." if divided[1:] else ""
        raise StudyError(f"A patient has one {what}, but the rows of {divided[0]} disagree: {first}.{others}")
