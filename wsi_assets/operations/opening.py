"""Open a study for a command. One of an earlier format is migrated first."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from wsi_assets.errors import StudyError
from wsi_assets.operations.migration.adoption import adopt_artifacts
from wsi_assets.operations.migration.migrating import migrate
from wsi_assets.plan.study import Plan
from wsi_assets.scoring.model_folder import ModelFolder
from wsi_assets.serving.live_study import LiveStudy
from wsi_assets.store.file_index import FileIndex
from wsi_assets.store.layout import store_of
from wsi_assets.store.locks import in_use
from wsi_assets.study.loading import load_study


def opened(path: Path, *, only_looking: bool = False) -> LiveStudy:
    """With `only_looking`, no new slide is read in full, and so nothing may be made."""
    migrate(settings := load_study(path))
    return LiveStudy(Plan(settings, files=FileIndex(store_of(settings.folder), provisional=only_looking)))


def checked(path: Path, *, only_looking: bool = False) -> LiveStudy:
    """Also raise whatever is wrong with the study, before any work."""
    study = opened(path, only_looking=only_looking)
    study.check()
    adopt_artifacts(study)  # An edit may ask again for something that format 1 had made.
    return study


@contextmanager
def chosen_model(path: Path, experiment: str | None, folder: Path | None) -> Iterator[tuple[ModelFolder, Path]]:
    """Yield the model and a store to work in: the study's, so that nothing is encoded twice, or a temporary one."""
    if (experiment is None) == (folder is None):
        raise StudyError("Name one model: --experiment NAME from a study, or --model FOLDER.")
    if folder:
        with TemporaryDirectory(prefix="wsi-assets-") as store:
            yield ModelFolder.load(folder.resolve()), Path(store)
    else:
        study = opened(path)
        with in_use(study.store):
            yield study.versions(str(experiment)).load(), study.store
