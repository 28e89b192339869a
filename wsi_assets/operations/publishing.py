"""Bring `results.duckdb` up to date. A long run never publishes an older study over a newer one."""

from collections import defaultdict
from pathlib import Path

from filelock import FileLock

from wsi_assets.digests import digest, stat_signature
from wsi_assets.errors import StudyError
from wsi_assets.operations.audit_rows import audit_rows
from wsi_assets.operations.inbox_rows import inbox_tables
from wsi_assets.operations.published_scans import inbox_state, renew_scans
from wsi_assets.operations.results import lacks_records, stamps_of_records
from wsi_assets.operations.review_rows import review_rows
from wsi_assets.operations.study_rows import study_pieces
from wsi_assets.operations.study_warning import StudyWarning
from wsi_assets.operations.warnings import SCAN_WARNINGS, one_per_subject, scan_warnings
from wsi_assets.plan.freshness import note_made
from wsi_assets.plan.reviews import note_published
from wsi_assets.plan.study import Plan
from wsi_assets.serving.inbox import Inbox
from wsi_assets.serving.live_study import LiveStudy
from wsi_assets.stages.task import Planner
from wsi_assets.store.database import Tables, frame, replace_tables, write_database
from wsi_assets.store.layout import DATABASE, store_of
from wsi_assets.store.small_files import read_cache, write_cache
from wsi_assets.store.stamps import Stamps, read_stamps
from wsi_assets.study.loading import load_study

_LOCK, _INBOX_STATES = "publishing.lock", "published.json"


def publish(study_folder: Path, planner: Planner | None = None) -> None:
    publish_planned(LiveStudy(Plan(load_study(study_folder), planner=planner)))


def publish_planned(study: LiveStudy) -> None:
    """Publish the study as it was planned, so that an edit during a run takes none of that run's results away.

    If the edited study has been published meanwhile, it is published again.
    """
    folder = study.settings.folder
    with FileLock(study.store / _LOCK):
        stamps = read_stamps(folder)
        is_overtaken = stamps.get("cohorts", "") > study.opened_at and stamps["experiments"] != terms_of(study.plan)
        _publish_all(LiveStudy(Plan.of(folder)) if is_overtaken else study)


def publish_scores(study_folder: Path) -> None:
    """Renew only what comes from the records, which needs no look at the experiments."""
    with FileLock(store_of(study_folder) / _LOCK):
        (study := LiveStudy(Plan.of(study_folder))).remember()
        states, tables, stamps = _from_records(study)
        if replace_tables(study_folder, tables, stamps, only_where={"warnings": SCAN_WARNINGS}):
            write_cache(study.store / _INBOX_STATES, states)
        else:
            _publish_all(study)


def publish_scans(study: LiveStudy, inbox: Inbox) -> None:
    """Renew only the rows of the inbox's newly scored scans, where nothing else of it has changed."""
    with FileLock(study.store / _LOCK):
        states = read_cache(study.store / _INBOX_STATES)
        if state := renew_scans(study, inbox, states):
            write_cache(study.store / _INBOX_STATES, states | {inbox.name: state})
            return
    publish_scores(study.settings.folder)


def catch_up(plan: Plan) -> None:
    """Give the database and the report what a command recorded, and then failed to publish."""
    if lacks_records(folder := plan.study.folder):
        before = read_stamps(folder)
        publish_scores(folder)
        has_new_events = before["audit_log"] != read_stamps(folder).get("audit_log")
        if has_new_events and before["artifacts"] and (folder / "reports").exists():
            from wsi_assets.operations.reporting import write_report  # Slow to import.

            write_report(plan)


def last_publication(study_folder: Path) -> str:
    """Return something that changes whenever the database is replaced."""
    return stat_signature([database]) if (database := study_folder / DATABASE).exists() else ""


def is_published(study: LiveStudy) -> bool:
    """Tell whether the database was written from this study, and from just those artefacts that it has now."""
    return _stamps_of_study(study).items() <= read_stamps(study.settings.folder).items()


def scores_are_published(inbox: Inbox) -> bool:
    noted = read_cache(inbox.plan.store / _INBOX_STATES).get(inbox.name)
    return (inbox.plan.study.folder / DATABASE).exists() and noted == inbox_state(inbox)


def terms_of(plan: Plan) -> str:
    """Hash all that a study asks for, apart from its inboxes. Where it lies does not count."""
    settings = plan.study.model_dump_json(include={"cohorts", "encoders", "experiments"})
    return digest(
        settings.replace(str(plan.study.folder), ""),
        [cohort.sheet.rows for cohort in plan.cohorts],
        [task.artifact.key for task in plan.tasks],
    )


def _publish_all(study: LiveStudy) -> None:
    tasks, stamps = study.plan.tasks, {"cohorts": study.opened_at}
    study = LiveStudy(study.plan)  # The store is looked at anew.
    study.remember()
    study.deploy_first_models()
    made = [task for task in tasks if study.freshness.current(task)]
    states, from_records, of_records = _from_records(study)
    tables = defaultdict(list, {name: list(pieces) for name, pieces in from_records.items()})
    for name, piece in study_pieces(study, made):
        tables[name].append(piece)
    write_database(study.settings.folder, tables, {**stamps, **of_records, **_stamps_of_study(study)})
    write_cache(study.store / _INBOX_STATES, states)
    note_made(study.store, made)
    note_published(study.store, study.plan.reviews)


def _stamps_of_study(study: LiveStudy) -> Stamps:
    made = [own and own.created_at for own in map(study.freshness.current, study.plan.tasks)]
    return {"experiments": terms_of(study.plan), "artifacts": digest(made)}


def _from_records(planned: LiveStudy) -> tuple[dict[str, str], Tables, Stamps]:
    """Read the records as they are now, with today's names and inboxes unless an edit has broken the study."""
    stamps = stamps_of_records(planned.store)  # First, so that no later entry is missed.
    try:
        return *_record_tables(LiveStudy(Plan.of(planned.settings.folder), planned.scores)), stamps
    except StudyError:
        return *_record_tables(planned), dict.fromkeys(stamps, "unknown")


def _record_tables(study: LiveStudy) -> tuple[dict[str, str], Tables]:
    states = {inbox.name: inbox_state(inbox) for inbox in study.inboxes}  # First, so that no later change is missed.
    tables = inbox_tables(study) | {"audit_log": audit_rows(study), "reviews": review_rows(study)}
    tables["warnings"] = list(map(StudyWarning.as_row, one_per_subject(scan_warnings(study.inboxes))))
    return states, {name: [frame(rows)] for name, rows in tables.items()}
