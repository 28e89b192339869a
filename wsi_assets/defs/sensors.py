"""The sensor that keeps Dagster's partitions and marks in step with the study."""

import time
from collections import Counter
from collections.abc import Sequence

import dagster as dg

from wsi_assets.defs.graph import Asset, assets_of
from wsi_assets.defs.liveness import fail_killed_runs, is_any_running
from wsi_assets.defs.mirror import Mirrored, mirror
from wsi_assets.defs.plain_errors import plain_errors
from wsi_assets.errors import some_of
from wsi_assets.operations.publishing import catch_up, is_published, publish, write_report
from wsi_assets.pipeline.plan.study import Plan

REST = 8
"""After a look, a sensor rests for so many times the CPU time that the look took. Only a large study notices."""


def study_sensor(loaded: Plan, shown: Sequence[Asset]) -> dg.SensorDefinition:
    @dg.sensor(minimum_interval_seconds=4, default_status=dg.DefaultSensorStatus.RUNNING)
    def study_partitions(context: dg.SensorEvaluationContext) -> dg.SkipReason:
        """Turns new slides, cohorts and experiments into partitions, and marks what is stale. It starts no work."""
        rests_until, _, last_said = (context.cursor or "0").partition(" ")
        if time.time() < float(rests_until):
            return dg.SkipReason(last_said)
        with plain_errors():
            fail_killed_runs(loaded.store, context.instance)
            _keep_published(now := mirror(loaded.study.folder, context.instance, shown))
        said = _summary(now, loaded, shown)
        context.update_cursor(f"{time.time() + REST * now.look_s:.0f} {said}")
        return dg.SkipReason(said)

    return study_partitions


def _keep_published(now: Mirrored) -> None:
    """An edit that is undone brings earlier results back without a run, and a command may have failed to publish."""
    plan = now.study.plan
    if is_any_running(plan.store):
        return
    if all(map(now.study.freshness.is_done, plan.tasks)) and not is_published(now.study):
        publish(plan.study.folder)
        write_report(plan)
    catch_up(plan)


def _summary(now: Mirrored, loaded: Plan, shown: Sequence[Asset]) -> str:
    due = Counter(task_state.task.asset for task_state in now.states if task_state.is_due)
    counts = some_of(f"{count} {asset}" for asset, count in due.items())
    said = f"To make: {counts}. Launch update_study." if due else "Everything is up to date."
    assets = {asset.name for asset in assets_of(now.study.plan)} ^ {asset.name for asset in shown}
    if changed := sorted(assets | (now.study.settings.inboxes.keys() ^ loaded.study.inboxes.keys())):
        return f"Choose Reload definitions, since the study has gained or lost {some_of(changed)}. {said}"
    return said
