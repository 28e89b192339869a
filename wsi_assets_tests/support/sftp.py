"""An SFTP server on loopback, which lets one key read the local disk."""

import os
import socket
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import paramiko


class _Files(paramiko.SFTPServerInterface):
    def list_folder(self, path):
        return [paramiko.SFTPAttributes.from_stat(file.lstat(), file.name) for file in Path(path).iterdir()]

    def stat(self, path):
        return (
            paramiko.SFTPAttributes.from_stat(Path(path).stat()) if Path(path).exists() else paramiko.SFTP_NO_SUCH_FILE
        )

    def open(self, path, flags, attr):
        handle = paramiko.SFTPHandle(os.O_RDONLY)
        handle.readfile = Path(path).open("rb")  # noqa: SIM115 - The handle closes it.
        return handle


class _Gate(paramiko.ServerInterface):
    def __init__(self, key):
        self._key = key

    def check_auth_publickey(self, username, key):
        return paramiko.AUTH_SUCCESSFUL if (username, key) == ("lab", self._key) else paramiko.AUTH_FAILED

    def check_channel_request(self, kind, chanid):
        return paramiko.OPEN_SUCCEEDED


@contextmanager
def sftp_server(home):
    """Yield its URL. `home` gets the user's key, and the server's among its known hosts."""
    user_key, host_key = paramiko.ECDSAKey.generate(), paramiko.ECDSAKey.generate()

    def accept():
        with suppress(OSError):
            while True:
                connection = listener.accept()[0]
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                transport = paramiko.Transport(connection)
                transport.add_server_key(host_key)
                transport.set_subsystem_handler("sftp", paramiko.SFTPServer, _Files)
                transport.start_server(threading.Event(), _Gate(user_key))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        (home / ".ssh").mkdir(parents=True)
        user_key.write_private_key_file(home / ".ssh/id_ecdsa")
        (home / ".ssh/known_hosts").write_text(f"[127.0.0.1]:{port} {host_key.get_name()} {host_key.get_base64()}\n")
        threading.Thread(target=accept, daemon=True).start()
        try:
            yield f"sftp://lab@127.0.0.1:{port}"
        finally:
            listener.shutdown(socket.SHUT_RDWR)
