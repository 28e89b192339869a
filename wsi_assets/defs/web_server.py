"""Serve Dagster's UI and daemon for a study."""

import os
import signal
import sys
import sysconfig
from contextlib import suppress
from typing import NoReturn

from wsi_assets.access import HOST, listening
from wsi_assets.defs.corrections import command_for, guarded_dev
from wsi_assets.defs.graph import assets_of
from wsi_assets.defs.instance import home_of, open_instance
from wsi_assets.defs.mirror import mirror
from wsi_assets.defs.partitions import sync_partitions
from wsi_assets.defs.viewer_link import VIEWER_PORT
from wsi_assets.errors import WsiAssetsError
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.shipped import cache_folder

_LONGEST_TICK_S = "600"
"""One look at a study of 100,000 slides takes longer than the minute that Dagster allows."""


def prepare(plan: Plan, port: int) -> None:
    """Fail now, in plain words, on what would fail in Dagster's log."""
    listening(port).close()
    with open_instance(plan.study) as instance:
        sync_partitions(plan, instance)
        with suppress(WsiAssetsError):  # The UI shows it.
            mirror(plan.study.folder, instance, assets_of(plan))


def serve(plan: Plan, port: int, viewer_port: int) -> NoReturn:
    """Become `dagster dev`, behind the study's token, so that signals reach it directly."""
    home = home_of(plan.study)
    environment = os.environ | {
        "DAGSTER_HOME": str(home),
        "WSI_ASSETS_STUDY": str(plan.study.folder),
        VIEWER_PORT: str(viewer_port),
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")]),
        "DAGSTER_SENSOR_GRPC_TIMEOUT_SECONDS": os.environ.get("DAGSTER_SENSOR_GRPC_TIMEOUT_SECONDS", _LONGEST_TICK_S),
        "PYTHONWARNINGS": "ignore:Function `dev_command` is superseded",
    }
    os.chdir(cache_folder("homes"))  # Dagster would take modules and settings from the current folder.
    options = [
        "--module-name",
        "wsi_assets.defs.location",
        "--host",
        HOST,
        "--port",
        str(port),
        "--log-level",
        "warning",
    ]
    # A script's background job ignores SIGINT, and Dagster would then ignore SIGTERM too.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.execve(sys.executable, [*command_for(guarded_dev), *options], environment)
