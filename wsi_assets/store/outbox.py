"""Tell a webhook of each score. What it has not accepted waits here and is offered again."""

from collections.abc import Iterator
from pathlib import Path

import requests
from filelock import FileLock

from wsi_assets.scoring import NOTICE
from wsi_assets.store.artifacts import Artifact

_TIMEOUT_S = 5
_WORTH_REPEATING = {408, 429}


class Outbox:
    def __init__(self, store: Path, inbox: str) -> None:
        self._store = store
        self._folder = store / "outbox" / inbox

    def expect(self, score: Artifact) -> None:
        """Call before scoring, so that a kill just afterwards loses no message."""
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / score.key).touch()

    def deliver(self, url: str) -> str | None:
        """Return what went wrong, without the URL, which may hold a secret."""
        with FileLock(self._folder.with_name(f"{self._folder.name}.lock")):
            return self._post_all(url)

    def _post_all(self, url: str) -> str | None:
        fault = None
        for score in self._due():
            message = score.summary() | {"key": score.key, "notice": NOTICE}
            try:
                code = requests.post(url, json=message, timeout=_TIMEOUT_S, allow_redirects=False).status_code
            except requests.RequestException as error:
                return f"The webhook failed ({type(error).__name__}), and will be tried again."
            if code >= 500 or code in _WORTH_REPEATING:
                return f"The webhook answered {code}, and will be tried again."
            if code >= 300:
                fault = f"The webhook refused the score of {message['scan_id']} with {code}."
            (self._folder / score.key).unlink()
        return fault

    def _due(self) -> Iterator[Artifact]:
        scores = (Artifact(self._store, "scan_score", path.name) for path in sorted(self._folder.glob("*")))
        return (score for score in scores if score.record())
