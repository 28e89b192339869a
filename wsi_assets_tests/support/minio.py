"""A real MinIO server on loopback, behind a relay that counts downloads."""

import re
import secrets
import shutil
import socket
import subprocess
import threading
from collections import Counter
from contextlib import suppress
from urllib.parse import unquote

import httpx

from wsi_assets_tests.support.processes import free_port, wait_for

_REQUEST = re.compile(rb"^(GET|HEAD) /")
_DOWNLOAD = re.compile(rb"^GET /([^ ?]+/[^ ?]+) HTTP/")


class Minio:
    """`environment` leads a client to it through the relay. `files` goes straight to it, to set things up."""

    def __init__(self, folder):
        import s3fs

        self._folder, self._port, self._process = folder, free_port(), None
        self._key, self._secret = secrets.token_hex(8), secrets.token_hex(16)
        self._relay = socket.create_server(("127.0.0.1", 0))
        self.downloads = Counter()
        self.before_download = lambda name: None
        self.is_busy = lambda request: False
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._relay.getsockname()[1]}",
            "AWS_ACCESS_KEY_ID": self._key,
            "AWS_SECRET_ACCESS_KEY": self._secret,
            "AWS_SESSION_TOKEN": "",
            "AWS_EC2_METADATA_DISABLED": "true",
            "no_proxy": "127.0.0.1",
        }
        self.environment["AWS_ENDPOINT_URL_S3"] = self.environment["AWS_ENDPOINT_URL"]
        self._address = f"http://127.0.0.1:{self._port}"
        self.files = s3fs.S3FileSystem(
            key=self._key, secret=self._secret, endpoint_url=self._address, use_listings_cache=False
        )
        threading.Thread(target=self._accept, daemon=True).start()

    def start(self):
        if self._process:
            return
        self._folder.mkdir(parents=True, exist_ok=True)
        settings = {"MINIO_ROOT_USER": self._key, "MINIO_ROOT_PASSWORD": self._secret, "HOME": str(self._folder)}
        settings |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off", "MINIO_CI_CD": "on"}
        command = [shutil.which("minio"), "server", self._folder / "data", "--address", f"127.0.0.1:{self._port}"]
        with (self._folder / "minio.log").open("a") as log:
            self._process = subprocess.Popen([*command, "--quiet"], env=settings, stdout=log, stderr=log)
        wait_for(self._is_ready)

    def stop(self):
        """Without warning."""
        if process := self._process:
            process.kill()
            process.wait()
            self._process = None

    def close(self):
        self.stop()
        self._relay.shutdown(socket.SHUT_RDWR)
        self._relay.close()

    def upload(self, folder, to):
        paths = [path for path in folder.rglob("*") if path.is_file()]
        self.files.pipe({f"{to}/{path.relative_to(folder)}": path.read_bytes() for path in paths}, batch_size=8)

    def _is_ready(self):
        assert self._process.poll() is None, (self._folder / "minio.log").read_text()
        with suppress(httpx.TransportError):
            return httpx.get(f"{self._address}/minio/health/cluster", trust_env=False).is_success

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._relay.accept()[:1], daemon=True).start()

    def _serve(self, client):
        with client, suppress(OSError), socket.create_connection(("127.0.0.1", self._port)) as server:
            threading.Thread(target=self._pass_on, args=(server, client), daemon=True).start()
            self._pass_on(client, server)

    def _pass_on(self, source, target):
        with suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 20):
                if _REQUEST.match(data) and self.is_busy(data):
                    source.sendall(b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\n\r\n")
                    continue
                if asked := _DOWNLOAD.match(data):
                    self.before_download(name := unquote(asked[1].decode()))
                    self.downloads[name] += 1
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
