"""What is known of an inbox's scans apart from their scores: labels and patients, which may come later."""

from functools import cached_property
from typing import NamedTuple

from wsi_assets.cohorts.delimited import column_key, read_table
from wsi_assets.cohorts.spellings import point_zero_twins, refuse_point_zero, slips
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
            patients = (truth.case_id for truth in listed.values() if truth.case_id)
            refuse_point_zero(point_zero_twins(patients), subject=f"{settings.labels}: the patients")
        return listed

    def check(self) -> None:
        _ = self.listed

    def unmatched(self) -> list[str]:
        """Return the rows' ids that no scan has. Most are of scans yet to come."""
        return sorted(self.listed.keys() - {name for scan_id in self._inbox.known_files for name in _names(scan_id)})

    def slips(self) -> dict[str, str]:
        """Map each row that matches no scan to a scan without a row that it nearly names."""
        rowless = (names for names in map(_names, self._inbox.known_files) if self.listed.keys().isdisjoint(names))
        return dict(slips(self.unmatched(), {name for names in rowless for name in names}))

    def row_of(self, scan_id: str) -> Truth:
        return next((self.listed[name] for name in _names(scan_id) if name in self.listed), Truth())

    def of(self, scan_id: str) -> Truth:
        own = self.row_of(scan_id)
        if self._inbox.first_scans and (slide_id := self._inbox.first_slide_id(scan_id)):
            first = self._inbox.first_scans.sheet.by_slide[slide_id]
            return Truth(own.label or first.get(self._target), first.case_id)
        return own


def _names(scan_id: str) -> tuple[str, str]:
    """A row may leave out the scan's subfolder."""
    return scan_id, scan_id.rpartition("/")[2]
