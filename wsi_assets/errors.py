"""The errors that users are meant to read, and the words for their lists and counts.

Each error names its subject, the fault and the remedy.
"""

import errno
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from enum import StrEnum

_MOST_CHOICES = 40
_URL = re.compile(r"\w{2}://?\S+")  # A path that was made of a URL has lost a slash.
_SECRETS = re.compile(r"(?<=/)[^/]*:.*(?=@)|(?<=://)[^/]+(?=@)|(?<=\?).*[^.,:;)'\"]")
_FULL_DISK = ("No space left on device", "disk is full", "Disk quota exceeded")
_DENIED = {
    errno.EROFS: "{} cannot be written, because its file system is read-only. Work on a copy, or mount it writable.",
    errno.EACCES: "Permission denied for {}. Have its owner give you access, or work on a copy of your own.",
}


class Status(StrEnum):
    """Whether a slide can be used, as the `status` columns spell it."""

    OK = "ok"
    MISSING = "missing"
    UNREADABLE = "unreadable"
    NO_RESOLUTION = "no_resolution"
    UNSUPPORTED = "unsupported"
    NO_TISSUE = "no_tissue"
    UNFIT = "unfit"


class WsiAssetsError(Exception):
    """Something failed that the message alone explains."""

    def __str__(self) -> str:
        return without_secrets(super().__str__())


class StudyError(WsiAssetsError):
    """The study, a file it names or an argument is wrong. Trying again will not help."""


class PatientOverlapError(StudyError):
    """A patient is on both sides of a split."""


class UnreachableError(WsiAssetsError):
    """A file that the work needs is not there now."""


class WriteError(WsiAssetsError):
    """A file for the user could not be written. It may lie on another disk than the study."""


class GpuError(WsiAssetsError):
    """A GPU was full or faulty. Another may do the same work."""


class DamagedRecordError(WsiAssetsError):
    """Something that cannot be made again is damaged. It must never be taken for absent."""


class DamagedModelError(StudyError):
    """A file of a model's folder is not what was saved."""

    def __init__(self, message: str, fault: str = "") -> None:
        super().__init__(message)
        self.fault = fault


class UnusableSlideError(WsiAssetsError):
    """A slide's content rules it out. This is stored as its result, and the other slides go on."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(status, reason)
        self.status = status
        self.reason = reason

    def __str__(self) -> str:
        return self.reason


@contextmanager
def blaming(table: str) -> Iterator[None]:
    """Say which table of `study.toml` an error belongs to. The innermost one is kept."""
    try:
        yield
    except StudyError as error:
        if not str(error).startswith("["):
            error.args = (f"[{table}] {error}",)
        raise


def missing_extra(key: str, extra: str) -> StudyError:
    return StudyError(f"{key} needs the extra '{extra}'. In the checkout of wsi-assets: pip install \".[{extra}]\"")


def describe(error: BaseException) -> str:
    if is_full_disk(error) and not isinstance(error, WriteError):
        return "The disk is full. Free some space, perhaps with `wsi-assets clean`, and run again: nothing is lost."
    if isinstance(error, OSError) and error.errno in _DENIED and error.filename:
        return without_secrets(_DENIED[error.errno].format(error.filename))
    is_plain = isinstance(error, WsiAssetsError | OSError)
    return without_secrets(str(error) if is_plain else f"{type(error).__name__}: {error}")


def without_secrets(text: str) -> str:
    """Hide the user, the password and the query of each URL."""
    return _URL.sub(lambda url: _SECRETS.sub("...", url[0]), text)


def is_full_disk(error: BaseException) -> bool:
    """HDF5, SQLite, polars and safetensors each wrap it in an error of their own."""
    return any(sign in str(error) for sign in _FULL_DISK)


def some_of(names: Iterable[object], limit: int = 8) -> str:
    """List the first few names and count the rest."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest


def suggest(wrong: str, choices: Iterable[str]) -> str:
    """Offer the nearest valid choice and list them all. Of very many, offer the nearest or else the first few."""
    by_lower = {choice.lower(): choice for choice in choices}
    listing = f"Choose from: {some_of(by_lower.values(), _MOST_CHOICES)}." if by_lower else "There are none yet."
    if nearest := get_close_matches(wrong.lower(), by_lower, n=1):
        guess = f"Did you mean '{by_lower[nearest[0]]}'?"
        return f"{guess} {listing}" if 1 < len(by_lower) <= _MOST_CHOICES else guess
    return listing


def agreeing(count: int, one: str, several: str) -> str:
    return one if count == 1 else several


def counted(count: int, one: str, several: str | None = None) -> str:
    """Write `1 slide` or `2 slides`. Give `several` for an irregular noun, or where a verb must agree too."""
    regular = one + ("es" if one.endswith(("s", "x", "tch")) else "s")
    return f"{count:,} {agreeing(count, one, several or regular)}"
