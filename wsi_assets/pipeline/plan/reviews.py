"""The record of what reviewers have said of slides and scans. Undoing a review is an entry too."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from wsi_assets.cohorts.sheet import Correction
from wsi_assets.drafts import Json, read_cache, write_cache
from wsi_assets.engine.records import Record
from wsi_assets.engine.sources import SourceFile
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
    undone: Signature | None = None

    @property
    def label(self) -> str | None:
        return label_in_words(self.values)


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
        """Return each reviewer's last word on every file about which they differ."""
        last_words = ([*{one.signed.who: one for one in own}.values()] for own in self.by_fingerprint.values())
        return [own for own in last_words if any(_differ(one, other) for one in own for other in own)]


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


def _differ(one: Review, other: Review) -> bool:
    if (one.verdict == "unfit") != (other.verdict == "unfit"):
        return True
    is_one_question = one.experiment == other.experiment or bool(one.cohort or other.cohort)  # A chain asks two.
    return is_one_question and any(other.values.get(column, value) != value for column, value in one.values.items())
