"""What the page shows, as JSON: one slide, the review queue, and the search."""

from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import asdict

from wsi_assets.doubts import marks_among
from wsi_assets.drafts import Json
from wsi_assets.engine.queries import ready_queries
from wsi_assets.errors import UnusableSlideError, WsiAssetsError, describe
from wsi_assets.operations.record_rows import in_words
from wsi_assets.operations.similar import Entry, Place, most_similar
from wsi_assets.operations.warnings import why_lapsed
from wsi_assets.pipeline.plan.reviews import Review
from wsi_assets.serving.inbox_labels import InboxLabels
from wsi_assets.serving.live_study import LiveStudy
from wsi_assets.viewer.labels import LabelForm, label_form, prediction_of
from wsi_assets.viewer.lookup import SlideRef, StudyCache, ViewedSlide, row_in
from wsi_assets.viewer.tiles import TILE_PX, cached_slide, coarsest_level

_WARNINGS = """
    SELECT kind, if(kind LIKE '%unusable', 'Unusable ', '') || message AS message FROM warnings
    WHERE cohort = $holder AND subject IN ($slide, $holder || '/' || $slide)
        AND starts_with(kind, 'scan_') = $is_scan AND NOT regexp_matches(kind, '^scan_(then_)?(outdated|unfit)$')
        AND NOT starts_with(message, '(unfit)')
    ORDER BY kind"""
"""Whether it is outdated or unfit comes from the records, which may be newer."""
LOOK_ALIKES = """
    SELECT other_cohort AS cohort, other_slide_id AS slide_id, similarity FROM look_alikes
    WHERE cohort = $cohort AND slide_id = $slide
    UNION ALL SELECT cohort, slide_id, similarity FROM look_alikes
    WHERE other_cohort = $cohort AND other_slide_id = $slide"""
_MOST_WAITING, _MOST_REVIEWED, _MOST_FOUND, _MOST_SIMILAR = 200, 20, 200, 5
"""The first two are for each reason."""
_WEIGHT = ("agree", "correct", "unfit")


def describe_slide(cache: StudyCache, viewed: ViewedSlide, experiment: str | None) -> Json:
    ref, row, prediction = viewed.ref, viewed.row, prediction_of(cache, viewed, experiment)
    warnings = cache.rows(_WARNINGS, holder=ref.inbox or ref.cohort, slide=ref.slide, is_scan=bool(ref.inbox))
    case_id = viewed.inbox and InboxLabels(viewed.inbox).of(ref.slide).case_id
    form, doubt = label_form(cache, viewed, prediction), (prediction and prediction.warning) or ""
    marks = marks_among([*(one["kind"] for one in warnings), *(prediction.doubts if prediction else ())])
    return {
        "ref": ref.names,
        "version": viewed.file.fingerprint,
        "case_id": case_id or (row and row.cells.case_id),
        "first_scan": viewed.first_scan and viewed.first_scan.names,
        "has_annotations": bool(viewed.annotations),
        "experiments": viewed.experiments,
        "prediction": prediction and asdict(prediction),
        "warnings": [one["message"] for one in warnings if one["message"] not in doubt],
        "marks": {mark.value: mark.message for mark in marks},
        "label": form.as_json(),
        "reviews": [_review(one, why_lapsed(cache.now.plan, one)) for one in _reviews_of(cache, viewed, form)],
    }


def describe_image(viewed: ViewedSlide) -> Json:
    """Return the slide's geometry, or why it cannot be shown."""
    try:
        slide = cached_slide(viewed.slide_layer().file)
    except (WsiAssetsError, OSError) as error:
        return {"fault": describe(error)}
    mpp, mask = None, viewed.mask_layer()
    with suppress(UnusableSlideError):
        mpp = viewed.given_mpp.for_slide(slide)
    return {
        "bounds": slide.bounds._asdict(),
        "mpp": mpp,
        "tile_px": TILE_PX,
        "coarsest_level": coarsest_level(slide.bounds),
        "mask": mask and mask.version,
    }


def describe_similar(ref: SlideRef, known: list[Entry], look_alikes: list[Json]) -> Json:
    twins = {Place(row["cohort"], None, row["slide_id"]): row["similarity"] for row in look_alikes}
    nearest = twins | dict(most_similar(Place(ref.cohort, ref.inbox, ref.slide), known, _MOST_SIMILAR))
    items = [
        {
            "ref": SlideRef(cohort=place.cohort, inbox=place.inbox, slide=place.slide_id).names,
            "similarity": similarity,
            "look_alike": place in twins,
        }
        for place, similarity in nearest.items()
    ]
    return {"items": items}


def _reviews_of(cache: StudyCache, viewed: ViewedSlide, form: LabelForm) -> list[Review]:
    """Return the standing reviews of the slide's file, and any other that corrects its row of the sheet."""
    ids = {review.id for review in cache.now.plan.reviews.of_file(viewed.file)}
    if row := form.row:
        for id_, change in row.cohort.corrections.items():
            if change.case_id == row.cells.case_id and row.cells in change.rows_in(row.cohort.sheet):
                ids.add(id_)
    return [review for review in cache.now.plan.reviews.standing if review.id in ids]


