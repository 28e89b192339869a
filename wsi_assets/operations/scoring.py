"""Score files that a user names."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory

from wsi_assets.errors import StudyError
from wsi_assets.operations.needed_plugins import require_plugins
from wsi_assets.operations.opening import opened
from wsi_assets.plugins.finding import Plugins
from wsi_assets.scoring.model_folder import ModelFolder
from wsi_assets.serving.live_study import LiveStudy
from wsi_assets.serving.named_files import NamedFiles
from wsi_assets.store.locks import in_use


@contextmanager
def chosen_model(
    path: Path,
    experiment: str | None,
    folder: Path | None,
    preset: str | None,
    source_mpp: float | None,
    version: int | None = None,
) -> Iterator[tuple[NamedFiles, LiveStudy | None]]:
    """Load an experiment's model, which reuses the features in its study's store, or a folder's, with no study."""
    if (experiment is None) == (folder is None):
        raise StudyError("Name one model: --experiment NAME from a study, or --model FOLDER.")
    if folder and version is not None:
        raise StudyError("--version goes with --experiment.")
    if folder:
        with TemporaryDirectory(prefix="wsi-assets-") as store:
            yield NamedFiles(Path(store), ModelFolder.load(folder.resolve()), preset, source_mpp), None
    else:
        study = opened(path)
        with in_use(study.store):
            model, stale = study.versions(str(experiment)).meant(study.freshness, version)
            yield NamedFiles(study.store, model, preset, source_mpp, study=study.settings, stale=stale), study


@contextmanager
def named_files(
    study: Path,
    experiment: str | None,
    model_folder: Path | None,
    preset: str | None,
    source_mpp: float | None,
    *,
    version: int | None = None,
    paths: Sequence[Path] = (),
    plugins: Sequence[str | PathLike[str]] = (),
    covariates: str | PathLike[str] | None = None,
) -> Iterator[NamedFiles]:
    """Prepare to score `paths`: import the plug-ins, load the model, and afterwards note that it has been used."""
    Plugins(plugins)
    with chosen_model(study, experiment, model_folder, preset, source_mpp, version) as (files, live):
        require_plugins(files.model, paths)
        yield replace(files, covariates=Path(covariates).expanduser() if covariates else None)
        if live:  # `clean` keeps a model that has scored.
            live.versions(files.model.experiment).note_use(files.model)
