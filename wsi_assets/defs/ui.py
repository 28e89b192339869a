"""Serve Dagster's page and daemon for a study. This file and `location.py` hold all that is beyond its public API.

`dagster dev` starts the two, and we wrap each: the page needs its guard, and the daemon's log needs no tracebacks.
The one change to Dagster's own behaviour is how the page tells what is unsynced.
"""

import json
import logging
import os
import runpy
import signal
import sys
import sysconfig
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import dagster as dg
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from wsi_assets.access import HOST, Guard, token_of
from wsi_assets.shipped import cache_folder

_STUDY, _VIEWER_PORT = "WSI_ASSETS_STUDY", "WSI_ASSETS_VIEWER_PORT"
_LONGEST_TICK_S = "600"
"""One look at a study of 100,000 slides takes longer than the minute that Dagster allows."""


def serve(study_folder: Path, home: Path, port: int, viewer_port: int) -> NoReturn:
    """Become `dagster dev`, so that signals reach it directly."""
    environment = os.environ | {
        "DAGSTER_HOME": str(home),
        _STUDY: str(study_folder),
        _VIEWER_PORT: str(viewer_port),
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")]),
        "DAGSTER_SENSOR_GRPC_TIMEOUT_SECONDS": os.environ.get("DAGSTER_SENSOR_GRPC_TIMEOUT_SECONDS", _LONGEST_TICK_S),
        "PYTHONWARNINGS": "ignore:Function `dev_command` is superseded",
    }
    os.chdir(cache_folder("homes"))  # Dagster would take modules and settings from the current folder.
    options = f"--module-name wsi_assets.defs.location --host {HOST} --port {port} --log-level warning".split()
    # A script's background job ignores SIGINT, and Dagster would then ignore SIGTERM too.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.execve(sys.executable, [*_command_for(run_dev), *options], environment)


def _command_for(function: Callable[[], None]) -> list[str]:
    return [sys.executable, "-c", f"from {__name__} import {function.__name__} as main; main()"]


def run_dev() -> None:
    """It starts its two children as `python -m MODULE ...`."""
    dev: Any = import_module("dagster._cli.dev")
    start, ours = dev.open_ipc_subprocess, {"dagster._daemon": run_daemon, "dagster_webserver": run_web_server}
    dev.open_ipc_subprocess = lambda command, **options: start(_command_for(ours[command[2]]) + command[3:], **options)
    dev.dev_command()


def run_daemon() -> None:
    last_logged = ""

    def is_news(record: logging.LogRecord) -> bool:
        """A mistake in the study would fill the terminal with a traceback for each tick."""
        nonlocal last_logged
        described = getattr(record.exc_info and record.exc_info[1], "user_code_process_error_infos", [])
        if len(described) != 1 or described[0].stack:
            return True
        record.msg, record.args, record.exc_info = described[0].message, (), None
        is_new, last_logged = record.msg != last_logged, record.msg
        return bool(is_new)

    logging.getLogger("dagster.daemon.SensorDaemon").addFilter(is_news)
    runpy.run_module("dagster._daemon", run_name="__main__")


def run_web_server() -> None:
    """The guard wraps the app itself. A proxy would leave the inner port open to everyone on the machine."""
    cli: Any = import_module("dagster_webserver.cli")
    create, folder = cli.create_app_from_workspace_process_context, Path(os.environ[_STUDY])
    cli.create_app_from_workspace_process_context = lambda *given, **named: Guard(
        _OwnRoutes(create(*given, **named)), token_of(folder)
    )
    with suppress(ImportError, AttributeError):  # Another Dagster keeps its own marks, and the checks are still true.
        _mark_unsynced_by_the_plan(folder)
    cli.main()


class _OwnRoutes:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"] == "/viewer":  # The browser keeps the fragment.
            await RedirectResponse(f"http://{HOST}:{os.environ[_VIEWER_PORT]}/")(scope, receive, send)
        elif scope.get("method") == "POST" and scope["path"] == "/graphql":
            body = await Request(scope, receive).body()

            async def replay() -> Message:
                return {"type": "http.request", "body": body}

            answer = JSONResponse({"data": {"assetBackfillPreview": []}}) if _previews_nothing(body) else self._app
            await answer(scope, replay, send)
        else:
            await self._app(scope, receive, send)


def _previews_nothing(body: bytes) -> bool:
    """The backfill dialog asks before any partition is chosen, and Dagster answers that with an error 500."""
    if b"assetBackfillPreview" not in body:
        return False
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        return any(given["partitionNames"] == [] for given in json.loads(body)["variables"].values())
    return False


def _mark_unsynced_by_the_plan(study_folder: Path) -> None:
    """Data versions cannot do it: Dagster calls every partitioned asset synced, and knows no edit until it has run."""
    from dagster._core.definitions.data_version import NULL_DATA_VERSION, StaleCause, StaleCauseCategory, StaleStatus
    from dagster._core.definitions.events import AssetKeyPartitionKey

    from wsi_assets.defs.checks import stale_reasons

    workspace: Any = import_module("dagster._core.workspace.context")

    class PlannedStaleness(workspace.CachingStaleStatusResolver):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options)
            self.reasons_of = cache(lambda key: stale_reasons(study_folder, key.to_user_string()))

        def get_status(self, key: dg.AssetKey, partition_key: str | None = None) -> Any:
            if self.reasons_of(key) is None:
                return super().get_status(key, partition_key)
            if partition_key and self.get_current_data_version(key, partition_key) == NULL_DATA_VERSION:
                return StaleStatus.MISSING
            return StaleStatus.STALE if self.get_stale_root_causes(key, partition_key) else StaleStatus.FRESH

        def get_stale_root_causes(self, key: dg.AssetKey, partition_key: str | None = None) -> Any:
            if (reasons := self.reasons_of(key)) is None:
                return super().get_stale_root_causes(key, partition_key)
            if partition_key:
                whys = [reason.why for reason in reasons if partition_key in reason.partitions]
            else:
                whys = [f"{reason.why} ({reason.subjects})" if reason.subjects else reason.why for reason in reasons]
            return [StaleCause(AssetKeyPartitionKey(key, partition_key), StaleCauseCategory.DATA, why) for why in whys]

    workspace.CachingStaleStatusResolver = PlannedStaleness
