"""The review queue, and the search among all slides and scans."""

from collections.abc import Hashable, Iterator

from wsi_assets.operations.review_warnings import why_lapsed
from wsi_assets.plan.reviews import Review
from wsi_assets.serving.live_study import LiveStudy
from wsi_assets.store.queries import ready_queries
from wsi_assets.store.small_files import Json
from wsi_assets.viewer.desk import Desk
from wsi_assets.viewer.specimens import Place, row_in

_MOST_WAITING, _MOST_REVIEWED, _MOST_FOUND = 200, 20, 200
"""The first two are for each reason."""
_WEIGHT = ("agree", "correct", "unfit")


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
