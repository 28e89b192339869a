"""Open a study for a command. One of an earlier format is migrated first."""

import logging
import os
import shutil
from pathlib import Path

from filelock import FileLock

from wsi_assets.drafts import replacing
from wsi_assets.engine.artifacts import share
from wsi_assets.engine.file_index import FileIndex
from wsi_assets.engine.layout import DATABASE, STORE_FORMAT, alone, format_of, stamp, store_of
from wsi_assets.engine.queries import is_of_another_release
from wsi_assets.errors import StudyError, WsiAssetsError
from wsi_assets.operations.format_1 import adopt_artifacts, convert, has_format_1_files, publish_converted
from wsi_assets.operations.publishing import catch_up
from wsi_assets.operations.results import warn_of_lag
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.serving.live_study import LiveStudy, load_for_scoring, note_valid
from wsi_assets.study.loading import load_study
from wsi_assets.study.schema import StudySettings

WAY_BACK = "before_upgrade"
_NEVER_EDITED = ("store", "reports")
"""Their files are replaced and not written to, apart from records, so a second name costs nothing and keeps each."""
_README = f"""These are the study's files as the earlier release left them. `wsi-assets clean` removes them.
To go back, stop `ui` and every run, and type this in the study's folder. What was done since is then in upgraded/.

    mkdir upgraded && find store reports dagster_home {DATABASE} -prune -exec mv {{}} upgraded/ \\; 2>/dev/null
    mv upgraded/store/{WAY_BACK}/study/* .
"""


def open_live_study(path: Path, *, only_looking: bool = False) -> LiveStudy:
    """Open a study, and publish what its records are ahead by.

    With `only_looking` nothing is published. Nor are new slides hashed in full, so nothing may be made from its plan.
    """
    settings = load_study(path)
    _migrate(settings, only_looking=only_looking)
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
    _migrate(settings, only_looking=False)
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


def _migrate(study: StudySettings, *, only_looking: bool) -> None:
    """Only format 1 needs converting. Any study keeps a way back before a later release writes to it."""
    store = store_of(study.folder)
    if format_of(store) == STORE_FORMAT and (only_looking or not is_of_another_release(study.folder)):
        return
    if store.exists() and not os.access(store, os.W_OK):
        if format_of(store) > 1:  # It can be read as it is.
            return
        remedy = "Have someone who may write it run `wsi-assets status` once, or use a copy."
        raise StudyError(f"{store} has an earlier format, and cannot be written. {remedy}")
    with FileLock(store / "locks" / "migrating.lock"):
        if format_of(store) == 1:
            logging.getLogger(__name__).warning("Migrating the study from format 1. Each of its slides is read once.")
            with alone(store, otherwise="it cannot be migrated"):
                _keep_way_back(study.folder)
                convert(study, store)
            publish_converted(study)
        else:
            _keep_way_back(study.folder)
        stamp(store)


def _keep_way_back(study_folder: Path) -> None:
    """The caller holds the lock of migrations. A way back that is there already leads further, and stays."""
    kept = study_folder / "store" / WAY_BACK
    if kept.exists():
        return
    with replacing(kept, over_folder=True) as draft:
        for name in ("store", "reports", "dagster_home", DATABASE):
            path, copy = study_folder / name, draft / "study" / name
            if path.is_dir():
                copy_file = _link if name in _NEVER_EDITED else shutil.copy2
                shutil.copytree(path, copy, True, shutil.ignore_patterns(draft.name), copy_file)
            elif path.exists():
                shutil.copy2(path, copy)
        (draft / "README.txt").write_text(_README, encoding="utf-8")
    logging.getLogger(__name__).warning("Upgrading the study. Until `clean`, you can go back: see %s/README.txt", kept)


def _link(source: str, target: str) -> None:
    (shutil.copy2 if source.endswith(".jsonl") else share)(Path(source), Path(target))
