"""The order of a migration. Format 1's files are only read until the stamp changes, so a kill loses nothing."""

import logging

from filelock import FileLock

from wsi_assets.operations.migration.adoption import adopt_artifacts
from wsi_assets.operations.migration.known_files import migrate_files
from wsi_assets.operations.migration.records import migrate_records
from wsi_assets.operations.publishing import publish
from wsi_assets.plan.study import Plan
from wsi_assets.plurals import counted
from wsi_assets.serving.live_study import LiveStudy
from wsi_assets.stages.task import Planner
from wsi_assets.store.layout import STORE_FORMAT, format_of, stamp, store_of
from wsi_assets.store.locks import alone
from wsi_assets.store.records import RECORDS, Record, audit
from wsi_assets.study.schema import StudySettings


def migrate(study: StudySettings) -> None:
    """Do nothing if the study is of this format already."""
    unfinished = (store := store_of(study.folder)) / "migrating"
    if format_of(store) == STORE_FORMAT and not unfinished.exists():
        return
    with FileLock(store / "locks" / "migrating.lock"):
        if format_of(store) < STORE_FORMAT:
            logging.getLogger(__name__).warning("Migrating the study to format 2. Each of its slides is read once.")
            with alone(store, otherwise="it cannot be migrated"):
                stamp(store, 1)
                for name in RECORDS:
                    Record(store, name).begin()
                migrate_files(study, store)
                versions, scores = migrate_records(Plan(study))
                detail = "From format 1 to format 2, "
                detail += f"with {counted(versions, 'deployed version')} and {counted(scores, 'score')}."
                audit(store, "migrate", study.folder.name, detail, "A later release opened the study.")
                unfinished.touch()
                stamp(store)
        if unfinished.exists():
            adopt_artifacts(LiveStudy(Plan(study)))
            publish(study.folder, Planner(store, first_versions=True))  # The tables stay as they were until a run.
            unfinished.unlink()
