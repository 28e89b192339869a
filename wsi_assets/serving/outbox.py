"""Tell a webhook of each score. What it has not accepted waits here and is offered again."""

from collections.abc import Callable, Mapping
from pathlib import Path

import requests
from filelock import FileLock

from wsi_assets.scoring import NOTICE

_TIMEOUT_S = 5
_WORTH_REPEATING = {408, 429}
Messages = Callable[[str], Mapping[str, object] | None]
"""Takes a score's key. None if it is not recorded yet."""


class Outbox:
    def __init__(self, store: Path, inbox_id: str) -> None:
        self._folder = store / "outbox" / inbox_id

    def expect(self, key: str) -> None:
        """Call before the score is recorded, so that a kill just afterwards loses no message."""
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / key).touch()

    def deliver(self, url: str, message_of: Messages) -> str | None:
        """Return what went wrong, without the URL, which may hold a secret."""
        with FileLock(self._folder.with_name(f"{self._folder.name}.lock")):
            return self._post_all(url, message_of)

    def _post_all(self, url: str, message_of: Messages) -> str | None:
        fault = None
        for waiting in sorted(self._folder.glob("*")):
            if (message := message_of(waiting.name)) is None:
                continue
            try:
                code = requests.post(
                    url, json={**message, "notice": NOTICE}, timeout=_TIMEOUT_S, allow_redirects=False
                ).status_code
            except requests.RequestException as error:
                return f"The webhook failed ({type(error).__name__}), and will be tried again."
            if code >= 500 or code in _WORTH_REPEATING:
                return f"The webhook answered {code}, and will be tried again."
            if code >= 300:
                fault = f"The webhook refused the score of {message['scan_id']} with {code}."
            waiting.unlink()
        return fault
