"""`wsi-assets view` and `ui`. The programs of `ui` are started again if they die, and end however it ends."""

import getpass
import json
import os
import shlex
import signal
import socket
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from typing import Any

import psutil
from filelock import FileLock, Timeout

from wsi_assets.access import HOST, address, listening
from wsi_assets.cli.printing import complain, say
from wsi_assets.drafts import scratch_folder
from wsi_assets.errors import StudyError, WsiAssetsError
from wsi_assets.operations.opening import open_live_study
from wsi_assets.study import study_folder

_USUAL_PORT = 3001
_KEEPER = "trap '' TERM HUP; read _; kill -TERM 0; sleep 3; kill -KILL 0"
"""It leads the programs' process group, and ends that group when `kill -9` closes our end of its pipe."""
_STOPPING_S, _CRASH_LOOP_S = 10, 60


def serve_viewer(path: Path, port: int) -> None:
    from wsi_assets.viewer.server import serve  # `ui` has it in another process.

    folder = open_live_study(path).settings.folder
    with listening(port) as listener:
        say("The viewer is at this address. Whoever has it can see the slides and review them. Ctrl-C stops it.")
        print(address(folder, port), flush=True)
        serve(folder, listener)


def serve_ui(path: Path, port: int, viewer_port: int | None) -> None:
    from wsi_assets.defs.instance import prepare_to_serve  # Dagster is slow to import.
    from wsi_assets.defs.ui import LOCATION, programs

    plan = open_live_study(path).plan
    folder = plan.study.folder
    try:
        only_one = FileLock(plan.store / "locks" / "ui.lock").acquire(timeout=1)
    except Timeout:
        raise StudyError(f"Another `wsi-assets ui` is serving {folder}. Use that one, or stop it first.") from None
    with only_one, _viewers_socket(viewer_port, taken=port) as listener, scratch_folder() as scratch:
        viewer_port = listener.getsockname()[1]
        parts = programs(folder, prepare_to_serve(plan.study, LOCATION), scratch, port, viewer_port)
        viewer = [sys.executable, "-P", "-m", __name__, str(folder), str(listener.fileno())]
        say("Dagster will be at this address in a few seconds. Whoever has it can launch runs. Ctrl-C stops it.")
        print(address(folder, port), flush=True)
        say(f"Once you have opened it, the slide viewer is at http://{HOST}:{viewer_port}.")
        for stop in (signal.SIGINT, signal.SIGTERM):  # A script's background job ignores SIGINT, as its children would.
            signal.signal(stop, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            supervise(parts | {"The viewer": partial(Popen, viewer, pass_fds=[listener.fileno()])})


def _viewers_socket(port: int | None, *, taken: int) -> socket.socket:
    """`taken` is about to be Dagster's. If it is not free, that fails now, in plain words."""
    with listening(taken):
        if port:
            return listening(port, option="--viewer-port")
        with suppress(StudyError):
            return listening(_USUAL_PORT)
        return listening(0)


def supervise(parts: Mapping[str, Callable[..., Popen[Any]]]) -> None:
    """Keep them running until we are interrupted, or one of them keeps dying."""
    with Popen(["sh", "-c", _KEEPER], stdin=PIPE, process_group=0) as keeper:
        try:
            running = {name: start(stdin=DEVNULL, process_group=keeper.pid) for name, start in parts.items()}
            died: dict[str, float] = {}
            while keeper.poll() is None:
                time.sleep(0.5)
                for name in [name for name, process in running.items() if process.poll() is not None]:
                    if name in died and time.monotonic() - died[name] < _CRASH_LOOP_S:
                        raise WsiAssetsError(f"{name} has ended twice within a minute. Its own messages are above.")
                    complain(f"{name} has ended with code {running[name].returncode}, and is started again.")
                    died[name], running[name] = time.monotonic(), parts[name](stdin=DEVNULL, process_group=keeper.pid)
            raise WsiAssetsError("The shell that watches over its programs was killed. Start `wsi-assets ui` again.")
        finally:
            family = [one for one in psutil.Process().children(recursive=True) if _is_led_by(one.pid, keeper.pid)]
            with suppress(ProcessLookupError):
                os.killpg(keeper.pid, signal.SIGTERM)
                psutil.wait_procs(family, _STOPPING_S)
                os.killpg(keeper.pid, signal.SIGKILL)


def _is_led_by(process: int, leader: int) -> bool:
    with suppress(ProcessLookupError):
        return process != leader and os.getpgid(process) == leader
    return False


def print_unit(path: Path, port: int, viewer_port: int | None) -> None:
    """Print the systemd unit, filled in for this study, user and installation."""
    folder = study_folder(path)
    command = [sys.executable, "-P", "-m", "wsi_assets", "ui", "--study", folder, "--port", port]
    command += ["--viewer-port", viewer_port] if viewer_port else []
    places = [name for name in ("WSI_ASSETS_CACHE", "WSI_ASSETS_SECRET_FILE") if os.environ.get(name)]
    umask = os.umask(0o077)  # It cannot be read without being set.
    os.umask(umask)
    own = {
        "RequiresMountsFor": _unit_words(folder),
        "User": getpass.getuser(),
        "UMask": f"{umask:04o}",
        "Environment": _unit_words(*(f"{name}={Path(os.environ[name]).expanduser().absolute()}" for name in places)),
        "ExecStart": _unit_words(*command).replace("$", "$$"),
    }
    for line in (Path(__file__).parent / "templates" / "wsi-assets.service").read_text().splitlines():
        key = line.partition("=")[0]
        print(f"{key}={own[key]}" if key in own else line)
    say(f"The service keeps its address out of the journal. It will be {address(folder, port)}")


def _unit_words(*words: object) -> str:
    texts = (str(word).replace("%", "%%") for word in words)
    return " ".join(text if shlex.quote(text) == text else json.dumps(text, ensure_ascii=False) for text in texts)


if __name__ == "__main__":
    from wsi_assets.viewer.server import serve

    serve(Path(sys.argv[1]), socket.socket(fileno=int(sys.argv[2])))
