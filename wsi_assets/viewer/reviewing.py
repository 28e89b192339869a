"""Record a review, or undo one. A correction that the study could not run with is refused."""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Annotated

from pydantic import BaseModel, Field, StringConstraints

from wsi_assets.cohorts.sheet import Correction
from wsi_assets.drafts import Json
from wsi_assets.engine.layout import prepare
from wsi_assets.engine.records import signed
from wsi_assets.errors import StudyError
from wsi_assets.pipeline.plan.designs import Reviewed
from wsi_assets.pipeline.plan.reviews import Review, Reviews, ReviewVerdict, SheetCorrection, Signature
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.viewer.desk import Desk, NotFoundError, Place, find
from wsi_assets.viewer.labels import LabelForm, fault_of, label_form, reading_of
from wsi_assets.viewer.tiles import require_as_last_read

_Short = Annotated[str, StringConstraints(strip_whitespace=True, max_length=200)]


class NewReview(Place, frozen=True):
    version: str
    """Of the file that the reviewer saw."""
    experiment: str | None = None
    model_version: int | None = None
    predicted: str | None = None
    """With `model_version`, what the reviewer saw the model say."""
    verdict: ReviewVerdict
    values: dict[str, _Short] = Field(default_factory=dict)
    comment: Annotated[str, StringConstraints(strip_whitespace=True, max_length=2000)] = ""
    who: _Short = ""


class Undoing(BaseModel, frozen=True):
    review: str
    who: _Short = ""


def add_review(desk: Desk, new: NewReview) -> str:
    """Record a review, and return its id."""
    specimen = find(desk, new)
    if new.version != specimen.file.fingerprint:
        raise StudyError("Its file has been replaced since you opened it. Open it again.")
    require_as_last_read(specimen.file)
    reading = reading_of(desk, specimen, new.experiment)
    if new.predicted and (new.model_version, new.predicted) != (reading and (reading.model_version, reading.predicted)):
        raise StudyError("Its prediction has changed since you opened it. Open it again.")
    form = label_form(desk, specimen, reading)
    if new.verdict == "correct" and (fault := fault_of(new.values, form.choices)):
        raise StudyError(fault)
    review = Review(
        id=uuid.uuid4().hex,
        signed=_signature(new.who),
        cohort=specimen.place.cohort,
        inbox_id=specimen.inbox.id if specimen.inbox else None,
        slide_id=specimen.place.slide,
        fingerprint=specimen.file.fingerprint,
        verdict=new.verdict,
        values={name: new.values[name] for name in form.choices if name in new.values and new.verdict != "unfit"},
        comment=new.comment or None,
        experiment=reading.experiment if reading else None,
        model_version=reading.model_version if reading else None,
        predicted=reading.predicted if reading else None,
        correction=_correction(new.values, form) if new.verdict == "correct" else None,
    )
    plan, entry = desk.now.plan, asdict(review)

    def if_sound(entries: Sequence[Json]) -> Iterator[Json]:
        if review.correction:
            _require_sound(Plan(plan.study, reviews=Reviews(plan.store, [*entries, entry])))
        yield entry

    prepare(desk.store)
    plan.reviews.record.extend(if_sound)
    return review.id


def undo_review(desk: Desk, undoing: Undoing) -> None:
    def unless_undone(entries: Sequence[Json]) -> Iterator[Json]:
        if (review := Reviews(desk.store, entries).by_id.get(undoing.review)) is None:
            raise NotFoundError("There is no such review.")
        if not review.undone:
            yield {"undoes": review.id, "signed": asdict(_signature(undoing.who))}

    Reviews(desk.store).record.extend(unless_undone)


def _signature(who: str) -> Signature:
    now = signed()
    return Signature(at=now["at"], who=who or now["who"], login=now["who"])


def _correction(values: dict[str, str], form: LabelForm) -> SheetCorrection | None:
    if form.row is None:
        return None
    cohort, slide_id = form.row
    case_id = cohort.sheet.by_slide[slide_id].case_id
    return cohort.for_the_record(
        Correction(slide_id=slide_id, case_id=case_id, of_patient=form.is_of_patient, values=values, replaces=form.own)
    )


def _require_sound(plan: Plan) -> None:
    """Refuse a correction that an experiment cannot train with. One member of a sweep is tried for each target."""
    study = plan.study
    for name in {(study.sweep_of(name) or name, own.target): name for name, own in study.experiments.items()}.values():
        try:
            Reviewed(plan.design(name))
        except StudyError as error:
            raise StudyError(f"It was not recorded, since the study could not run with it. {error}") from None
