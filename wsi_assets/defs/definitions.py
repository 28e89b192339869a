"""A study as Dagster definitions, and as a component of a `dg` project."""

import re
from os import PathLike
from pathlib import Path

import dagster as dg

from wsi_assets.defs.assets import build_assets
from wsi_assets.defs.jobs import build_jobs
from wsi_assets.defs.resources import ResultsLoader, StudyResource
from wsi_assets.defs.sensors import build_sensors
from wsi_assets.errors import StudyError
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.serving.live_study import load_for_scoring
from wsi_assets.study import study_folder

_POOL = "gpu"


def build_definitions(study: str | PathLike[str], *, prefix: str = "", pool: str = _POOL) -> dg.Definitions:
    """Return the definitions of the study in this folder. Only its `study.toml` is read.

    `prefix` lets several studies share an instance. Every step that may use a GPU takes a slot of `pool`.
    """
    if prefix and not re.fullmatch(r"\w+", prefix, re.ASCII):
        raise StudyError(f"The prefix '{prefix}' may hold only letters, digits and underscores.")
    folder = study_folder(Path(study).expanduser())
    return definitions_of(StudyResource(folder=str(folder), prefix=prefix), pool)


def definitions_of(resource: StudyResource, pool: str = _POOL) -> dg.Definitions:
    plan = Plan(load_for_scoring(resource.path))
    return dg.Definitions(
        assets=[build_assets(resource, plan, pool)] if plan.assets else [],
        jobs=list(build_jobs(resource, plan, pool)),
        sensors=list(build_sensors(resource, plan)),
        resources={resource.key: resource, resource.unique_name("results"): ResultsLoader(resource)},
    )


class StudyComponent(dg.Component, dg.Model, dg.Resolvable):
    """A wsi-assets study: its assets, checks, jobs and sensors."""

    folder: str
    """The folder that holds its study.toml. A relative path starts at the project's root."""
    prefix: str = ""
    pool: str = _POOL

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        folder = context.project_root / Path(self.folder).expanduser()
        return build_definitions(folder, prefix=self.prefix, pool=self.pool)
