"""What is known of an inbox's scans apart from their scores, and what is wrong with its settings."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple, Self

from wsi_assets.cohorts.delimited import column_key
from wsi_assets.cohorts.spellings import patient_of, point_zero_twins, refuse_point_zero, slips
from wsi_assets.errors import DamagedModelError, StudyError, blaming, suggest
from wsi_assets.serving.inbox import Chain, Inbox, require_safe_to_sample
from wsi_assets.serving.scorer import Cells, names_of, row_of


class Truth(NamedTuple):
    label: str | None = None
    case_id: str | None = None


class InboxLabels:
    """Each scan's label and patient: from the inbox's sheet, the first scan's row, or `case_pattern`."""

    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        experiment = inbox.experiment
        self._target = column_key(experiment.target if experiment else "label")
        model = None
        with suppress(DamagedModelError):  # That has a warning of its own.
            model = inbox.model if inbox.settings.labels else None
        self._has_classes = bool(model.classes) if model else not experiment or experiment.has_classes
        self._covariates = model.covariates if model else []
        columns = inbox.settings.columns
        self._label, self._case_id = column_key(columns.label or "label"), column_key(columns.case_id or "case_id")
        if not (columns.label or self._has_classes) or (isinstance(inbox, Chain) and self._target != "label"):
            self._label = self._target

    @cached_property
    def listed(self) -> Mapping[str, Cells]:
        """The sheet's rows, by scan id.

        Labels are not required of one that gives covariates or cases, or for an outcome.
        """
        inbox, wanted = self._inbox, [self._label, self._case_id]
        needed = [self._label] if inbox.settings.columns.label and not isinstance(inbox, Chain) else []
        rows = inbox.sheet_rows([*needed, *self._covariates], also=wanted)
        if self._has_classes and not (self._covariates or isinstance(inbox, Chain) or any(rows.values())):
            return inbox.sheet_rows([self._label], also=wanted)
        return rows

    def check(self) -> None:
        with blaming(self._inbox.table):
            patients = filter(None, (self._truth(cells).case_id for cells in self.listed.values()))
            refuse_point_zero(point_zero_twins(patients), subject=f"{self._inbox.settings.labels}: the patients")

    def despite_faults(self) -> Self:
        """Treat a faulty sheet as empty, since scores must not wait for it. `run` and the sensor report the fault."""
        try:
            self.check()
        except StudyError:
            self.listed = {}
        return self

    def unused_label_column(self) -> str | None:
        """Return the label's column if labels are expected and no row has one: its header may be misspelt."""
        is_expected = self.listed and self._has_classes and not self._covariates
        return self._label if is_expected and not any(self._label in cells for cells in self.listed.values()) else None

    def unmatched(self) -> list[str]:
        """Return the rows' ids that no scan has. Most are of scans yet to come."""
        return sorted(self.listed.keys() - {name for scan_id in self._inbox.known_files for name in names_of(scan_id)})

    def slips(self) -> dict[str, str]:
        """Find likely typing errors: map each row's id that matches no scan to a similar id of a scan without a row."""
        rowless = (names for names in map(names_of, self._inbox.known_files) if self.listed.keys().isdisjoint(names))
        return dict(slips(self.unmatched(), {name for names in rowless for name in names}))

    def row_of(self, scan_id: str) -> Truth:
        return self._truth(row_of(self.listed, scan_id))

    def of(self, scan_id: str) -> Truth:
        own = self.row_of(scan_id)
        if first := self._inbox.first_row(scan_id):  # As the sheet has it, since reviews are no random sample.
            return Truth(own.label or first.get(self._target), first.case_id)
        return Truth(own.label, own.case_id or self._case_within(scan_id))

    def _truth(self, cells: Cells) -> Truth:
        case_id = cells.get(self._case_id)
        return Truth(cells.get(self._label), case_id and self._inbox.settings.id_prefix + patient_of(case_id))

    def _case_within(self, scan_id: str) -> str | None:
        """The pattern is tried on the whole id, and then on the name without its subfolder."""
        settings = self._inbox.settings
        matches = (re.search(settings.case_pattern, name) for name in names_of(scan_id) if settings.case_pattern)
        case_id = next((text for match in matches if match and (text := match[match.re.groups])), None)
        return case_id and settings.id_prefix + patient_of(case_id)


def check_inbox(inbox: Inbox) -> None:
    # These read the preset, the first scans' sheet and any model folder.
    _ = inbox.settings_hash(""), inbox.model_identity
    with blaming(inbox.table):
        if inbox.settings.early_stop:
            require_safe_to_sample(None, inbox.experiment)
        for name in inbox.then:
            _require_class(inbox, name)
    for one in inbox.with_chains:
        InboxLabels(one).check()


def _require_class(inbox: Inbox, name: str) -> None:
    """`then` may name a class that only the next deployment will have."""
    classes = list(inbox.model.classes) if inbox.can_score and inbox.model else []
    if name not in classes and inbox.versions:
        classes += inbox.plan.design(inbox.versions.name).target.classes
    if not classes:
        raise StudyError("then goes by a scan's class, and this model predicts a number. Remove it.")
    if name not in classes:
        raise StudyError(f"then names '{name}', which is no class of the first model. {suggest(name, classes)}")
