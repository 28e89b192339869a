"""What the page shows, as JSON: one slide, the review queue, the search and the list of reviews."""

import unicodedata
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import TypeVar

from pydantic import BaseModel
from shapely.geometry import mapping

from wsi_assets.cohorts.delimited import column_key
from wsi_assets.doubts import marks_among
from wsi_assets.drafts import Json
from wsi_assets.engine.queries import ready_queries
from wsi_assets.errors import UnusableSlideError, WsiAssetsError, describe
from wsi_assets.heatmaps.annotations import read_annotations
from wsi_assets.heatmaps.drawn_classes import UNCLASSIFIED
from wsi_assets.operations.record_rows import in_words
from wsi_assets.operations.similar import MAPS, Place, entries, most_similar, scan_bags
from wsi_assets.operations.warnings import why_lapsed
from wsi_assets.pipeline.plan.reviews import Review, label_in_words
from wsi_assets.scoring import NOTICE
from wsi_assets.serving.inbox_labels import InboxLabels
from wsi_assets.viewer.lookup import RowRef, SlideQuery, SlideRef, StudyCache, ViewedSlide, ViewedStudy, find
from wsi_assets.viewer.reviewing import LabelForm, prediction_of
from wsi_assets.viewer.tiles import TILE_PX, cached_slide, coarsest_level

_WARNINGS = """
    SELECT kind, if(kind LIKE '%unusable', 'Unusable ', '') || message AS message FROM warnings
    WHERE cohort = $holder AND subject IN ($slide, $holder || '/' || $slide)
        AND starts_with(kind, 'scan_') = $is_scan AND NOT regexp_matches(kind, '^scan_(then_)?(outdated|unfit)$')
        AND NOT starts_with(message, '(unfit)') AND NOT starts_with(kind, 'review_')
    ORDER BY kind"""
"""Whether it is outdated, unfit or disputed comes from the records, which may be newer."""
_LOOK_ALIKES = """
    SELECT other_cohort AS cohort, other_slide_id AS slide_id, similarity FROM look_alikes
    WHERE cohort = $cohort AND slide_id = $slide
    UNION ALL SELECT cohort, slide_id, similarity FROM look_alikes
    WHERE other_cohort = $cohort AND other_slide_id = $slide"""
_MOST_WAITING, _MOST_REVIEWED, _MOST_FOUND, _MOST_SIMILAR = 200, 20, 200, 5
"""The first two are for each reason."""
_WEIGHT = ("agree", "correct", "unfit")
_Key = TypeVar("_Key")


class Search(BaseModel):
    text: str = ""


def slide(cache: StudyCache, query: SlideQuery) -> Json:
    with cache.lock:
        study, viewed = cache.now, find(cache, query)
        ref, prediction = viewed.ref, prediction_of(cache, viewed, query.experiment)
        warnings = cache.rows(_WARNINGS, holder=ref.inbox or ref.cohort, slide=ref.slide, is_scan=bool(ref.inbox))
        case_id = viewed.inbox and InboxLabels(viewed.inbox).of(ref.slide).case_id
        form, doubt = LabelForm(cache, viewed, prediction), (prediction and prediction.warning) or ""
        marks = marks_among([*(one["kind"] for one in warnings), *(prediction.doubts if prediction else ())])
        reviews = _reviews_of(study, viewed, form)
        described = {
            "ref": ref.names,
            "version": viewed.file.fingerprint,
            "case_id": case_id or (viewed.row and viewed.row.cells.case_id),
            "first_scan": viewed.first_scan and viewed.first_scan.ref.names,
            "has_annotations": bool(viewed.annotations),
            "experiments": viewed.experiments,
            "prediction": prediction and asdict(prediction),
            "warnings": [one["message"] for one in warnings if one["message"] not in doubt],
            "marks": {mark.value: mark.message for mark in marks},
            "label": {
                "fields": [{"column": column, "choices": choices} for column, choices in form.choices.items()],
                "now": form.now,
                "in_words": label_in_words(form.now),
                "in_sheet": label_in_words({column: value for column, value in form.in_sheet.items() if value}),
                "agreed": form.agreed,
                "row": form.row and form.row.ref.names,
                "is_of_patient": form.is_of_patient,
            },
            "reviews": [_review(study, review) for review in reviews],
            "is_disputed": any(all(one in reviews for one in own) for own in study.disputes),
        }
    return described | {"image": _image(viewed)}


def _image(viewed: ViewedSlide) -> Json:
    """Return the slide's geometry, or why it cannot be shown."""
    try:
        opened = cached_slide(viewed.slide_layer().file)
    except (WsiAssetsError, OSError) as error:
        return {"fault": describe(error)}
    mpp, mask = None, viewed.mask_layer()
    with suppress(UnusableSlideError):
        mpp = viewed.given_mpp.for_slide(opened)
    return {
        "bounds": opened.bounds._asdict(),
        "mpp": mpp,
        "tile_px": TILE_PX,
        "coarsest_level": coarsest_level(opened.bounds),
        "mask": mask and mask.version,
    }


