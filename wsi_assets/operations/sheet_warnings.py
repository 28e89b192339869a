"""Rows of a sheet whose id or label matches nothing."""

from collections.abc import Iterator
from contextlib import suppress

from wsi_assets.cohorts.spellings import is_rewritten
from wsi_assets.doubts import Doubt
from wsi_assets.errors import StudyError, some_of
from wsi_assets.operations.study_warning import StudyWarning
from wsi_assets.plan.cohorts import CohortPlan
from wsi_assets.serving.inbox import Inbox
from wsi_assets.serving.inbox_labels import InboxLabels

_REWRITTEN = (
    "A spreadsheet seems to have rewritten its id, as it does to give 2.02301E+11 or 3-Jan. Format that column as "
    "text, and enter the ids again."
)


def sheet_warnings(cohort: CohortPlan) -> Iterator[StudyWarning]:
    name = cohort.name
    yield from (StudyWarning(name, kind, name, message, is_of_file=False) for kind, message in cohort.id_doubts)
    for slide_id in () if cohort.sources else cohort.sheet.by_slide.keys() - cohort.found.keys():
        if is_rewritten(slide_id.removeprefix(cohort.settings.id_prefix)):
            yield StudyWarning(slide_id, Doubt.REWRITTEN_ID, name, _REWRITTEN)


def inbox_sheet_warnings(inbox: Inbox) -> Iterator[StudyWarning]:
    if not inbox.settings.labels:
        return
    with suppress(StudyError):  # Scores must not wait for a sheet. `run` and the sensor report its fault.
        (labels := InboxLabels(inbox)).check()
        if column := labels.unused_label_column():
            message = f"No row of `labels` has a value in '{column}', so it has no inbox_metrics."
            yield StudyWarning(inbox.name, Doubt.NO_LABELS.of_scan, inbox.name, message, is_of_file=False)
        slips = labels.slips()
        pairs = some_of((f"'{typed}' for '{meant}'" for typed, meant in slips.items()), 4)
        message = f"Its row in `labels` matches no scan, and is one slip from a scan that has no row: {pairs}."
        yield from (StudyWarning(typed, Doubt.LABEL_SLIP.of_scan, inbox.name, message) for typed in slips)
        for typed in filter(is_rewritten, labels.unmatched()):
            yield StudyWarning(typed, Doubt.REWRITTEN_ID.of_scan, inbox.name, _REWRITTEN)
        if (model := inbox.model) and model.classes:
            message = f"Its label is none of {some_of(model.classes)}, so it is left out of inbox_metrics."
            known = {*model.class_of_value, *(name.casefold() for name in model.classes)}
            for scan_id in inbox.known_files:
                if (label := labels.row_of(scan_id).label) and label.casefold() not in known:
                    yield StudyWarning(scan_id, Doubt.OTHER_LABEL.of_scan, inbox.name, message)
