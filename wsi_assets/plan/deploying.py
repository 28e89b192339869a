"""Which version of an experiment's model is in use, changing that, and handing one out."""

import shutil
from dataclasses import replace
from pathlib import Path

from wsi_assets.errors import StudyError
from wsi_assets.plan.experiments import ExperimentPlan
from wsi_assets.scoring.model_folder import ModelFolder
from wsi_assets.store.deployments import Deployments, Version
from wsi_assets.store.folders import new_folder


def deployed(store: Path, experiment: str, number: int | None = None) -> ModelFolder | None:
    """Return the given version, by default the current one."""
    version = Deployments(store, experiment).current() if number is None else _version(store, experiment, number)
    return replace(ModelFolder.load(version.artifact.folder), version=version.number) if version else None


def require_deployed(store: Path, experiment: str, number: int | None = None) -> ModelFolder:
    if model := deployed(store, experiment, number):
        return model
    raise StudyError(f"Experiment '{experiment}' has no model yet. Run `wsi-assets run {experiment}` first.")


def deploy(store: Path, experiment: ExperimentPlan, number: int | None = None) -> None:
    """Put the latest training to use, or go back to an earlier version."""
    model = experiment.model.artifact if number is None else _version(store, experiment.name, number).artifact
    if number is None and not model.record():
        raise StudyError(
            f"Experiment '{experiment.name}' is not up to date. Run `wsi-assets run {experiment.name}` first."
        )
    ModelFolder.load(model.folder)
    Deployments(store, experiment.name).deploy(model)


def awaits_deployment(store: Path, experiment: ExperimentPlan) -> bool:
    """Tell whether the latest training is a model that has never been deployed."""
    versions = Deployments(store, experiment.name).versions()
    model = experiment.model.artifact
    return bool(versions) and all(version.artifact != model for version in versions) and bool(model.record())


def export_model(model: ModelFolder, target: Path) -> None:
    with new_folder(target) as draft:
        shutil.copytree(model.folder, draft, ignore=shutil.ignore_patterns("record.json"), dirs_exist_ok=True)
        replace(model, folder=draft).save()


def _version(store: Path, experiment: str, number: int) -> Version:
    versions = Deployments(store, experiment).versions()
    if not 1 <= number <= len(versions):
        raise StudyError(f"Experiment '{experiment}' has no version {number}: it has {len(versions)}.")
    return versions[number - 1]
