"""The process that scores one inbox while `wsi-assets ui` runs, with its models loaded. The inbox's sensor starts it.

Each spell of work is a `score_inbox` run within this process, so Dagster's record is as if the sensor had launched it.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

import dagster as dg
from filelock import FileLock

from wsi_assets.defs.instance import OwnStudy, open_instance
from wsi_assets.defs.jobs import raise_failures, scoring_job
from wsi_assets.defs.recording import Event, Recorder
from wsi_assets.defs.resources import INBOX_TAG, StudyResource
from wsi_assets.engine.layout import in_use, is_held
from wsi_assets.engine.workers import Workers
from wsi_assets.errors import StudyError, WsiAssetsError
from wsi_assets.operations.updating import Update
from wsi_assets.serving.inbox import Inbox
from wsi_assets.serving.inbox_scoring import warm_up
from wsi_assets.serving.inventory import Inventory
from wsi_assets.serving.live_study import InboxWatcher, LiveStudy

_GLANCE_S, _WHILE_COPYING_S, _WHILE_IDLE_S = 0.1, 0.4, 3
_REST = 20
"""Between glances it rests for at least so many times what one took. Only thousands of subfolders make that count."""
_TIME_TO_STOP_S, _AFTER_A_CRASH_S = 10, 60
_QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
"""A run's events then go to the event log alone."""


class WarmProcess:
    """A sensor's hold on the process. It ends with Dagster's code server: when `ui` stops, or at a reload."""

    def __init__(self, study_folder: Path, inbox: str) -> None:
        self._command = [sys.executable, "-m", "wsi_assets.defs.warm_scoring", str(study_folder), inbox]
        self._process: subprocess.Popen[bytes] | None = None
        self._started = 0.0

    def keep_running(self, sensor: str) -> bool:
        """Return False for a while if it has crashed soon after its start. The sensor then launches runs itself."""
        if self._process and (code := self._process.poll()) != 0:
            if code is None:
                return True
            if time.monotonic() - self._started < _AFTER_A_CRASH_S:
                return False
        self._process = subprocess.Popen([*self._command, sensor], stdin=subprocess.PIPE)
        self._started = time.monotonic()
        return True


class WarmScorer:
    def __init__(self, watcher: InboxWatcher, inbox: str, sensor: str, instance: dg.DagsterInstance, workers: Workers):
        self._watcher, self._inbox, self._sensor = watcher, inbox, sensor
        self._instance, self._workers = instance, workers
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
                warm_up(self._workers, one.model, study.settings)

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

        def score(context: dg.OpExecutionContext, resource: StudyResource) -> Iterator[Event]:
            study.remember(mending=False)
            update, recorder = Update(study, workers=self._workers), Recorder(resource, context.instance, study)
            with in_use(study.store):
                for outcome in update.score(study.inbox(self._inbox), lambda _: True, look):
                    yield from recorder.news(outcome)
            raise_failures(update.failures)

        left_over: set[Path] = set()
        resource = OwnStudy(folder=str(study.settings.folder))
        tags = {INBOX_TAG: self._inbox, "dagster/sensor_name": self._sensor}
        scoring_job(resource, score).execute_in_process(
            _QUIET, self._instance, raise_on_error=False, tags=tags, resources={resource.key: resource}
        )
        self._watcher.paths = self._watcher.copying | left_over  # What has failed waits for the sensor's word.

    def _is_wanted(self, study: LiveStudy) -> bool:
        settings, states = study.settings.inboxes.get(self._inbox), self._instance.all_instigator_state()
        is_stopped = any(state.instigator_name == self._sensor and not state.is_running for state in states)
        return bool(settings and settings.keep_warm) and not is_stopped


def _terms(inbox: Inbox) -> list[object]:
    return [(one.settings, one.model_identity) for one in inbox.with_chains]


def _stop_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # It writes nothing, so this returns when it has ended.
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(_TIME_TO_STOP_S)
    os._exit(1)


def main(study_folder: str, inbox: str, sensor: str) -> None:
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    try:
        watcher = InboxWatcher(Path(study_folder), inbox)
        study = watcher.study()
        only_one = FileLock(study.store / "locks" / f"warm.{study.inbox(inbox).id}.lock")
        with only_one, open_instance(study.settings) as instance, closing(Workers()) as workers:
            WarmScorer(watcher, inbox, sensor, instance, workers).serve()
    except (KeyboardInterrupt, dg.DagsterExecutionInterruptedError):
        pass
    except (WsiAssetsError, OSError):
        sys.exit(1)  # The sensor takes over, and shows the fault if it lasts.


if __name__ == "__main__":
    main(*sys.argv[1:])
