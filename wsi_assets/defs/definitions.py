"""A study as Dagster definitions."""

from collections.abc import Iterator
from contextlib import closing
from os import PathLike
from pathlib import Path

import dagster as dg

from wsi_assets.defs.assets import build_step
from wsi_assets.defs.graph import assets_of
from wsi_assets.defs.inbox_sensors import inbox_sensor
from wsi_assets.defs.jobs import build_jobs
from wsi_assets.defs.liveness import alive
from wsi_assets.defs.sensors import study_sensor
from wsi_assets.engine.layout import in_use
from wsi_assets.engine.runner import Runner
from wsi_assets.operations.opening import open_live_study
from wsi_assets.pipeline.plan.study import Plan


def build_definitions(study: str | PathLike[str]) -> dg.Definitions:
    """Return the definitions of the study in this folder. Only its `study.toml` is read."""
    return definitions_of(Path(study), keeps_warm=False)


def definitions_of(study: Path, *, keeps_warm: bool) -> dg.Definitions:
    """With `keeps_warm`, each inbox's sensor keeps a process of its own on this machine, and launches no runs."""
    plan = Plan.of(study)
    folder, assets = plan.study.folder, assets_of(plan)

    @dg.resource(description="The study's plan, made afresh for each run, and the worker processes.")
    def runner(context: dg.InitResourceContext) -> Iterator[Runner]:
        fresh = Runner(open_live_study(folder), publishes=True)
        with in_use(plan.store), alive(plan.store, context.run.run_id if context.run else ""), closing(fresh):
            yield fresh

    of_inboxes = [inbox_sensor(folder, name, keeps_warm=keeps_warm) for name in plan.study.inboxes]
    return dg.Definitions(
        assets=[build_step(assets, for_the_ui=True)] if assets else [],
        jobs=list(build_jobs(folder, assets)),
        sensors=[study_sensor(plan, assets), *of_inboxes],
        resources={"runner": runner},
        executor=dg.in_process_executor,
    )
