"""The sensor that keeps the partitions in step with the study."""

from pathlib import Path

import dagster as dg

from wsi_assets.defs.liveness import fail_killed_runs
from wsi_assets.defs.partitions import sync_partitions
from wsi_assets.errors import StudyError
from wsi_assets.plan.study import Plan


def study_sensor(study_folder: Path) -> dg.SensorDefinition:
    @dg.sensor(minimum_interval_seconds=15, default_status=dg.DefaultSensorStatus.RUNNING)
    def study_partitions(context: dg.SensorEvaluationContext) -> dg.SkipReason:
        """Turns new slides, cohorts and experiments into partitions. It starts no work."""
        try:
            plan = Plan.of(study_folder)
            fail_killed_runs(plan.store, context.instance)
            changed = sync_partitions(plan, context.instance)
        except StudyError as error:
            return dg.SkipReason(f"The study needs fixing. {error}")
        return dg.SkipReason(f"{changed} partitions changed.")

    return study_partitions
