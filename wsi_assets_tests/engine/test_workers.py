"""Each new worker imports this file, so it imports little."""

import os
import signal
from contextlib import closing
from dataclasses import replace

import psutil
import pytest

from wsi_assets.engine.pools import start_ahead
from wsi_assets.engine.workers import Workers
from wsi_assets.pipeline.slide.tissue_mask import TissueMaskStage


class Fatal(TissueMaskStage):
    """Ends its process in the work, and perhaps in decoding too."""

    signal: int
    in_decoder: bool

    def make(self, draft):
        os.kill(os.getpid(), self.signal)

    def decode(self):
        self.make(None) if self.in_decoder else super().decode()


@pytest.fixture(scope="module")
def workers():
    with closing(Workers()) as workers:
        yield workers


@pytest.mark.parametrize(
    ("fatal", "in_decoder", "status", "said"),
    [
        (signal.SIGSEGV, True, "unreadable", None),
        (signal.SIGABRT, False, None, "not in reading a slide"),
        (signal.SIGKILL, True, None, "lack of memory"),
    ],
)
def test_a_dying_worker_costs_one_task_and_only_a_decoders_crash_blames_the_slide(
    workers, new_slide_study, monkeypatch, fatal, in_decoder, status, said
):
    from wsi_assets.pipeline.plan.study import Plan

    monkeypatch.setattr("wsi_assets.machine.cores", lambda: 2)
    doomed, *others = Plan.of(new_slide_study.folder).tasks[:3]
    doomed = replace(doomed, stage=Fatal(**vars(doomed.stage), signal=int(fatal), in_decoder=in_decoder))
    errors = [str(error) for _, error in workers.run([doomed, *others], on_progress=lambda _: None) if error]
    assert [task.output.usability().status for task in others] == ["ok", "ok"]
    stored = doomed.artifact.metadata()
    assert (stored and stored.status) == status
    assert [said in error for error in errors] == ([True] if said else [])


def test_a_worker_that_was_started_ahead_and_got_no_work_is_not_waited_for(tmp_path, monkeypatch):
    from wsi_assets_tests.support.processes import wait_for

    endless = "import os, time\nopen(f'{os.path.dirname(__file__)}/{os.getpid()}.pid', 'w')\ntime.sleep(600)"
    (tmp_path / "endless.py").write_text(endless)
    monkeypatch.syspath_prepend(tmp_path)
    with start_ahead(["endless"]):
        (importing,) = wait_for(lambda: list(tmp_path.glob("*.pid")))
    assert not psutil.pid_exists(int(importing.stem))
