"""Tell a webhook of each score. A message waits here until it is accepted, whatever the answer was."""

from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import requests
from filelock import FileLock
from pydantic_core import to_json

from wsi_assets.drafts import replace_bytes
from wsi_assets.scoring import NOTICE

_TIMEOUT_S = 5
_MOST_REFUSALS = 10
"""After so many in a row, the webhook is taken to refuse everything for now."""


class Waiting(NamedTuple):
    tried_ns: int
    key: str
    fault: str
    """What the webhook did when it was last offered. It never holds the URL, which may be a secret."""


class Outbox:
    def __init__(self, store: Path, inbox_id: str) -> None:
        self._folder = store / "outbox" / inbox_id

    def expect(self, key: str) -> None:
        """Call before the score is recorded, so that a kill just afterwards loses no message."""
        replace_bytes(self._folder / key, b"")

    def waiting(self, recorded: Container[str]) -> list[Waiting]:
        """Return the new messages, and then the others as they were last tried, so that none blocks the rest."""
        found = []
        for path in (path for path in self._folder.glob("*") if path.name in recorded):
            with suppress(FileNotFoundError):  # It has just been delivered.
                found.append(Waiting(path.stat().st_mtime_ns, path.name, path.read_text("utf-8", "replace")))
        return sorted(found, key=lambda one: (bool(one.fault), one))

    def deliver(self, url: str, recorded: Container[str], message_of: Callable[[str], Mapping[str, object]]) -> bool:
        """Offer what waits, and return whether the webhook seems to be listening."""
        refusals = 0
        with FileLock(self._folder.with_name(f"{self._folder.name}.lock")):
            for _, key, _ in self.waiting(recorded):
                try:
                    code = _post(url, message_of(key))
                except requests.RequestException as error:
                    replace_bytes(self._folder / key, f"failed ({type(error).__name__})".encode())
                    return False
                if code < 300:
                    (self._folder / key).unlink()
                    refusals = 0
                    continue
                replace_bytes(self._folder / key, f"answered {code}".encode())
                if (refusals := refusals + 1) == _MOST_REFUSALS:
                    return False
        return True


def _post(url: str, message: Mapping[str, object]) -> int:
    body = to_json({**message, "notice": NOTICE}, inf_nan_mode="null")
    headers = {"Content-Type": "application/json"}
    return requests.post(url, body, headers=headers, timeout=_TIMEOUT_S, allow_redirects=False).status_code
