"""Where a study's viewer is, and starting it beside Dagster."""

import os
import secrets
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from wsi_assets.digests import digest
from wsi_assets.errors import StudyError
from wsi_assets.loopback import HOST, listening
from wsi_assets.shipped import cache_folder

_USUAL_PORT = 3001
_TOKEN_BYTES = 24


def token_of(study_folder: Path) -> str:
    """Return the study's token. It is kept in a file that only this user can read, so that links outlast a restart."""
    file = cache_folder("viewer_tokens") / f"{digest(str(study_folder))}.{os.getuid()}"
    with FileLock(f"{file}.lock"):
        file.touch(mode=0o600)
        if len(token := file.read_text(errors="replace")) != 2 * _TOKEN_BYTES:
            file.write_text(token := secrets.token_hex(_TOKEN_BYTES))
    return token


def address(study_folder: Path, port: int) -> str:
    return f"http://{HOST}:{port}/?token={token_of(study_folder)}"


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