def _reviews_of(study: ViewedStudy, viewed: ViewedSlide, form: LabelForm) -> list[Review]:
    """Return the standing reviews of the slide's file, and those of its label that were given on another."""
    row = form.laid_over(dict.fromkeys(form.choices, ""), first_scan=True)
    cells, own = row.cells if row else set(), study.plan.reviews.of_file(viewed.file)
    return [review for review in study.plan.reviews.standing if review in own or cells & review.subjects]


def _review(study: ViewedStudy, review: Review) -> Json:
    place, lapse = study.place_of(review), why_lapsed(study.plan, review)
    return {
        "id": review.id,
        "ref": place and place.names,
        "slide": review.slide_id,
        "experiment": _experiment_of(study, review),
        "at": review.signed.at,
        "who": review.signed.who,
        "verdict": review.verdict,
        "said": in_words(review) + (f" That no longer counts: {lapse}." if lapse else ""),
        "comment": review.comment,
    }


def _experiment_of(study: ViewedStudy, review: Review) -> str | None:
    """If its own has been renamed or removed, take another that predicts the same."""
    experiments = study.settings.experiments
    alike = (name for name, own in experiments.items() if column_key(own.event or own.target) in review.values)
    return review.experiment if review.experiment in experiments else next(alike, review.experiment)


def similar(cache: StudyCache, asked: SlideRef) -> Json:
    with cache.lock:
        ref, maps, scans = find(cache, asked).ref, cache.rows(MAPS), scan_bags(cache.now)
        look_alikes = cache.rows(_LOOK_ALIKES, cohort=ref.cohort, slide=ref.slide)
    twins = {Place(row["cohort"], None, row["slide_id"]): row["similarity"] for row in look_alikes}
    known = list(entries(cache.folder, maps, scans))
    nearest = twins | dict(most_similar(Place(ref.cohort, ref.inbox, ref.slide), known, _MOST_SIMILAR))
    refs = {one: SlideRef(cohort=one.cohort, inbox=one.inbox, slide=one.slide_id).names for one in nearest}
    return {"items": [{"ref": refs[one], "similarity": nearest[one], "look_alike": one in twins} for one in nearest]}


def centre(cache: StudyCache, ref: SlideRef) -> Json:
    mask = find(cache, ref).mask_layer()
    return {"centre": mask and mask.centre()}


def annotations(cache: StudyCache, ref: SlideRef) -> Json:
    """Return the drawn regions as GeoJSON, in level-0 pixels."""
    viewed = find(cache, ref)
    bounds, masked = cached_slide(viewed.slide_layer().file).bounds, viewed.mask_layer()
    features = [
        {"type": "Feature", "geometry": mapping(area), "properties": {"annotator": who, "group": group or UNCLASSIFIED}}
        for who, file in viewed.annotations.items()
        for group, area in read_annotations(file.path, bounds, (lambda: masked.mask) if masked else None)
        if not area.is_empty
    ]
    return {"type": "FeatureCollection", "features": features}


def queue(cache: StudyCache, _: Search) -> Json:
    """Return a group for each reason. What has been reviewed keeps its position, so that one can go back to it."""
    groups: dict[str, dict[Hashable, Json]] = {}

    def add(reason: str, ref: SlideRef, experiment: str | None, detail: str, verdict: str | None = None) -> None:
        item = {"ref": ref.names, "experiment": experiment, "detail": detail, "verdict": verdict}
        groups.setdefault(reason, {}).setdefault((ref, _question(study, experiment)), item)

    with cache.lock:
        study = cache.now
        for dispute in study.disputes:
            detail = "; ".join(f"{one.signed.who}: {one.label or one.verdict}" for one in dispute)
            for ref, review in {study.place_of(one): one for one in dispute}.items():
                if ref:
                    add("disputed", ref, _experiment_of(study, review), detail)
        for row in cache.rows(ready_queries()["review_queue"].read_text(encoding="utf-8")):
            if ref := study.today(SlideRef(cohort=row["cohort"], inbox=row["inbox"], slide=row["slide_id"])):
                answers = [one for one in study.reviews_by_slide.get(ref, []) if _answers(study, one, row)]
                add(row["reason"], ref, row["experiment"], row["detail"], _verdict(answers))
    return {"notice": NOTICE, "groups": [_shortened(reason, list(own.values())) for reason, own in groups.items()]}


def _question(study: ViewedStudy, experiment: str | None) -> Hashable:
    """Return what an experiment predicts. Experiments that share it, as a sweep's do, need only one look at a slide."""
    settings = study.settings.experiments.get(experiment or "")
    return (settings.target, settings.time, settings.event) if settings else experiment


