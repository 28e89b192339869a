"""Ids and labels that are one thing spelled two ways, or that a spreadsheet has spoiled."""

import re
import unicodedata
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from decimal import Decimal
from functools import lru_cache

from wsi_assets.errors import StudyError, some_of
from wsi_assets.grouping import grouped

_RESPELL = "Spell them one way."
_WILDCARD = "\0"
_POINT_ZERO = re.compile(r"(?:(?<=.)\.|(?<=\d),)00?$")
"""What pandas or a spreadsheet adds to a whole number. Three zeros may be thousands."""
_ENDS_IN_NUMBER = re.compile(r"(.*?)\+?(\d+(?:[.,]\d+)?(?:e[+-]?\d{1,3})?)")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:,\d{3})+")
_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_REWRITTEN = re.compile(rf"\d(?:[.,]\d+)?[Ee]\+\d+|\d\d?-{_MONTH}|{_MONTH}-\d\d")
_PLACEHOLDER = re.compile(
    r"n[./]?a\.?|<na>|nan|nat|null|none|unknown|missing|unk|tbd|pending|no data|n[./]d\.?|'?-+|[.?]+"
    r"|not[ _](?:available|reported|applicable|evaluated|assessed|determined|done|known|performed|tested)"
    r"|#(?:n/a|nv|value!|ref!|name\?|div/0!|num!|null!)",
    re.IGNORECASE,
)
_BARCODE = re.compile(
    r"(?:(TCGA)[-_.]([a-z\d]{2})[-_.]([a-z\d]{4})|(C3[LN])[-_.](\d{5})|(GTEX)[-_.]([a-z\d]{4,5})"
    r"|(TARGET)[-_.](\d\d)[-_.]([a-z\d]{6})|(HCM)[-_.]([a-z]{4})[-_.](\d{4})[-_.]([a-z]\d\d)"
    r"|^(P)-(\d{7})(?=-[TN]\d\d-))(?![a-z\d])",
    re.IGNORECASE,
)
"""The patient's part of a barcode of TCGA, CPTAC, GTEx, TARGET, HCMI or MSK-IMPACT. R writes its dashes as dots."""


def barcode_in(id_: str) -> str | None:
    """Return the patient that a slide's, sample's or patient's barcode names."""
    found = _BARCODE.search(id_)
    return "-".join(filter(None, found.groups())).upper() if found else None


def patient_of(case_id: str) -> str:
    return barcode_in(case_id) or case_id


@lru_cache(maxsize=1 << 17)
def skeleton(id_: str) -> str:
    """Return what remains without letter case, punctuation and leading zeros: the same for `P-007` and `p7`."""
    text = plain(patient_of(id_))
    pieces = re.findall(r"\d+|[^\W\d_]+", text.replace(",", "") if _THOUSANDS.fullmatch(text) else text)
    return "-".join(piece.lstrip("0") or "0" for piece in pieces) or text


def as_people_sort(value: str) -> tuple[bool, bool, str]:
    """G9 comes before G10, the lowest third of a number first, and a group in brackets last."""
    padded = re.sub(r"\d+", lambda digits: digits[0].zfill(9), value)
    return value.startswith("("), not value.startswith("up to "), padded


@lru_cache(maxsize=1 << 17)
def plain(value: str) -> str:
    """Return what all spellings of one patient or label share."""
    return _POINT_ZERO.sub("", _as_it_looks(value))


def usual_spellings(value: str) -> set[str]:
    """Return the spellings to try when looking a patient up among hashes, which cannot be made `plain`."""
    return {value, plain(value), f"{plain(value)}.0", patient_of(value), skeleton(value)}


def one_spelling_each(values: Mapping[str, str]) -> dict[str, str]:
    """Respell values that are surely meant to be alike, as the sites `05` and `5` are."""
    usual = {skeleton(value): value.casefold() for value in sorted(set(values.values()), reverse=True)}
    return {key: usual[skeleton(value)] for key, value in values.items()}


