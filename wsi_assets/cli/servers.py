"""`wsi-assets view` and `ui`."""

import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from wsi_assets.access import HOST, address, listening
from wsi_assets.cli.printing import say
from wsi_assets.errors import StudyError
from wsi_assets.operations.opening import open_live_study, open_valid_study
from wsi_assets.serving.live_study import note_valid

_USUAL_PORT = 3001
_RECORDING_S = 15


def start_beside(study_folder: Path, port: int | None, *, taken: int) -> int:
    """Start it as a child that ends with this process, and return its port. `taken` is about to be Dagster's."""
    with listening(taken), listening(port, option="--viewer-port") if port else _usual_or_free() as listener:
        arguments = map(str, (study_folder, listener.fileno(), os.getpid()))
        subprocess.Popen(
            [sys.executable, "-P", "-m", "wsi_assets.viewer.server", *arguments], pass_fds=[listener.fileno()]
        )
        return int(listener.getsockname()[1])


def _usual_or_free() -> socket.socket:
    with suppress(StudyError):
        return listening(_USUAL_PORT)
    return listening(0)


def serve_viewer(path: Path, port: int) -> None:
    from wsi_assets.viewer.server import serve  # `ui` has it in another process.

    folder = open_live_study(path).settings.folder
    with listening(port) as listener:
        say("The viewer is at this address. Whoever has it can see the slides and review them. Ctrl-C stops it.")
        print(address(folder, port), flush=True)
        serve(folder, listener)


def serve_ui(path: Path, port: int, viewer_port: int | None) -> None:
    from wsi_assets.defs.instance import home_of, open_instance, record_in_own_instance  # Dagster is slow to import.
    from wsi_assets.defs.ui import serve

    plan = open_live_study(path).plan
    listening(port).close()  # These fail now, in plain words, on what would fail in Dagster's log.
    with open_instance(plan.study), suppress(StudyError):  # The page shows what is wrong with the study.
        study = open_valid_study(path, only_looking=True)
        note_valid(study.settings)
        record_in_own_instance(study, within_s=_RECORDING_S)
    viewer_port = start_beside(plan.study.folder, viewer_port, taken=port)
    say("Dagster will be at this address in a few seconds. Whoever has it can launch runs. Ctrl-C stops it.")
    print(address(plan.study.folder, port), flush=True)
    say(f"Once you have opened it, the slide viewer is at http://{HOST}:{viewer_port}.")
    serve(plan.study.folder, home_of(plan.study), port, viewer_port)
