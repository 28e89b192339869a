"""The record of what reviewers have said of slides and scans. Undoing a review is an entry too."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from wsi_assets.cohorts.clinical import numbers_among
from wsi_assets.cohorts.sheet import Correction
from wsi_assets.cohorts.spellings import plain
from wsi_assets.drafts import Json, read_cache, write_cache
from wsi_assets.engine.records import Record
from wsi_assets.engine.sources import SourceFile
from wsi_assets.errors import StudyError
from wsi_assets.grouping import grouped

ReviewVerdict = Literal["agree", "correct", "unfit"]
PUBLISHED = "published_reviews.json"


@dataclass(frozen=True, kw_only=True)
class Signature:
    at: str
    who: str
    """As the reviewer gave it."""
    login: str
    """Of whoever ran the viewer."""


@dataclass(frozen=True, kw_only=True)
class SheetCorrection:
    """A correction with the ids and headers of the sheet's file. It holds while the cohort keeps its name or file."""

    cohort: str
    sheet: str
    change: Correction

    @property
    def cells(self) -> set[tuple[str, ...]]:
        """Every name by which another review may know the cells that it is of."""
        own = self.change
        rows = [("slide", own.slide_id), ("patient", own.case_id)] if own.of_patient else [("slide", own.slide_id)]
        return {(holder, *row, *own.values) for holder in (self.cohort, self.sheet) for row in rows}


@dataclass(frozen=True, kw_only=True)
class Review:
    id: str
    signed: Signature
    cohort: str | None
    """Its name at the time."""
    inbox_id: str | None
    slide_id: str
    fingerprint: str
    verdict: ReviewVerdict
    values: dict[str, str]
    """The label that was agreed with or given, by column."""
    comment: str | None
    experiment: str | None
    model_version: int | None
    predicted: str | None
    """What the reviewer was shown."""
    correction: SheetCorrection | None = None
    about: SheetCorrection | None = None
    """The same values on the row of its first scan, which all scans of one slide share. It changes no label."""
    undone: Signature | None = None

    @property
    def label(self) -> str | None:
        return label_in_words(self.values)

    @property
    def subjects(self) -> set[tuple[str | None, ...]]:
        """Two reviews are of one label if they share any of these. A chain asks two things of one file."""
        row = self.about or self.correction
        of_row = row.cells if row else set()
        of_slide = {(self.cohort, "slide", self.slide_id, *self.values)} if self.cohort else set()
        return {(self.fingerprint, self.experiment, *self.values), *of_row, *of_slide} if self.values else set()


_REVIEW = TypeAdapter(Review)


class Reviews:
    """The study's reviews, read when first needed. `entries` stands in for the record, to try other reviews out."""

    def __init__(self, store: Path, entries: Sequence[Json] | None = None) -> None:
        self.record = Record(store, "reviews")
        self._entries = entries

    @cached_property
    def entries(self) -> Sequence[Json]:
        return self.record.entries() if self._entries is None else self._entries

    @cached_property
    def by_id(self) -> dict[str, Review]:
        """Oldest first, with those that were undone."""
        reviews: dict[str, Review] = {}
        for entry in self.entries:
            if "undoes" not in entry:
                reviews[entry["id"]] = _REVIEW.validate_python(entry)
            elif review := reviews.get(entry["undoes"]):  # Salvage may have lost it.
                reviews[review.id] = replace(review, undone=Signature(**entry["signed"]))
        return reviews

    @cached_property
    def standing(self) -> list[Review]:
        return [review for review in self.by_id.values() if not review.undone]

    @cached_property
    def by_fingerprint(self) -> dict[str, list[Review]]:
        """The standing reviews of each file. A verdict follows a file's content, so it does not pass to a new scan."""
        return dict(grouped((review.fingerprint, review) for review in self.standing))

    def of_file(self, file: SourceFile) -> list[Review]:
        return [review for own in sorted(file.hashes) for review in self.by_fingerprint.get(own, ())]

    def disputes(self) -> list[list[Review]]:
        """Return each reviewer's last word on every file's fitness, and on every label, about which they differ.

        `unfit` is its reviewer's last word until it is undone, since it counts for as long.
        """
        unfit_last = (sorted(own, key=lambda one: one.verdict == "unfit") for own in self.by_fingerprint.values())
        of_files = map(_last_words, unfit_last)
        found = [own for own in of_files if len({one.verdict == "unfit" for one in own}) > 1]
        of_labels = grouped((subject, one) for one in self.standing for subject in one.subjects).values()
        outdated = {one.id for own in of_labels for one in own if one not in _last_words(own)}
        last_words = ([one for one in own if one.id not in outdated] for own in of_labels)
        found += [own for own in last_words if any(_differ(one, own[0]) for one in own[1:])]
        by_ids = {frozenset(one.id for one in own): own for own in found}
        return [own for ids, own in by_ids.items() if not any(ids < others for others in by_ids)]


def note_published(store: Path, reviews: Reviews) -> None:
    write_cache(store / PUBLISHED, {"entries": len(reviews.entries)})


def as_last_published(store: Path) -> Reviews:
    """Return the reviews that the published models were trained with."""
    return Reviews(store, Reviews(store).entries[: read_cache(store / PUBLISHED).get("entries")])


def label_in_words(values: dict[str, str]) -> str | None:
    if len(values) > 1:
        return ", ".join(f"{column} {value}" for column, value in values.items())
    return next(iter(values.values()), None)


def why_unfit(reviews: Sequence[Review]) -> str | None:
    for review in reviews:
        if review.verdict == "unfit":
            return f"{review.signed.who} marked it unfit{f': {review.comment}' if review.comment else '.'}"
    return None


def _last_words(reviews: list[Review]) -> list[Review]:
    return list({plain(one.signed.who): one for one in reviews}.values())


def _differ(one: Review, other: Review) -> bool:
    return not all(map(same_value, one.values.values(), other.values.values(), one.values))


def same_value(one: str, other: str, column: str) -> bool:
    """Tell whether two cells say the same, as `48.2` and `48.20` do."""
    with suppress(StudyError):
        return len(set(numbers_among({"one": one, "other": other}, column).values())) == 1
    return one.casefold() == other.casefold()