def require_one_spelling(values: Collection[str], *, subject: str, remedy: str = _RESPELL) -> None:
    """Refuse values that differ only in letter case, invisibly or by `.0`. One patient would count as two, and leak."""
    if twins := _twins(values, str.casefold):
        raise StudyError(f"{subject} {quoted(twins[:1])} differ only in letter case. {remedy}")
    if twins := _twins(values, _as_it_looks):
        spellings = " and ".join(map(ascii, twins[0]))
        raise StudyError(f"{subject} {spellings} look alike, but differ in an accent, a dash or a space. {remedy}")
    refuse_point_zero(point_zero_twins(values), subject=subject, remedy=remedy)


def point_zero_twins(values: Iterable[str]) -> list[list[str]]:
    return [group for group in _twins(values, plain) if len({value.casefold() for value in group}) > 1]


def refuse_point_zero(twins: Collection[list[str]], *, subject: str, remedy: str = _RESPELL) -> None:
    if twins:
        raise StudyError(f"{subject} {quoted(twins)} differ only by a trailing .0. {remedy}")


def numeric_twins(values: Iterable[str]) -> list[list[str]]:
    """Return the groups that are one number, as `7` and `007` are. They may yet be meant to differ."""
    return [group for group in _twins(values, as_number) if len({value.casefold() for value in group}) > 1]


def is_rewritten(id_: str) -> bool:
    """Tell whether it looks like what a spreadsheet makes of a long number, or of `3-1`."""
    return bool(_REWRITTEN.fullmatch(id_))


def is_placeholder(value: str) -> bool:
    return bool(_PLACEHOLDER.fullmatch(value.strip("[]")))


def is_no_value(value: str) -> bool:
    """Tell whether it is a mark such as `NA` or the GDC's `'--`. `none` and `-` may be findings."""
    return is_placeholder(value) and value.casefold() not in {"none", "-"}


def slips(typed: Iterable[str], meant: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Pair each typed id with one that differs in spelling alone, by one character, or by two that are swapped."""
    near: dict[Hashable, str] = {}  # Comparing every pair would take minutes in a large inbox.
    for id_ in sorted(meant, reverse=True):
        text = _loosely(id_)
        with_a_wildcard = (text[:at] + _WILDCARD + text[at + 1 :] for at in range(len(text)))
        near |= dict.fromkeys([as_number(text), text, *with_a_wildcard], id_)
    for id_ in typed:
        if other := next(filter(None, map(near.get, _mended(_loosely(id_)))), None):
            yield id_, other


def quoted(groups: Iterable[Iterable[str]]) -> str:
    return some_of(" and ".join(f"'{value}'" for value in group) for group in groups)


def _twins(values: Iterable[str], key: Callable[[str], Hashable]) -> list[list[str]]:
    groups = grouped((key(value), value) for value in sorted(set(values)))
    return [group for group in groups.values() if len(group) > 1]


def _as_it_looks(value: str) -> str:
    """Undo what pasting between programs adds unseen. A spreadsheet marks text with a leading apostrophe."""
    if not value.isascii():
        visible = (sign for sign in unicodedata.normalize("NFC", value) if unicodedata.category(sign) != "Cf")
        value = "".join("-" if unicodedata.category(sign) == "Pd" else sign for sign in visible)
    return " ".join(value.casefold().removeprefix("'").split())


@lru_cache(maxsize=1 << 17)  # Every cohort and experiment asks about the same patients.
def as_number(value: str) -> Hashable:
    text = plain(value)
    found = _ENDS_IN_NUMBER.fullmatch(text)
    if _THOUSANDS.fullmatch(text):
        return "", Decimal(text.replace(",", ""))
    return (found[1], Decimal(found[2].replace(",", "."))) if found else text


def _mended(text: str) -> Iterator[Hashable]:
    """Yield the id as a number, and with each character dropped, replaced, added, or swapped with the next."""
    yield as_number(text)
    for at in range(len(text) + 1):
        before, one, two, rest = text[:at], text[at : at + 1], text[at + 1 : at + 2], text[at + 2 :]
        yield from (before + middle + rest for middle in (two, _WILDCARD + two, _WILDCARD + one + two, two + one))


def _loosely(id_: str) -> str:
    return re.sub(r"[\s_\u2010-\u2015]", "-", id_.casefold())
