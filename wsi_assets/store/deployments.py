"""An experiment's model versions, and which of them scores its inboxes."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock

from wsi_assets.store.artifacts import Artifact
from wsi_assets.store.ledger import read_ledger, write_ledger


@dataclass(frozen=True)
class Version:
    number: int
    artifact: Artifact
    deployed_at: str
    current: bool


class Deployments:
    def __init__(self, store: Path, experiment: str) -> None:
        self._store = store
        self._ledger = store / "deployments" / f"{experiment}.json"

    def versions(self) -> list[Version]:
        ledger = read_ledger(self._ledger)
        return [
            Version(number, Artifact(self._store, "deployed_model", key), at, key == ledger["current"])
            for number, (key, at) in enumerate(ledger.get("versions", {}).items(), start=1)
        ]

    def current(self) -> Version | None:
        return next((version for version in self.versions() if version.current), None)

    def deploy(self, model: Artifact, *, only_first: bool = False) -> None:
        """Make `model` current. It becomes the next version, unless it has been one before."""
        with FileLock(self._ledger.with_suffix(".lock")):
            versions = read_ledger(self._ledger).get("versions", {})
            if not (only_first and versions):
                versions.setdefault(model.key, datetime.now(UTC).isoformat())
                write_ledger(self._ledger, {"current": model.key, "versions": versions})