def _answers(study: ViewedStudy, review: Review, row: Json) -> bool:
    """A review settles a row if it is of the same label. Agreeing with one version says nothing of the next."""
    if review.verdict == "unfit" or row["experiment"] is None:
        return True
    if review.verdict == "agree" and review.model_version not in {None, row["model_version"] or review.model_version}:
        return False
    now = study.row(row["cohort"], row["slide_id"]) if review.verdict == "agree" else None
    if now and any((now.reviewed.get(column) or value) != value for column, value in review.values.items()):
        return False  # The label that was agreed with has been undone or edited since.
    is_asked = _question(study, _experiment_of(study, review)) == _question(study, row["experiment"])
    return is_asked and not why_lapsed(study.plan, review)


def _verdict(reviews: list[Review]) -> str | None:
    return max((review.verdict for review in reviews), key=_WEIGHT.index, default=None)


def _shortened(reason: str, items: list[Json]) -> Json:
    waiting = [at for at, item in enumerate(items) if not item["verdict"]]
    reviewed = [at for at, item in enumerate(items) if item["verdict"]]
    kept = sorted([*waiting[:_MOST_WAITING], *reviewed[-_MOST_REVIEWED:]])
    return {"reason": reason, "waiting": len(waiting), "items": [items[at] for at in kept]}


def slides(cache: StudyCache, search: Search) -> Json:
    """Search the scans and slides by id, patient, label, cohort and inbox."""
    with cache.lock:
        study = cache.now
        facts, reviewed = dict(_facts(study)), study.reviews_by_slide
    found = _matching(search, {ref: [ref.in_full, *own] for ref, own in facts.items()})
    items = [
        {"ref": ref.names, "detail": ", ".join(facts[ref]), "verdict": _verdict(reviewed.get(ref, []))}
        for ref in found[:_MOST_FOUND]
    ]
    return {"count": len(found), "items": items}


def reviews(cache: StudyCache, search: Search) -> Json:
    """Search the standing reviews, newest first. One whose slide has left the study is listed too, to be undone."""
    with cache.lock:
        study, texts = cache.now, dict[str, list[str]]()
        facts = dict(_facts(study)) if search.text else {}
        for one in reversed(study.plan.reviews.standing):
            ref = study.place_of(one)
            of_slide = [ref.in_full, *facts.get(ref, [])] if ref else [one.slide_id]
            texts[one.id] = [*of_slide, one.signed.who, in_words(one), one.comment or ""]
        found = _matching(search, texts)
        items = [_review(study, study.plan.reviews.by_id[id_]) for id_ in found[:_MOST_FOUND]]
    return {"count": len(found), "items": items}


def _facts(study: ViewedStudy) -> Iterator[tuple[SlideRef, list[str]]]:
    """Yield each scan and slide with its patient and its labels. A scan that has no label has its prediction."""
    targets = (column_key(own.target) for own in study.settings.experiments.values() if not own.event)
    columns = list(dict.fromkeys(["case_id", "label", *targets]))

    def of_row(row: RowRef | None) -> list[str | None]:
        return list(map(row.reviewed.get, columns)) if row else [None]

    for inbox in study.inboxes:
        sheets = list(map(InboxLabels, inbox.with_chains))
        for scan_id in reversed(inbox.known_files):
            ref = SlideRef(inbox=inbox.name, slide=scan_id)
            case_id, *labels = of_row(study.row_of_scan(inbox, scan_id))
            labels += [sheet.row_of(scan_id).label for sheet in sheets]
            labels += [one.label for one in study.reviews_by_slide.get(ref, []) if one.verdict == "correct"]
            if not any(labels) and (score := inbox.present_score(scan_id)) and score.prediction.in_words:
                labels = [f"predicted {score.prediction.in_words}"]
            yield ref, list(dict.fromkeys(filter(None, [sheets[0].of(scan_id).case_id or case_id, *labels])))
    for cohort in (cohort for cohort in study.plan.cohorts if not cohort.sources):
        for row in (RowRef(cohort, slide_id) for slide_id in cohort.sheet.by_slide):
            yield row.ref, list(filter(None, of_row(row)))


def _matching(search: Search, texts: dict[_Key, list[str]]) -> list[_Key]:
    """Return the keys whose texts hold every word. Whole words come first, so that `p1` is not lost among `p10`s."""
    words, folded = _folded(search.text).split(), {key: _folded(" ".join(own)) for key, own in texts.items()}
    found = [key for key, text in folded.items() if all(word in text for word in words)]
    return sorted(found, key=lambda key: not {*words} <= {*folded[key].replace("/", " ").split(), *folded[key].split()})


def _folded(text: str) -> str:
    """Drop letter case, accents, and the unseen characters that pasting brings."""
    letters = unicodedata.normalize("NFKD", text.casefold())
    return "".join(one for one in letters if one.isascii() or unicodedata.category(one) not in {"Mn", "Cf"})
