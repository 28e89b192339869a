"""What we change in Dagster's web server and daemon, for which it has no setting. Each change replaces a private name.

The guard is a must: without one of its names, `ui` does not start. The five corrections are not: without a name,
Dagster keeps its own behaviour, the checks still tell the truth, and no result depends on them.
"""

import logging
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import dagster as dg

from wsi_assets.access import Guard, token_of
from wsi_assets.defs.staleness import Reason, read_reasons
from wsi_assets.defs.viewer_link import leading_to_the_viewer

_BACKFILL_STEP_S = 3


def command_for(function: Callable[[], None]) -> list[str]:
    return [sys.executable, "-c", f"from {__name__} import {function.__name__} as main; main()"]


def guarded_dev() -> None:
    """Be `dagster dev`, which starts a daemon and a web server as `python -m MODULE ...`, with ours for the second."""
    dev: Any = import_module("dagster._cli.dev")
    start, ours = dev.open_ipc_subprocess, command_for(guarded_web_server)
    dev.open_ipc_subprocess = lambda command, **options: start(
        command if "dagster._daemon" in command else [*ours, *command[3:]], **options
    )
    dev.dev_command()


def guarded_web_server() -> None:
    """The guard wraps the app itself. A proxy would leave the inner port open to everyone on the machine."""
    cli: Any = import_module("dagster_webserver.cli")
    create, token = cli.create_app_from_workspace_process_context, token_of(Path(os.environ["WSI_ASSETS_STUDY"]))
    cli.create_app_from_workspace_process_context = lambda *given, **named: Guard(create(*given, **named), token)
    cli.main()


@cache
def correct_dagster() -> None:
    _replace("dagster._daemon.controller", "DEFAULT_DAEMON_INTERVAL_SECONDS", lambda _: _BACKFILL_STEP_S)
    _replace("dagster._daemon.sensor", "DaemonErrorCapture", _logging_plain_errors_once)
    _replace("dagster_graphql.schema.roots.query", "get_asset_backfill_preview", _allowing_no_partitions)
    _replace("dagster_webserver.app", "DagsterWebserver", leading_to_the_viewer)
    if "dagster_graphql" in sys.modules:
        _replace("dagster._core.workspace.context", "CachingStaleStatusResolver", _following_the_plan)


def _replace(module: str, name: str, corrected: Callable[[Any], object]) -> None:
    with suppress(KeyError, AttributeError, ImportError):
        setattr(sys.modules[module], name, corrected(getattr(sys.modules[module], name)))


def _logging_plain_errors_once(capture: Any) -> type:
    """A mistake in the study would fill the terminal with a traceback for each tick of each sensor."""
    last_logged = [""]

    def process_exception(exc_info: Any, logger: logging.Logger, log_message: str) -> Any:
        described = getattr(exc_info[1], "user_code_process_error_infos", [])
        if len(described) != 1 or described[0].stack:
            return capture.process_exception(exc_info, logger=logger, log_message=log_message)
        if last_logged != [message := described[0].message]:
            last_logged[0] = message
            logger.error(message)
        return described[0]

    return type(capture.__name__, (capture,), {"process_exception": staticmethod(process_exception)})


def _allowing_no_partitions(preview: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """The backfill dialog asks before any partition is chosen, and Dagster answers that with an error 500."""
    return lambda info, parameters: preview(info, parameters) if parameters.get("partitionNames") else []


def _following_the_plan(resolver: Any) -> type:
    """Dagster calls every partitioned asset synced, and judges a partition by the times of its parents' events."""
    from dagster._core.definitions.data_version import NULL_DATA_VERSION, StaleCause, StaleCauseCategory, StaleStatus
    from dagster._core.definitions.events import AssetKeyPartitionKey

    class PlannedStaleness(resolver):  # type: ignore[misc]
        def __init__(self, instance: dg.DagsterInstance, *arguments: Any, **options: Any) -> None:
            super().__init__(instance, *arguments, **options)
            self.reasons_of = cache(lambda key: read_reasons(instance, key))

        def get_status(self, key: dg.AssetKey, partition_key: str | None = None) -> Any:
            if self.reasons_of(key) is None:
                return super().get_status(key, partition_key)
            if partition_key and self.get_current_data_version(key, partition_key) == NULL_DATA_VERSION:
                return StaleStatus.MISSING
            return StaleStatus.STALE if self.get_stale_root_causes(key, partition_key) else StaleStatus.FRESH

        def get_stale_root_causes(self, key: dg.AssetKey, partition_key: str | None = None) -> Any:
            if (reasons := self.reasons_of(key)) is None:
                return super().get_stale_root_causes(key, partition_key)
            subject = AssetKeyPartitionKey(key, partition_key)
            return [StaleCause(subject, StaleCauseCategory.DATA, why) for why in _whys(reasons, partition_key)]

    return PlannedStaleness


def _whys(reasons: Sequence[Reason], partition: str | None) -> list[str]:
    if partition:
        return [reason.why for reason in reasons if partition in reason.partitions]
    return [f"{reason.why} ({reason.subjects})" if reason.subjects else reason.why for reason in reasons]
