"""The order of a migration. Format 1's files are only read until the stamp changes, so a kill loses nothing."""

import logging
from contextlib import suppress

from filelock import FileLock

from wsi_assets.errors import StudyError
from wsi_assets.operations.migration.adoption import adopt_artifacts
from wsi_assets.operations.migration.known_files import migrate_files
from wsi_assets.operations.migration.records import migrate_records
from wsi_assets.operations.migration.way_back import keep_way_back
from wsi_assets.operations.publishing import publish, publish_scores
from wsi_assets.plan.study import Plan
from wsi_assets.plurals import counted
from wsi_assets.serving.live_study import LiveStudy
from wsi_assets.stages.experiment.metrics import MetricsStage
from wsi_assets.stages.task import Planner
from wsi_assets.store.layout import STORE_FORMAT, format_of, stamp, store_of
from wsi_assets.store.locks import alone
from wsi_assets.store.records import RECORDS, Record, audit
from wsi_assets.store.stamps import is_of_another_release
from wsi_assets.study.schema import StudySettings


def migrate(study: StudySettings, *, only_looking: bool = False) -> None:
    """A study of this format needs no converting, but it too keeps a way back before a later release writes to it."""
    unfinished = (store := store_of(study.folder)) / "migrating"
    if format_of(store) == STORE_FORMAT and not unfinished.exists():
        if not only_looking and is_of_another_release(study.folder):
            with FileLock(store / "locks" / "migrating.lock"):
                keep_way_back(study.folder)
        return
    with FileLock(store / "locks" / "migrating.lock"):
        if format_of(store) < STORE_FORMAT:
            logging.getLogger(__name__).warning("Migrating the study to format 2. Each of its slides is read once.")
            with alone(store, otherwise="it cannot be migrated"):
                keep_way_back(study.folder)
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
            _publish(study)
            unfinished.unlink()


def _publish(study: StudySettings) -> None:
    """The tables show the same results until a run, even where today's rules split otherwise or refuse the study."""
    planner = Planner(store_of(study.folder), first_versions=True)
    with suppress(StudyError):
        adopt_artifacts(LiveStudy(Plan(study)))
        first = LiveStudy(Plan(study, planner=planner))
        trained = (name for name in study.experiments if first.versions(name).history.versions)
        if all(first.freshness.current(first.plan.experiment(name).output(MetricsStage.of).task) for name in trained):
            publish(study.folder, planner)
            return
    publish_scores(study.folder)
