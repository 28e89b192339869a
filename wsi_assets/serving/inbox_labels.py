"""What is known of an inbox's scans apart from their scores: labels and patients, which may come later."""

from functools import cached_property
from typing import NamedTuple

from wsi_assets.cohorts.delimited import column_key, read_table
from wsi_assets.errors import StudyError, blaming
from wsi_assets.serving.inbox import Inbox
from wsi_assets.slides.files import without_suffix


class Truth(NamedTuple):
    label: str | None = None
    case_id: str | None = None


class InboxLabels:
    """From the inbox's own sheet, or else from the first scan's row. `target` is that row's column."""

    def __init__(self, inbox: Inbox, target: str) -> None:
        self._inbox = inbox
        self._target = column_key(target)

    @cached_property
    def listed(self) -> dict[str, Truth]:
        settings = self._inbox.settings
        if settings.labels is None or not settings.labels.exists():
            return {}
        own = {name: column_key(header or name) for name, header in settings.columns}
        listed: dict[str, Truth] = {}
        with blaming(f"inboxes.{self._inbox.name}"):
            table = read_table(settings.labels, required=[own["label"]])
            ids = next((name for name in (own["slide_id"], "scan_id") if name in table.columns), None)
            if ids is None:
                raise StudyError(f"{settings.labels} has no column '{own['slide_id']}' or 'scan_id'. Add one.")
            for line, cells in table.rows:
                patient = cells.get(own["case_id"])
                truth = Truth(cells[own["label"]] or None, settings.id_prefix + patient if patient else None)
                if listed.setdefault(without_suffix(cells[ids]), truth) != truth:
                    raise StudyError(f"{settings.labels}, line {line}: '{cells[ids]}' has an earlier row. Keep one.")
        return listed

    def check(self) -> None:
        _ = self.listed

    def of(self, scan_id: str) -> Truth:
        own = self.listed.get(scan_id) or self.listed.get(scan_id.rpartition("/")[2]) or Truth()
        if self._inbox.first_scans and (slide_id := self._inbox.first_slide_id(scan_id)):
            first = self._inbox.first_scans.sheet.by_slide[slide_id]
            return Truth(own.label or first.get(self._target), first.case_id)
        return own
