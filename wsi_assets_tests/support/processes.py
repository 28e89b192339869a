"""Commands in processes of their own, to be watched and killed."""

import os
import re
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx
import psutil

from wsi_assets.access import token_of
from wsi_assets_tests.support.studies import COMMAND


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_for(condition, *, seconds=240, every=0.1):
    """A costly condition is asked less often, or it would take the cores from what it waits for."""
    deadline = time.monotonic() + seconds
    while True:
        asked = time.monotonic()
        if found := condition():
            return found
        assert asked < deadline, "It did not happen in time."
        time.sleep(max(every, min(4 * (time.monotonic() - asked), 3)))


@contextmanager
def running(study, *arguments):
    """Start a command. On leaving, kill it and all that it started, without warning."""
    with (study.folder.parent / "command.log").open("a") as log:
        as_background_job = ["sh", "-c", 'trap "" INT; exec "$@"', "sh"]
        command = [*as_background_job, *COMMAND, *arguments, "--study", study.folder]
        process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            family = psutil.Process(process.pid).children(recursive=True)
            os.killpg(process.pid, signal.SIGKILL)
            for child in family:
                with suppress(psutil.NoSuchProcess):
                    child.kill()
        process.wait()


@contextmanager
def serving(study, *, stop=False):
    """Run `wsi-assets ui`, and yield a client with its token. With `stop`, it must then end when asked to."""
    port = free_port()
    headers = {"Authorization": f"token {token_of(study.folder.resolve())}"}
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, trust_env=False, timeout=600)

    def answers():
        assert process.poll() is None, (study.folder.parent / "command.log").read_text()
        with suppress(httpx.TransportError):
            return client.get("/server_info").is_success

    with client, running(study, "ui", "--port", str(port)) as process:
        wait_for(answers)
        yield client
        if stop:
            process.terminate()
            assert process.wait(90) == 0


@contextmanager
def viewing(study, port=None):
    """Run `wsi-assets view`, and yield the address that it prints, with its process."""
    port, log = port or free_port(), study.folder.parent / "command.log"
    earlier = len(log.read_text()) if log.exists() else 0

    def printed():
        assert process.poll() is None, log.read_text()
        return re.search(r"http://\S+token=\w+(?=\n)", log.read_text()[earlier:])

    with running(study, "view", "--port", str(port)) as process:
        yield wait_for(printed)[0], process
