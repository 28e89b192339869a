"""Where the viewer and Dagster's page are served, and who may ask them: the holder of the study's token."""

import os
import re
import secrets
import socket
from pathlib import Path

from filelock import FileLock
from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from wsi_assets.digests import digest
from wsi_assets.errors import StudyError
from wsi_assets.shipped import cache_folder

HOST = "127.0.0.1"
_TOKEN_BYTES = 24
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")
"""With any port, since an SSH tunnel may have another at its near end."""
_POLICY = "Content-Security-Policy"
_HEADERS = {
    _POLICY: "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",  # Slides and labels stay off the reviewer's disk.
}


def listening(port: int, *, option: str = "--port") -> socket.socket:
    """Port 0 is any free one."""
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        raise StudyError(f"Port {port} cannot be used: {error.strerror}. Choose another with {option}.") from None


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


class Guard:
    """It stands before an app's pages and websockets alike."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token
        self._cookie = f"wsi-assets-{digest(token)[:8]}"
        """Browsers share cookies between ports, so each study's has a name of its own."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                own_policy = headers.get(_POLICY)  # Dagster's page states what it needs.
                headers.update(_HEADERS | ({_POLICY: own_policy} if own_policy else {}))
            await send(message)

        answer = self._answer(HTTPConnection(scope)) if scope["type"] != "lifespan" else None
        await (answer or self._app)(scope, receive, send_with_headers)

    def _answer(self, request: HTTPConnection) -> Response | None:
        """Return None to let the request through."""
        headers, is_page = request.headers, (request.scope.get("method"), request.scope["path"]) == ("GET", "/")
        if not _LOOPBACK.fullmatch(host := headers.get("host", "")):
            return _refusal("This server answers only as 127.0.0.1 or localhost.")
        is_foreign = headers.get("sec-fetch-site", "none") not in {"none", "same-origin"}
        if headers.get("origin", f"http://{host}") != f"http://{host}" or (is_foreign and not is_page):
            return _refusal("A page from another site may not use this server.")
        if is_page and self._is_token(request.query_params.get("token")):
            onwards = RedirectResponse("/", 303)  # The address that is bookmarked or shown holds no token.
            onwards.set_cookie(self._cookie, self._token, httponly=True, samesite="lax")
            return onwards
        offered = request.cookies.get(self._cookie), headers.get("authorization", "").removeprefix("token ")
        if not any(map(self._is_token, offered)):
            return _refusal("First open the address, with its token, that `wsi-assets view` or `ui` printed.")
        return None

    def _is_token(self, offered: str | None) -> bool:
        return secrets.compare_digest((offered or "").encode(errors="replace"), self._token.encode())


def _refusal(why: str) -> Response:
    return PlainTextResponse(why, 403)
