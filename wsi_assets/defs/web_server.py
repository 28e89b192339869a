"""Serve Dagster's UI and daemon for a study."""

import os
import signal
import socket
import sys
import sysconfig
from typing import NoReturn

from wsi_assets.defs.instance import home_of, open_instance
from wsi_assets.defs.partitions import sync_partitions
from wsi_assets.errors import StudyError
from wsi_assets.plan.study import Plan
from wsi_assets.shipped import cache_folder

HOST = "127.0.0.1"


def prepare(plan: Plan, port: int) -> None:
    """Fail now, in plain words, on what would fail in Dagster's log."""
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        raise StudyError(f"Port {port} cannot be used: {error.strerror}. Choose another with --port.") from None
    with open_instance(plan.study) as instance:
        sync_partitions(plan, instance)


def serve(plan: Plan, port: int) -> NoReturn:
    """Become `dagster dev`, so that signals reach it directly."""
    home = home_of(plan.study)
    environment = os.environ | {
        "DAGSTER_HOME": str(home),
        "WSI_ASSETS_STUDY": str(plan.study.folder),
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")]),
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
    os.execve(sys.executable, [sys.executable, "-m", "dagster", "dev", *options], environment)
