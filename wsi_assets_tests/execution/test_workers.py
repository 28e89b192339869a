import os
import signal
from contextlib import closing
from dataclasses import dataclass, replace

import pytest
from wsi_assets.stages.orders import SourceFile

from wsi_assets.execution.workers import Workers
from wsi_assets.plan.study import Plan
from wsi_assets_tests.support.studies import make_slide_study


@dataclass(frozen=True)
class Fatal:
    """Stands where a path should, and ends the process that touches it."""

    signal: int

    def exists(self):
        os.kill(os.getpid(), self.signal)


@pytest.mark.parametrize(("fatal", "status"), [(signal.SIGSEGV, "unreadable"), (signal.SIGKILL, None)])
def test_a_dying_worker_costs_one_task_and_only_a_crash_blames_the_slide(
    tmp_path, tiny_weights, monkeypatch, fatal, status
):
    monkeypatch.setattr("wsi_assets.machine.cores", lambda: 2)
    make_slide_study(tmp_path, tiny_weights)
    doomed, *others = Plan.of(tmp_path).tasks()[:3]
    doomed = replace(doomed, order=replace(doomed.order, slide=SourceFile(Fatal(fatal), "")))
    with closing(Workers()) as workers:
        errors = [error for _, error in workers.run([doomed, *others], on_progress=lambda _: None) if error]
    assert [task.artifact.summary()["status"] for task in others] == ["ok", "ok"]
    record = doomed.artifact.record()
    assert (record and record.summary["status"], len(errors)) == (status, status is None)
