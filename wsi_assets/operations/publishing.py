"""Bring `results.duckdb` up to date. A long run never publishes an older study over a newer one."""

from collections import defaultdict
from pathlib import Path

from filelock import FileLock

from wsi_assets.digests import stat_signature
from wsi_assets.operations.audit_rows import audit_rows
from wsi_assets.operations.inbox_rows import inbox_tables
from wsi_assets.operations.published_scans import inbox_state, renew_scans
from wsi_assets.operations.review_rows import review_rows
from wsi_assets.operations.study_rows import study_pieces
from wsi_assets.operations.study_warning import StudyWarning
from wsi_assets.operations.warnings import SCAN_WARNINGS, one_per_subject, scan_warnings, study_warnings
from wsi_assets.plan.freshness import note_made
from wsi_assets.plan.reviews import note_published
from wsi_assets.plan.study import Plan
from wsi_assets.serving.inbox import Inbox
from wsi_assets.serving.live_study import LiveStudy
from wsi_assets.stages.task import Planner
from wsi_assets.store.database import Tables, frame, replace_tables, write_database
from wsi_assets.store.layout import DATABASE, store_of
from wsi_assets.store.small_files import read_cache, write_cache
from wsi_assets.study.loading import load_study

_LOCK, _INBOX_STATES = "publishing.lock", "published.json"


def publish(study_folder: Path, planner: Planner | None = None) -> None:
    with FileLock(store_of(study_folder) / _LOCK):
        _publish_all(LiveStudy(Plan(load_study(study_folder), planner=planner)))


def last_publication(study_folder: Path) -> str:
    """Return something that changes whenever the database is replaced."""
    return stat_signature([database]) if (database := study_folder / DATABASE).exists() else ""


def publish_planned(plan: Plan, since: str) -> None:
    """Publish from a plan that is at hand.

    If the database has changed `since`, the study may be newer: plan it again.
    """
    folder = plan.study.folder
    with FileLock(plan.store / _LOCK):
        _publish_all(LiveStudy(plan if last_publication(folder) == since else Plan.of(folder)))


def publish_scores(study_folder: Path) -> None:
    """Renew only what comes from the records, which needs no look at the experiments."""
    with FileLock(store_of(study_folder) / _LOCK):
        (study := LiveStudy(Plan.of(study_folder))).remember()
        states, tables = _record_tables(study)
        if replace_tables(study_folder, tables, only_where={"warnings": SCAN_WARNINGS}):
            write_cache(study.store / _INBOX_STATES, states)
        else:
            _publish_all(study)


def publish_scans(study: LiveStudy, inbox: Inbox) -> None:
    """Renew only the rows of the inbox's newly scored scans, where nothing else of it has changed."""
    with FileLock(study.store / _LOCK):
        states = read_cache(study.store / _INBOX_STATES)
        if state := renew_scans(study, inbox, states.get(inbox.name, "")):
            write_cache(study.store / _INBOX_STATES, states | {inbox.name: state})
            return
    publish_scores(study.settings.folder)


def scores_are_published(inbox: Inbox) -> bool:
    noted = read_cache(inbox.plan.store / _INBOX_STATES).get(inbox.name)
    return (inbox.plan.study.folder / DATABASE).exists() and noted == inbox_state(inbox)


def _publish_all(study: LiveStudy) -> None:
    tasks = study.plan.tasks
    study.remember()
    study.deploy_first_models()
    made = [task for task in tasks if study.freshness.current(task)]
    states, from_records = _record_tables(study)
    tables = defaultdict(list, {name: list(pieces) for name, pieces in from_records.items()})
    for name, piece in study_pieces(study, made):
        tables[name].append(piece)
    tables["warnings"].append(frame(map(StudyWarning.as_row, one_per_subject(study_warnings(study, tasks)))))
    write_database(study.settings.folder, tables)
    write_cache(study.store / _INBOX_STATES, states)
    note_made(study.store, made)
    note_published(study.store, study.plan.reviews)


def _record_tables(study: LiveStudy) -> tuple[dict[str, str], Tables]:
    states = {inbox.name: inbox_state(inbox) for inbox in study.inboxes}  # First, so that no later change is missed.
    tables = inbox_tables(study) | {"audit_log": audit_rows(study), "reviews": review_rows(study)}
    tables["warnings"] = list(map(StudyWarning.as_row, one_per_subject(scan_warnings(study.inboxes))))
    return states, {name: [frame(rows)] for name, rows in tables.items()}
