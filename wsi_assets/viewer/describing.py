"""All that the page shows of one slide, as JSON."""

from contextlib import suppress
from dataclasses import asdict

from wsi_assets.doubts import marks_among
from wsi_assets.errors import Status, UnusableSlideError, WsiAssetsError, describe
from wsi_assets.operations.review_rows import in_words
from wsi_assets.operations.review_warnings import why_lapsed
from wsi_assets.plan.reviews import Review, label_in_words
from wsi_assets.reports.slide_page import note_on
from wsi_assets.serving.inbox_labels import InboxLabels
from wsi_assets.store.small_files import Json
from wsi_assets.viewer.desk import Desk
from wsi_assets.viewer.labels import LabelForm, label_form
from wsi_assets.viewer.overlays import HeatLayer, MaskLayer
from wsi_assets.viewer.readings import experiments_of, reading_of
from wsi_assets.viewer.specimens import NotFoundError, Specimen
from wsi_assets.viewer.tiles import TILE_PX, SlideLayer, coarsest_level, opened

_WARNINGS = """
    SELECT kind, if(kind LIKE '%unusable', 'Unusable ', '') || message AS message FROM warnings
    WHERE cohort = $holder AND subject IN ($slide, $holder || '/' || $slide)
        AND starts_with(kind, 'scan_') = $is_scan AND NOT regexp_matches(kind, '^scan_(then_)?(outdated|unfit)$')
        AND NOT starts_with(message, '(unfit)')
    ORDER BY kind"""
"""Whether it is outdated or unfit comes from the records, which may be newer."""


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
    if specimen.mask and specimen.mask.artifact.metadata() and specimen.mask.verdict().status == Status.UNREADABLE:
        specimen.mask.verdict().require_usable()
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
        "note": note_on(about),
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