def _review(review: Review, lapse: str | None) -> Json:
    return {
        "id": review.id,
        "at": review.signed.at,
        "who": review.signed.who,
        "verdict": review.verdict,
        "said": in_words(review) + (f" That no longer counts: {lapse}." if lapse else ""),
        "comment": review.comment,
    }


def review_queue(cache: StudyCache) -> list[Json]:
    """Return a group for each reason. What has been reviewed keeps its position, so that one can go back to it."""
    study, groups = cache.now, dict[str, dict[Hashable, Json]]()
    reviews = _reviews_by_slide(study)
    disputed = {own[-1].id for own in study.plan.reviews.disputes()}
    for ref, own in reviews.items():
        if disputed.intersection(review.id for review in own):
            who = ", ".join(dict.fromkeys(review.signed.who for review in own))
            groups.setdefault("disputed", {})[ref] = {"ref": ref.names, "detail": who, "verdict": None}
    for row in cache.rows(ready_queries()["review_queue"].read_text(encoding="utf-8")):
        if now := _ref_now(study, row):
            item = {"ref": now.names, "experiment": row["experiment"], "detail": row["detail"]}
            item["verdict"] = _verdict([one for one in reviews.get(now, []) if _answers(study, one, row)])
            groups.setdefault(row["reason"], {}).setdefault((now, _question(study, row["experiment"])), item)
    return [_shortened(reason, list(items.values())) for reason, items in groups.items()]


def search(cache: StudyCache, text: str) -> Json:
    """Return the scans and slides that have the text in their id, patient, label, cohort or inbox."""
    reviews = _reviews_by_slide(cache.now)
    found = [one for one in _everything(cache.now) if text.casefold() in " ".join(filter(None, one)).casefold()]
    items = []
    for cohort, inbox, slide_id, detail in found[:_MOST_FOUND]:
        ref = SlideRef(cohort=cohort, inbox=inbox, slide=slide_id)
        items.append({"ref": ref.names, "detail": detail, "verdict": _verdict(reviews.get(ref, []))})
    return {"count": len(found), "items": items}


def _everything(study: LiveStudy) -> Iterator[tuple[str | None, str | None, str, str]]:
    for inbox in study.inboxes:
        yield from ((None, inbox.name, scan_id, "") for scan_id in reversed(inbox.known_files))
    for cohort in (cohort for cohort in study.plan.cohorts if not cohort.sources):
        for row in cohort.reviewed_sheet.rows:
            yield cohort.name, None, row.slide_id, ", ".join(filter(None, (row.case_id, row.get("label"))))


def _ref_now(study: LiveStudy, row: Json) -> SlideRef | None:
    """Return where a row of the queue is in today's study, or None if its cohort, inbox or slide has left."""
    if row["inbox"]:
        return SlideRef(inbox=row["inbox"], slide=row["slide_id"]) if row["inbox"] in study.settings.inboxes else None
    own = row["cohort"] in study.settings.cohorts and row_in(study.plan.cohort(row["cohort"]), row["slide_id"])
    return own.ref if own else None


def _reviews_by_slide(study: LiveStudy) -> dict[SlideRef, list[Review]]:
    reviews = study.plan.reviews.by_fingerprint
    if not reviews:
        return {}
    holders = [
        *(({"inbox": inbox.name}, inbox.known_files) for inbox in study.inboxes),
        *(({"cohort": cohort.name}, cohort.known_files) for cohort in study.plan.cohorts),
    ]
    return {
        SlideRef(**holder, slide=name): reviews[file.fingerprint]
        for holder, files in holders
        for name, file in files.items()
        if file.fingerprint in reviews
    }


def _question(study: LiveStudy, experiment: str | None) -> Hashable:
    """Return what an experiment predicts. Experiments that share it, as a sweep's do, need only one look at a slide."""
    settings = study.settings.experiments.get(experiment or "")
    return (settings.target, settings.time, settings.event) if settings else experiment


def _answers(study: LiveStudy, review: Review, row: Json) -> bool:
    """Tell whether a review settles this row of the queue.

    It must be of the same label, and agreeing with one version says nothing of the next.
    """
    if review.verdict == "unfit" or row["experiment"] is None:
        return True
    if review.verdict == "agree" and review.model_version not in {None, row["model_version"] or review.model_version}:
        return False
    is_asked = _question(study, review.experiment) == _question(study, row["experiment"])
    return is_asked and not why_lapsed(study.plan, review)


def _verdict(reviews: list[Review]) -> str | None:
    return max((review.verdict for review in reviews), key=_WEIGHT.index, default=None)


def _shortened(reason: str, items: list[Json]) -> Json:
    waiting, reviewed = (
        [at for at, item in enumerate(items) if bool(item["verdict"]) == done] for done in (False, True)
    )
    kept = sorted([*waiting[:_MOST_WAITING], *reviewed[-_MOST_REVIEWED:]])
    return {"reason": reason, "waiting": len(waiting), "items": [items[at] for at in kept]}
