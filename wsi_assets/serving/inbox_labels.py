"""What is known of an inbox's scans apart from their scores, and what is wrong with its settings."""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from wsi_assets.cohorts.delimited import column_key
from wsi_assets.cohorts.spellings import (
    barcode_in,
    is_rewritten,
    patient_of,
    point_zero_twins,
    refuse_point_zero,
    slips,
)
from wsi_assets.doubts import Doubt
from wsi_assets.errors import StudyError, blaming, some_of, suggest
from wsi_assets.serving.inbox import Chain, Inbox, require_safe_to_sample
from wsi_assets.serving.score_log import Score
from wsi_assets.serving.scorer import Cells, names_of, row_of

REWRITTEN = (
    "A spreadsheet seems to have rewritten its id, as it does to give 2.02301E+11 or 3-Jan. Format that column as "
    "text, and enter the ids again."
)


class Truth(NamedTuple):
    label: str | None = None
    case_id: str | None = None


class InboxLabels:
    """Each scan's label and patient: from the inbox's sheet, the first scan's row, `case_pattern` or a barcode."""

    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        self._model = inbox.model if inbox.settings.labels and inbox.can_score else None
        experiment, columns = inbox.experiment, inbox.settings.columns
        self._target = column_key(experiment.target if experiment else "label")
        has_classes = bool(self._model.classes) if self._model else not experiment or experiment.has_classes
        self._covariates = self._model.covariates if self._model else []
        self._expects_labels = has_classes and not self._covariates
        self._label, self._case_id = column_key(columns.label or "label"), column_key(columns.case_id or "case_id")
        if not (columns.label or has_classes) or (isinstance(inbox, Chain) and self._target != "label"):
            self._label = self._target
        self.fault: StudyError | None = None
        """A faulty sheet counts as empty, since scores must not wait for it. `run` and the sensor report the fault."""
        try:
            self._rows = self._read()
        except StudyError as error:
            self._rows, self.fault = {}, error

    def row_of(self, scan_id: str) -> Truth:
        return self._truth(row_of(self._rows, scan_id))

    def of(self, scan_id: str) -> Truth:
        own = self.row_of(scan_id)
        if first := self._inbox.first_row(scan_id):  # As the sheet has it, since reviews are no random sample.
            return Truth(own.label or first.get(self._target), first.case_id)
        return Truth(own.label, own.case_id or self._case_within(scan_id))

    def of_score(self, score: Score) -> Truth:
        """A file that has been replaced keeps its patient, since its name may have gone to another's scan."""
        now, file = self.of(score.scan_id), self._inbox.known_files.get(score.scan_id)
        if file and file.fingerprint == score.fingerprint:
            return now
        owner = self._owners.get((self._inbox.source, score.scan_id, score.fingerprint), now.case_id)
        return now if owner == now.case_id else Truth(case_id=owner)

    def patients(self) -> dict[str, str]:
        """Return each scan's patient, where that is known. A row whose scan has not come counts too."""
        scan_ids = (*self._rows, *self._inbox.known_files)
        return {scan_id: patient for scan_id in scan_ids if (patient := self.of(scan_id).case_id)}

    def is_forgotten(self, scan_id: str) -> bool:
        """A rescan has no first row once its patient has withdrawn, but still has that slide's name."""
        inbox, has = self._inbox, self._inbox.plan.files.forgotten.has
        is_orphan = inbox.first_scans and not inbox.first_row(scan_id)
        return has("patient", self.of(scan_id).case_id) or bool(is_orphan and has("slide", names_of(scan_id)[1]))

    def doubts(self) -> Iterator[tuple[str, Doubt, str]]:
        """Yield what seems wrong with the sheet, each with its subject: the inbox, a row or a scan."""
        rows, model, scan_ids = self._rows, self._model, self._inbox.known_files
        if not rows:
            return
        if self._expects_labels and not any(self._label in cells for cells in rows.values()):
            message = f"No row of `labels` has a value in '{self._label}', so it has no inbox_metrics."
            yield self._inbox.name, Doubt.NO_LABELS, message
        named = {name for scan_id in scan_ids for name in names_of(scan_id)}
        unmatched = sorted(name for name in rows.keys() - named if not self.is_forgotten(name))
        rowless = {name for names in map(names_of, scan_ids) if rows.keys().isdisjoint(names) for name in names}
        mistyped = dict(slips(unmatched, rowless))
        pairs = some_of((f"'{typed}' for '{meant}'" for typed, meant in mistyped.items()), 4)
        message = f"Its row in `labels` matches no scan, and is one slip from a scan that has no row: {pairs}."
        yield from ((typed, Doubt.LABEL_SLIP, message) for typed in mistyped)
        yield from ((typed, Doubt.REWRITTEN_ID, REWRITTEN) for typed in filter(is_rewritten, unmatched))
        if model and model.classes:
            message = f"Its label is none of {some_of(model.classes)}, so it is left out of inbox_metrics."
            known = {*model.class_of_value, *(name.casefold() for name in model.classes)}
            for scan_id in scan_ids:
                if (label := self.row_of(scan_id).label) and label.casefold() not in known:
                    yield scan_id, Doubt.OTHER_LABEL, message

    @cached_property
    def _owners(self) -> dict[tuple[str, str, str], str]:
        return self._inbox.plan.files.owners()

    def _read(self) -> Mapping[str, Cells]:
        """Labels are not required of a sheet that gives covariates or cases, or for an outcome."""
        inbox, wanted, is_chain = self._inbox, [self._label, self._case_id], isinstance(self._inbox, Chain)
        needed = [self._label] if inbox.settings.columns.label and not is_chain else []
        rows = inbox.sheet_rows([*needed, *self._covariates], also=wanted)
        if self._expects_labels and not (is_chain or any(rows.values())):
            rows = inbox.sheet_rows([self._label], also=wanted)
        with blaming(inbox.table):
            patients = filter(None, (self._truth(cells).case_id for cells in rows.values()))
            refuse_point_zero(point_zero_twins(patients), subject=f"{inbox.settings.labels}: the patients")
        return rows

    def _truth(self, cells: Cells) -> Truth:
        case_id = cells.get(self._case_id)
        return Truth(cells.get(self._label), case_id and self._inbox.settings.id_prefix + patient_of(case_id))

    def _case_within(self, scan_id: str) -> str | None:
        """The pattern is tried on the whole id, and then on the name without its subfolder."""
        settings = self._inbox.settings
        matches = (re.search(settings.case_pattern, name) for name in names_of(scan_id) if settings.case_pattern)
        case_id = next((text for match in matches if match and (text := match[match.re.groups])), barcode_in(scan_id))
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
        if fault := InboxLabels(one).fault:
            raise fault


def _require_class(inbox: Inbox, name: str) -> None:
    """`then` may name a class that only the next deployment will have."""
    classes = list(inbox.model.classes) if inbox.can_score and inbox.model else []
    if name not in classes and inbox.versions:
        classes += inbox.plan.design(inbox.versions.name).target.classes
    if not classes:
        raise StudyError("then goes by a scan's class, and this model predicts a number. Remove it.")
    if name not in classes:
        raise StudyError(f"then names '{name}', which is no class of the first model. {suggest(name, classes)}")
