"""Dagster's code server, daemon and web server for a study, as Dagster's guide to deployment has them.

Each runs through this module, which makes our few changes to it. With `location.py` it holds all that is beyond
Dagster's public API.
"""

import json
import logging
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from subprocess import Popen
from typing import Any

import dagster as dg
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from wsi_assets.access import HOST, Guard, token_of
from wsi_assets.shipped import cache_folder

LOCATION = "wsi_assets.defs.location"
_STUDY, _VIEWER_PORT, _SOCKET = "WSI_ASSETS_STUDY", "WSI_ASSETS_VIEWER_PORT", "WSI_ASSETS_CODE_SOCKET"
_LONGEST_TICK_S = "600"
"""One look at a study of 100,000 slides takes longer than the minute that Dagster allows."""
_BACKFILL_TICK_S = 5
"""A backfill waits so long between one kind of asset and the next. Dagster's 30 seconds have no setting."""


def programs(
    study_folder: Path, home: Path, scratch: Path, port: int, viewer_port: int
) -> dict[str, Callable[..., Popen[Any]]]:
    """Return how to start each. They meet at a socket in `scratch`, which only this user may enter."""
    socket, workspace = str(scratch / "code"), scratch / "workspace.yaml"
    workspace.write_text(json.dumps({"load_from": [{"grpc_server": {"socket": socket, "location_name": LOCATION}}]}))
    folder = cache_folder("homes")  # Dagster would take modules and settings from the current one.
    environment = {"DAGSTER_SENSOR_GRPC_TIMEOUT_SECONDS": _LONGEST_TICK_S, **os.environ, "DAGSTER_HOME": str(home)}
    environment |= {_STUDY: str(study_folder), _VIEWER_PORT: str(viewer_port), _SOCKET: socket}
    environment["WSI_ASSETS_CACHE"] = str(folder.parent)  # It may have been given relative to the current folder.

    def program(words: str, last: str | Path) -> Callable[..., Popen[Any]]:
        return partial(Popen, [sys.executable, "-m", __name__, *words.split(), last], env=environment, cwd=folder)

    code = f"--module-name {LOCATION} --location-name {LOCATION} --use-python-environment-entry-point"
    page = f"--host {HOST} --port {port} --dagster-log-level warning"
    return {
        "Dagster's code server": program(f"dagster code-server start {code} --log-level warning --socket", socket),
        "Dagster's daemon": program("dagster-daemon run --log-level warning --workspace", workspace),
        "Dagster's web server": program(f"dagster-webserver {page} --workspace", workspace),
    }


def _run_code_server() -> None:
    def end_if_killed(*_: object) -> None:
        """Its child holds the definitions. Dagster would wait for a dead one for ever, so `ui` must start both anew."""
        with suppress(ChildProcessError):
            if os.WIFSIGNALED(os.waitpid(-1, os.WNOHANG)[1]):
                os._exit(1)

    signal.signal(signal.SIGCHLD, end_if_killed)
    import_module("dagster._cli").main()


def _run_daemon() -> None:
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
    vars(import_module("dagster._daemon.controller"))["DEFAULT_DAEMON_INTERVAL_SECONDS"] = _BACKFILL_TICK_S
    _after_code_server(import_module("dagster._daemon.cli").main)


def _run_web_server() -> None:
    """The guard wraps the app itself. A proxy would leave the inner port open to everyone on the machine."""
    cli: Any = import_module("dagster_webserver.cli")
    create, folder = cli.create_app_from_workspace_process_context, Path(os.environ[_STUDY])
    cli.create_app_from_workspace_process_context = lambda *given, **named: Guard(
        _OwnRoutes(create(*given, **named)), token_of(folder)
    )
    with suppress(ImportError, AttributeError):  # Another Dagster keeps its own marks, and the checks are still true.
        _mark_unsynced_by_the_plan(folder)
    _after_code_server(cli.main)


def _after_code_server(main: Callable[[], None]) -> None:
    while not Path(os.environ[_SOCKET]).exists():
        time.sleep(0.1)
    main()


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


if __name__ == "__main__":
    del sys.argv[0]
    {"dagster": _run_code_server, "dagster-daemon": _run_daemon, "dagster-webserver": _run_web_server}[sys.argv[0]]()
