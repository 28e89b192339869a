"""Jobs: one that does what `wsi-assets run` does, and one for each usual backfill."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import dagster as dg

from wsi_assets.defs.events import raise_if_any
from wsi_assets.defs.in_process import make_and_publish
from wsi_assets.defs.liveness import alive
from wsi_assets.defs.runner import Runner
from wsi_assets.operations.opening import checked

_BACKFILLS = {
    "patch_bag": ("segment_slides", "Find the chosen slides' tissue, and lay their patches."),
    "fold_checkpoint": ("train_folds", "Train the chosen folds of experiments whose inputs are made."),
    "metrics": ("evaluate_experiments", "Compute the metrics of the chosen experiments, once their folds are trained."),
}


class Wanted(dg.Config):
    names: list[str] = []  # noqa: RUF012
    """Cohorts, sweeps or experiments. Empty means all."""


def build_jobs(study_folder: Path, steps: Sequence[dg.AssetsDefinition]) -> Iterator[Any]:
    yield _update_job(study_folder)
    # One step each: Dagster would skip a ranged step's child in the same run.
    for step in steps:
        name, description = _BACKFILLS.get(step.op.name, (None, None))
        if step.op.name.startswith("features_"):
            name, description = step.op.name.replace("features", "encode", 1), "Encode the chosen segmented slides."
        if name:
            yield dg.define_asset_job(name, [step], description=description)


def _update_job(study_folder: Path) -> dg.JobDefinition:
    @dg.op
    def make_what_is_stale(context: dg.OpExecutionContext, config: Wanted) -> None:
        runner = Runner(study := checked(study_folder), publishes=False)
        with alive(study.store, context.run.run_id):
            make_and_publish(runner, *study.named(config.names), context.instance)
        for note in runner.notes:
            context.log.warning(note)
        raise_if_any(runner.failures)

    @dg.job(description="Make whatever is new or stale, as `wsi-assets run` does. Each asset gets a run of its own.")
    def update_study() -> None:
        make_what_is_stale()

    return update_study
