"""Open a study for a command. One of an earlier format is migrated first."""

from pathlib import Path

from wsi_assets.engine.file_index import FileIndex
from wsi_assets.engine.layout import store_of
from wsi_assets.errors import WsiAssetsError
from wsi_assets.operations.format_1 import has_format_1_files
from wsi_assets.operations.migration import adopt_artifacts, migrate
from wsi_assets.operations.publishing import catch_up
from wsi_assets.operations.results import warn_of_lag
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.serving.live_study import LiveStudy, load_for_scoring, note_valid
from wsi_assets.study.loading import load_study


def open_live_study(path: Path, *, only_looking: bool = False) -> LiveStudy:
    """Open a study, and publish what its records are ahead by.

    With `only_looking` nothing is published. Nor are new slides hashed in full, so nothing may be made from its plan.
    """
    settings = load_study(path)
    migrate(settings, only_looking=only_looking)
    plan = Plan(settings, files=FileIndex(store_of(settings.folder), provisional=only_looking))
    if not only_looking:
        try:
            catch_up(plan)
        except (WsiAssetsError, OSError) as error:
            warn_of_lag(error)
    return LiveStudy(plan)


def open_for_scoring(path: Path) -> LiveStudy:
    """Open a study for its inboxes, which go on scoring with their models while what trains needs fixing."""
    settings = load_for_scoring(path)
    migrate(settings, only_looking=False)
    return LiveStudy(Plan(settings))


def open_valid_study(path: Path, *, only_looking: bool = False) -> LiveStudy:
    """Open a study, and raise whatever is wrong with it before any work."""
    study = open_live_study(path, only_looking=only_looking)
    if not only_looking:
        study.start_new_inboxes()  # Before the check, which loads their models.
    study.check()
    if not only_looking:
        note_valid(study.settings)
    if has_format_1_files(study.store):  # An edit may ask again for something that format 1 had made.
        adopt_artifacts(study.plan)
    return study
