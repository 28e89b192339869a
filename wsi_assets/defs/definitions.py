"""A study as Dagster definitions."""

from collections.abc import Iterator
from contextlib import closing
from os import PathLike
from pathlib import Path

import dagster as dg

from wsi_assets.defs.assets import build_assets
from wsi_assets.defs.inbox_sensors import inbox_sensor
from wsi_assets.defs.jobs import build_jobs
from wsi_assets.defs.liveness import alive
from wsi_assets.defs.runner import Runner
from wsi_assets.defs.sensors import study_sensor
from wsi_assets.operations.opening import opened
from wsi_assets.plan.study import Plan
from wsi_assets.store.locks import in_use


def build_definitions(study: str | PathLike[str]) -> dg.Definitions:
    """Return the definitions of the study in this folder. Only its `study.toml` is read."""
    plan = Plan.of(Path(study))
    folder = plan.study.folder

    @dg.resource(description="The study's plan, made afresh for each run, and the worker processes.")
    def runner(context: dg.InitResourceContext) -> Iterator[Runner]:
        fresh = Runner(opened(folder), publishes=True)
        with in_use(plan.store), alive(plan.store, context.run.run_id if context.run else ""), closing(fresh):
            yield fresh

    return dg.Definitions(
        assets=(steps := build_assets(plan)),
        jobs=list(build_jobs(folder, steps)),
        sensors=[study_sensor(folder), *(inbox_sensor(folder, name) for name in plan.study.inboxes)],
        resources={"runner": runner},
        executor=dg.in_process_executor,
    )
