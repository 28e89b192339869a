"""What the page shows, as JSON: one slide, the review queue, and the search."""

from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import asdict

from wsi_assets.doubts import marks_among
from wsi_assets.drafts import Json
from wsi_assets.engine.queries import ready_queries
from wsi_assets.errors import Status, UnusableSlideError, WsiAssetsError, describe
from wsi_assets.operations.record_rows import in_words
from wsi_assets.operations.warnings import why_lapsed
from wsi_assets.pipeline.plan.reviews import Review, label_in_words
from wsi_assets.reports.wording import heatmap_note
from wsi_assets.serving.inbox_labels import InboxLabels
from wsi_assets.serving.live_study import LiveStudy
from wsi_assets.viewer.desk import Desk, NotFoundError, Place, Specimen, row_in
from wsi_assets.viewer.labels import LabelForm, experiments_of, label_form, reading_of
from wsi_assets.viewer.tiles import TILE_PX, HeatLayer, MaskLayer, SlideLayer, coarsest_level, opened

_WARNINGS = """
    SELECT kind, if(kind LIKE '%unusable', 'Unusable ', '') || message AS message FROM warnings
    WHERE cohort = $holder AND subject IN ($slide, $holder || '/' || $slide)
        AND starts_with(kind, 'scan_') = $is_scan AND NOT regexp_matches(kind, '^scan_(then_)?(outdated|unfit)$')
        AND NOT starts_with(message, '(unfit)')
    ORDER BY kind"""
"""Whether it is outdated or unfit comes from the records, which may be newer."""
_MOST_WAITING, _MOST_REVIEWED, _MOST_FOUND = 200, 20, 200
"""The first two are for each reason."""
_WEIGHT = ("agree", "correct", "unfit")


def described(desk: Desk, specimen: Specimen, experiment: str | None) -> Json:
    place, row, reading = specimen.place, specimen.row, reading_of(desk, specimen, experiment)
    warnings = desk.rows(_WARNINGS, holder=place.inbox or place.cohort, slide=place.slide, is_scan=bool(place.inbox))
    case_id = specimen.inbox and InboxLabels(specimen.inbox).despite_faults().of(place.slide).case_id
    form, doubt = label_form(desk, specimen, reading), (reading and reading.warning) or ""
    marks = marks_among([*(one["kind"] for one in warnings), *(reading.doubts if reading else ())])
    return {
        "place": place.names,
        "version": specimen.file.fingerprint,
        "case_id": case_id or (row and row.cohort.sheet.by_slide[row.slide_id].case_id),
        "first_scan": specimen.first_scan and specimen.first_scan.names,
        "has_annotations": bool(specimen.annotations),
        "experiments": experiments_of(desk, specimen),
        "reading": reading and asdict(reading),
        "warnings": [one["message"] for one in warnings if one["message"] not in doubt],
        "marks": {mark.value: mark.message for mark in marks},
        "label": _label(form),
        "reviews": [_review(one, why_lapsed(desk.now.plan, one)) for one in _reviews_of(desk, specimen, form)],
    }


def slide_layer(specimen: Specimen) -> SlideLayer:
    """Refuse a file that was found unreadable, without opening it: it may be one that crashes its decoder."""
    if specimen.file.kind == "bag file":
        raise NotFoundError("It has features made elsewhere, and no pixels to show.")
    if specimen.mask and specimen.mask.artifact.metadata() and specimen.mask.usability().status == Status.UNREADABLE:
        specimen.mask.usability().require_usable()
    return SlideLayer(specimen.file)


def mask_layer(specimen: Specimen) -> MaskLayer | None:
    stored = specimen.mask and specimen.mask.artifact.metadata()
    if specimen.mask and stored and specimen.mask.path.name in stored.files:
        return MaskLayer(specimen.mask.path, stored.output)
    return None


def described_image(specimen: Specimen) -> Json:
    """Return the slide's geometry, or why it cannot be shown."""
    try:
        slide = (_held := opened(slide_layer(specimen).file)).slide
    except (WsiAssetsError, OSError) as error:
        return {"fault": describe(error)}
    mpp, mask = None, mask_layer(specimen)
    with suppress(UnusableSlideError):
        mpp = specimen.given_mpp.for_slide(slide)
    return {
        "bounds": slide.bounds._asdict(),
        "mpp": mpp,
        "tile_px": TILE_PX,
        "coarsest_level": coarsest_level(slide.bounds),
        "mask": mask and mask.version,
    }


def described_heat(layer: HeatLayer) -> Json:
    about = layer.about
    return {
        "version": layer.version,
        **{name: about[name] for name in ("kind", "class", "colours")},
        "note": heatmap_note(about),
        "hottest": layer.hottest(),
    }


