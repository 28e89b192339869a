"""Where reviews no longer apply, or contradict each other."""

from collections.abc import Iterator

from wsi_assets.doubts import Doubt
from wsi_assets.operations.review_rows import in_words
from wsi_assets.operations.study_warning import StudyWarning
from wsi_assets.plan.reviews import Review
from wsi_assets.plan.study import Plan


def review_warnings(plan: Plan) -> Iterator[StudyWarning]:
    latest = {
        (own.sheet, own.change.slide_id, *own.change.values): (review, own.cohort)
        for review in plan.reviews.standing
        if (own := review.correction)
    }
    for review, cohort in latest.values():
        if cause := why_lapsed(plan, review):
            message = (
                f"The correction to {review.label} by {review.signed.who} no longer counts: {cause}. It would again if "
                "the row came back as it was. To be rid of it, undo it in the viewer."
            )
            yield StudyWarning(review.slide_id, Doubt.REVIEW_LAPSED, cohort, message)
    for reviews in plan.reviews.disputes():
        said, last = " ".join(f"{review.signed.who}: {in_words(review)}" for review in reviews), reviews[-1]
        message = f"Its reviewers disagree. {said} Unfit counts, or else the last correction. Undo one in the viewer."
        yield StudyWarning(last.slide_id, Doubt.REVIEW_DISPUTED, last.cohort or last.inbox_id, message)


def why_lapsed(plan: Plan, review: Review) -> str | None:
    if not review.correction:
        return None
    changes = ((cohort, change) for cohort in plan.cohorts if (change := cohort.corrections.get(review.id)))
    rows = [(change, row) for cohort, change in changes for row in change.rows_in(cohort.sheet)]
    if any(change.lies_over(row) or change.is_taken_into(row) for change, row in rows):
        return None
    return "its row of the sheet has been edited since" if rows else "no cohort has that row now"
