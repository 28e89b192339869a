"""Notice runs that were killed or stopped. Dagster would count the former as running, and the latter as failed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import dagster as dg
from filelock import FileLock

from wsi_assets.engine.layout import is_held

UNFINISHED = [dg.DagsterRunStatus[name] for name in ("QUEUED", "NOT_STARTED", "STARTING", "STARTED", "CANCELING")]


@contextmanager
def alive(store: Path, run_id: str) -> Iterator[None]:
    marker = store / "running" / f"{run_id}.run"
    with FileLock(marker.with_suffix(".lock")):
        marker.touch()
        try:
            yield
        finally:
            _forget(marker)


@contextmanager
def cancelled_with_caller(instance: dg.DagsterInstance, run_id: str) -> Iterator[None]:
    """For a run in its caller's process: Ctrl-C, or terminating `update_study`, interrupts it unannounced."""
    try:
        yield
    except (KeyboardInterrupt, dg.DagsterExecutionInterruptedError):
        if (run := instance.get_run_by_id(run_id)) and run.status == dg.DagsterRunStatus.STARTED:
            instance.report_run_canceling(run)
        raise


def cancel_if_unfinished(instance: dg.DagsterInstance, run_id: str) -> None:
    """An interrupt that came between a run's steps has left it started, or failed."""
    ended = {dg.DagsterRunStatus.SUCCESS, dg.DagsterRunStatus.CANCELED}
    if (run := instance.get_run_by_id(run_id)) and run.status not in ended:
        instance.report_run_canceled(run, "It was stopped. What it had finished is kept.")


def is_any_running(store: Path) -> bool:
    return any((store / "running").glob("*.run"))


def fail_killed_runs(store: Path, instance: dg.DagsterInstance) -> None:
    for marker in (store / "running").glob("*.run"):
        if not is_held(marker.with_suffix(".lock")) and marker.exists():
            if (run := instance.get_run_by_id(marker.stem)) and not run.is_finished:
                instance.report_run_failed(run, "Its process was killed. What it had finished is kept.")
            _forget(marker)


def _forget(marker: Path) -> None:
    marker.unlink(missing_ok=True)
    marker.with_suffix(".lock").unlink(missing_ok=True)
