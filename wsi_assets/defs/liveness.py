"""Notice runs that were killed. Dagster would count them as running for ever, and they would fill its queue."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import dagster as dg
from filelock import FileLock

from wsi_assets.store.locks import is_held


@contextmanager
def alive(store: Path, run_id: str) -> Iterator[None]:
    marker = store / "running" / f"{run_id}.run"
    with FileLock(marker.with_suffix(".lock")):
        marker.touch()
        try:
            yield
        finally:
            _forget(marker)


def fail_killed_runs(store: Path, instance: dg.DagsterInstance) -> None:
    for marker in (store / "running").glob("*.run"):
        if not is_held(marker.with_suffix(".lock")) and marker.exists():
            if (run := instance.get_run_by_id(marker.stem)) and not run.is_finished:
                instance.report_run_failed(run, "Its process was killed. What it had finished is kept.")
            _forget(marker)


def _forget(marker: Path) -> None:
    marker.unlink(missing_ok=True)
    marker.with_suffix(".lock").unlink(missing_ok=True)
