"""How much of an inbox the database has, so that a new score costs only its own rows."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from wsi_assets.digests import digest, stat_signature
from wsi_assets.operations.inbox_rows import scan_rows, score_tables
from wsi_assets.operations.results import stamps_of_records
from wsi_assets.operations.study_warning import StudyWarning
from wsi_assets.operations.warnings import SCAN_WARNINGS, one_per_subject, score_warnings
from wsi_assets.serving.inbox import Inbox
from wsi_assets.serving.live_study import LiveStudy
from wsi_assets.store.database import frame, replace_tables
from wsi_assets.store.stamps import quoted


class _State(NamedTuple):
    terms: str
    """A hash of what every row depends on."""
    entries: str
    """How many the record of scores had for it."""
    exceptions: str
    """A hash of what can change a scan's rows without a new entry. Empty when the whole must be published again."""


def inbox_state(inbox: Inbox) -> str:
    """Sum up all that an inbox's rows depend on, without reading its labels."""
    entries = len(inbox.log.changes(inbox.id))
    exceptions = [
        (score.key, *marks)
        for one in inbox.with_chains
        for score in list(one.log.of(one.id).values())
        if any(
            marks := (one.is_outdated(score), one.lacks_first_scan(score), score != one.present_score(score.scan_id))
        )
    ]
    return " ".join(_State(_terms(inbox), str(entries), digest(exceptions)))


def renew_scans(study: LiveStudy, inbox: Inbox, states: Mapping[str, str]) -> str | None:
    """Replace the rows of the scans that were scored since. Return the new state, or None if that is not enough."""
    if not (published := states.get(inbox.name, "")).startswith(f"{_terms(inbox)} "):
        return None
    stamps = {"score_log": stamps_of_records(study.store)["score_log"]}  # First, so that no later score is missed.
    last, changes = _State(*published.split(" ")), list(inbox.log.changes(inbox.id))
    scan_ids = dict.fromkeys(changes[int(last.entries) :])
    others = [other for other in study.inboxes if other is not inbox]
    if len(changes) < int(last.entries) or any(
        scan_id in other.known_files for other in others for scan_id in scan_ids
    ):
        return None  # The record was salvaged, or `warnings` must tell two scans of one id apart.
    if any(f" {len(other.log.changes(other.id))} " not in states.get(other.name, " 0 ") for other in others):
        stamps = {}  # Another inbox has yet to publish a score.
    rows = scan_rows(study, inbox.id, scan_ids)
    warnings = list(map(StudyWarning.as_row, one_per_subject(score_warnings(inbox, scan_ids))))
    tables = {name: [frame(own)] for name, own in (score_tables(rows) | {"warnings": warnings}).items()}
    where = {
        "score_log": f"key IN ({_listed(row['key'] for row in rows)})",
        "score_log_probabilities": f"key IN ({_listed(row['key'] for row in rows)})",
        "warnings": f"{SCAN_WARNINGS} AND cohort = {_listed([inbox.name])} AND subject IN ({_listed(scan_ids)})",
    }
    if scan_ids and not replace_tables(study.settings.folder, tables, stamps, only_where=where):
        return None
    # The metrics, and the warnings about the sheet, rest on all scans. The sensor renews those, or the end of `run`.
    is_whole = not (inbox.settings.labels or any(row.get("label") for row in rows))
    return " ".join(last._replace(entries=str(len(changes)), exceptions=last.exceptions if is_whole else ""))


def _terms(inbox: Inbox) -> str:
    labels = inbox.settings.labels
    return digest(
        inbox.id,
        inbox.settings.model_dump(mode="json"),
        inbox.segmentation,
        labels and labels.exists() and stat_signature([labels]),
        [(one.model_identity, one.log.versions(one.id)) for one in inbox.with_chains],
    )


def _listed(texts: Iterable[str]) -> str:
    return ", ".join(map(quoted, texts))
