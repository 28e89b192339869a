"""Start the viewer beside Dagster."""

import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from wsi_assets.errors import StudyError
from wsi_assets.loopback import listening

_USUAL_PORT = 3001


def start_beside(study_folder: Path, port: int | None, *, taken: int) -> int:
    """Start it as a child that ends with this process, and return its port. `taken` is about to be Dagster's."""
    with listening(taken), listening(port, option="--viewer-port") if port else _usual_or_free() as listener:
        arguments = map(str, (study_folder, listener.fileno(), os.getpid()))
        subprocess.Popen([sys.executable, "-P", "-m", __package__, *arguments], pass_fds=[listener.fileno()])
        return int(listener.getsockname()[1])


def _usual_or_free() -> socket.socket:
    with suppress(StudyError):
        return listening(_USUAL_PORT)
    return listening(0)
