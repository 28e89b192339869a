"""The process that scores one inbox while `wsi-assets ui` runs, with its models loaded. The inbox's sensor starts it.

Each spell of work is a `score_inbox` run within this process, so Dagster's record is as if the sensor had launched it.
"""

import os
import signal
import sys
import threading
import time
import uuid
from contextlib import closing, suppress
from pathlib import Path

import dagster as dg
from filelock import FileLock

from wsi_assets.defs.events import QUIET
from wsi_assets.defs.graph import assets_of
from wsi_assets.defs.instance import open_instance
from wsi_assets.defs.jobs import scoring_job
from wsi_assets.defs.liveness import alive, cancel_if_unfinished
from wsi_assets.defs.scan_asset import INBOX_TAG
from wsi_assets.engine.layout import in_use, is_held
from wsi_assets.engine.runner import Runner
from wsi_assets.engine.workers import Workers
from wsi_assets.errors import StudyError, WsiAssetsError
from wsi_assets.serving.inbox import Inbox
from wsi_assets.serving.inventory import Inventory
from wsi_assets.serving.live_study import LiveStudy
from wsi_assets.serving.scorer import Scorer
from wsi_assets.serving.watcher import InboxWatcher, warm_up

_GLANCE_S, _WHILE_COPYING_S, _WHILE_IDLE_S = 0.1, 0.4, 3
_REST = 20
"""Between glances it rests for at least so many times what one took. Only thousands of subfolders make that count."""
_TIME_TO_STOP_S = 10


class WarmScorer:
    def __init__(self, watcher: InboxWatcher, inbox: str, sensor: str, instance: dg.DagsterInstance, workers: Workers):
        self._watcher, self._inbox, self._sensor = watcher, inbox, sensor
        self._instance, self._workers = instance, workers
        self._job = scoring_job(assets_of(watcher.study().plan), marks=False)
        self._warmed_up: set[str] = set()

    def serve(self) -> None:
        """Return once the sensor is stopped, or the study no longer asks for this."""
        while True:
            with suppress(StudyError):  # The sensor meets the same fault, and shows it.
                if not self._is_wanted(study := self._watcher.study()):
                    return
                self.work(study)
            self._wait()

    def work(self, study: LiveStudy) -> None:
        """Score what is due, or else get ready for it."""
        inbox = study.inbox(self._inbox)
        if self._watcher.paths and not is_held(inbox.lock) and self._watcher.look(inbox).pending:
            self._run(study)
            return
        _ = inbox.known_files, inbox.log.by_inbox()
        for one in inbox.with_chains:
            if one.model_identity not in self._warmed_up and one.can_score and one.model:
                self._warmed_up.add(one.model.identity)
                warm_up(Scorer(self._workers), one.model, study.settings)

    def _wait(self) -> None:
        deadline = time.monotonic() + (_WHILE_COPYING_S if self._watcher.paths else _WHILE_IDLE_S)
        while (started := time.monotonic()) < deadline and not self._watcher.has_news():
            time.sleep(min(max(_GLANCE_S, _REST * (time.monotonic() - started)), _WHILE_IDLE_S))

    def _run(self, study: LiveStudy) -> None:
        def look(inbox: Inbox) -> Inventory:
            """A run keeps to one model and one study, so it ends when either changes. The next takes up the rest."""
            with suppress(StudyError):
                if self._is_wanted(now := self._watcher.study()) and _terms(now.inbox(inbox.name)) == _terms(inbox):
                    return self._watcher.look(inbox)
            left_over.update(self._watcher.paths)
            return Inventory()

        left_over: set[Path] = set()

        runner, run_id = Runner(study, publishes=False, workers=self._workers, look=look), str(uuid.uuid4())
        tags = {INBOX_TAG: self._inbox, "dagster/sensor_name": self._sensor}
        try:
            with in_use(study.store), alive(study.store, run_id):
                self._job.execute_in_process(
                    QUIET, self._instance, raise_on_error=False, tags=tags, run_id=run_id, resources={"runner": runner}
                )
        except (KeyboardInterrupt, dg.DagsterExecutionInterruptedError):
            cancel_if_unfinished(self._instance, run_id)
            raise
        self._watcher.paths = self._watcher.copying | left_over  # What has failed waits for the sensor's word.

    def _is_wanted(self, study: LiveStudy) -> bool:
        settings, states = study.settings.inboxes.get(self._inbox), self._instance.all_instigator_state()
        is_stopped = any(state.instigator_name == self._sensor and not state.is_running for state in states)
        return bool(settings and settings.keep_warm) and not is_stopped


def _terms(inbox: Inbox) -> list[object]:
    return [(one.settings, one.model_identity) for one in inbox.with_chains]


def _stop_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_WHILE_COPYING_S)
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(_TIME_TO_STOP_S)
    os._exit(1)


def main(study_folder: str, inbox: str, sensor: str, parent: str) -> None:
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    threading.Thread(target=_stop_with, args=(int(parent),), daemon=True).start()
    try:
        study = (watcher := InboxWatcher(Path(study_folder), inbox)).study()
        only_one = FileLock(study.store / "locks" / f"warm.{study.inbox(inbox).id}.lock")
        with only_one, open_instance(study.settings) as instance, closing(Workers()) as workers:
            WarmScorer(watcher, inbox, sensor, instance, workers).serve()
    except (KeyboardInterrupt, dg.DagsterExecutionInterruptedError):
        pass
    except (WsiAssetsError, OSError):
        sys.exit(1)  # The sensor takes over, and shows the fault if it lasts.


if __name__ == "__main__":
    main(*sys.argv[1:])
