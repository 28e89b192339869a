"""Connect to an SFTP server as `ssh` would: with the user's keys, and only if the server's key is known."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import paramiko
from fsspec.core import url_to_fs

_TIMEOUT_S = 60


class _KnownHostsOnly(paramiko.MissingHostKeyPolicy):
    """fsspec reads no `known_hosts`, and by default accepts any server."""

    def missing_host_key(self, client: paramiko.SSHClient, hostname: str, key: paramiko.PKey) -> None:
        known = Path("~/.ssh/known_hosts").expanduser()
        if not (known.is_file() and paramiko.HostKeys(str(known)).check(hostname, key)):
            raise paramiko.SSHException(f"{known} lacks this key of {hostname}. Connect with ssh once to add it")


@contextmanager
def connected(url: str) -> Iterator[tuple[Any, str]]:
    """Each use has a connection of its own, since fsspec would keep one that has been cut."""
    files, path = url_to_fs(url, skip_instance_cache=True, host_key_policy=_KnownHostsOnly(), timeout=_TIMEOUT_S)
    with closing(files.client):
        files.ftp.get_channel().settimeout(_TIMEOUT_S)
        yield files, path.rstrip("/")
