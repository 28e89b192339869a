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
from wsi_assets.viewer.labels import LabelForm, fault_of, label_form, prediction_of
from wsi_assets.viewer.lookup import NotFoundError, SlideRef, StudyCache, find
from wsi_assets.viewer.tiles import require_as_last_read

_Short = Annotated[str, StringConstraints(strip_whitespace=True, max_length=200)]


class ReviewRequest(SlideRef, frozen=True):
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


class UndoRequest(BaseModel, frozen=True):
    review: str
    who: _Short = ""


def add_review(cache: StudyCache, new: ReviewRequest) -> str:
    """Record a review, and return its id."""
    viewed = find(cache, new)
    if new.version != viewed.file.fingerprint:
        raise StudyError("Its file has been replaced since you opened it. Open it again.")
    require_as_last_read(viewed.file)
    prediction = prediction_of(cache, viewed, new.experiment)
    if new.predicted and (new.model_version, new.predicted) != (
        prediction and (prediction.model_version, prediction.predicted)
    ):
        raise StudyError("Its prediction has changed since you opened it. Open it again.")
    form = label_form(cache, viewed, prediction)
    if new.verdict == "correct" and (fault := fault_of(new.values, form.choices)):
        raise StudyError(fault)
    review = Review(
        id=uuid.uuid4().hex,
        signed=_signature(new.who),
        cohort=viewed.ref.cohort,
        inbox_id=viewed.inbox.id if viewed.inbox else None,
        slide_id=viewed.ref.slide,
        fingerprint=viewed.file.fingerprint,
        verdict=new.verdict,
        values={name: new.values[name] for name in form.choices if name in new.values and new.verdict != "unfit"},
        comment=new.comment or None,
        experiment=prediction.experiment if prediction else None,
        model_version=prediction.model_version if prediction else None,
        predicted=prediction.predicted if prediction else None,
        correction=_correction(new.values, form) if new.verdict == "correct" else None,
    )
    plan, entry = cache.now.plan, asdict(review)

    def if_sound(entries: Sequence[Json]) -> Iterator[Json]:
        if review.correction:
            _require_sound(Plan(plan.study, reviews=Reviews(plan.store, [*entries, entry])))
        yield entry

    prepare(cache.store)
    plan.reviews.record.extend(if_sound)
    return review.id


def undo_review(cache: StudyCache, request: UndoRequest) -> None:
    def unless_undone(entries: Sequence[Json]) -> Iterator[Json]:
        review = Reviews(cache.store, entries).by_id.get(request.review)
        if review is None:
            raise NotFoundError("There is no such review.")
        if not review.undone:
            yield {"undoes": review.id, "signed": asdict(_signature(request.who))}

    Reviews(cache.store).record.extend(unless_undone)


def _signature(who: str) -> Signature:
    now = signed()
    return Signature(at=now["at"], who=who or now["who"], login=now["who"])


def _correction(values: dict[str, str], form: LabelForm) -> SheetCorrection | None:
    if form.row is None:
        return None
    slide_id, case_id = form.row.slide_id, form.row.cells.case_id
    return form.row.cohort.for_the_record(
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