def _label(form: LabelForm) -> Json:
    return {
        "fields": [{"column": column, "choices": choices} for column, choices in form.choices.items()],
        "now": form.now,
        "in_words": label_in_words(form.now),
        "in_sheet": form.own_label,
        "agreed": form.agreed,
        "row": form.row and {"cohort": form.row.cohort.name, "slide": form.row.slide_id},
        "is_of_patient": form.is_of_patient,
    }


def _reviews_of(desk: Desk, specimen: Specimen, form: LabelForm) -> list[Review]:
    """Return the standing reviews of the specimen's file, and any other that corrects its row of the sheet."""
    ids = {review.id for review in desk.now.plan.reviews.of_file(specimen.file)}
    if row := form.row:
        own = row.cohort.sheet.by_slide[row.slide_id]
        for id_, change in row.cohort.corrections.items():
            ids |= {id_} if change.case_id == own.case_id and own in change.rows_in(row.cohort.sheet) else set()
    return [review for review in desk.now.plan.reviews.standing if review.id in ids]


def _review(review: Review, lapse: str | None) -> Json:
    return {
        "id": review.id,
        "at": review.signed.at,
        "who": review.signed.who,
        "verdict": review.verdict,
        "said": in_words(review) + (f" That no longer counts: {lapse}." if lapse else ""),
        "comment": review.comment,
    }


def review_queue(desk: Desk) -> list[Json]:
    """Return a group for each reason. What has been reviewed keeps its place, so that one can go back to it."""
    study, groups = desk.now, dict[str, dict[Hashable, Json]]()
    reviews = _reviews_by_place(study)
    disputed = {own[-1].id for own in study.plan.reviews.disputes()}
    for place, own in reviews.items():
        if disputed.intersection(review.id for review in own):
            who = ", ".join(dict.fromkeys(review.signed.who for review in own))
            groups.setdefault("disputed", {})[place] = {"place": place.names, "detail": who, "verdict": None}
    for row in desk.rows(ready_queries()["review_queue"].read_text(encoding="utf-8")):
        if now := _place_now(study, row):
            item = {"place": now.names, "experiment": row["experiment"], "detail": row["detail"]}
            item["verdict"] = _verdict([one for one in reviews.get(now, []) if _answers(study, one, row)])
            groups.setdefault(row["reason"], {}).setdefault((now, _question(study, row["experiment"])), item)
    return [_shortened(reason, list(items.values())) for reason, items in groups.items()]


def search(desk: Desk, text: str) -> Json:
    """Return the scans and slides that have the text in their id, patient, label, cohort or inbox."""
    reviews = _reviews_by_place(desk.now)
    found = [one for one in _everything(desk.now) if text.casefold() in " ".join(filter(None, one)).casefold()]
    items = []
    for cohort, inbox, slide_id, detail in found[:_MOST_FOUND]:
        place = Place(cohort=cohort, inbox=inbox, slide=slide_id)
        items.append({"place": place.names, "detail": detail, "verdict": _verdict(reviews.get(place, []))})
    return {"count": len(found), "items": items}


def _everything(study: LiveStudy) -> Iterator[tuple[str | None, str | None, str, str]]:
    for inbox in study.inboxes:
        yield from ((None, inbox.name, scan_id, "") for scan_id in reversed(inbox.known_files))
    for cohort in (cohort for cohort in study.plan.cohorts if not cohort.sources):
        for row in cohort.reviewed_sheet.rows:
            yield cohort.name, None, row.slide_id, ", ".join(filter(None, (row.case_id, row.get("label"))))


def _place_now(study: LiveStudy, row: Json) -> Place | None:
    """Return where a row of the queue is in today's study, or None if its cohort, inbox or slide has left."""
    if row["inbox"]:
        return Place(inbox=row["inbox"], slide=row["slide_id"]) if row["inbox"] in study.settings.inboxes else None
    own = row["cohort"] in study.settings.cohorts and row_in(study.plan.cohort(row["cohort"]), row["slide_id"])
    return Place(cohort=own.cohort.name, slide=own.slide_id) if own else None


def _reviews_by_place(study: LiveStudy) -> dict[Place, list[Review]]:
    if not (reviews := study.plan.reviews.by_fingerprint):
        return {}
    holders = [
        *(({"inbox": inbox.name}, inbox.known_files) for inbox in study.inboxes),
        *(({"cohort": cohort.name}, cohort.known_files) for cohort in study.plan.cohorts),
    ]
    return {
        Place(**holder, slide=name): reviews[file.fingerprint]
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
