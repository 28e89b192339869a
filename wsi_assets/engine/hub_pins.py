"""Which revision of each model on the hub a study uses. It is the first that it met, and the audit log holds it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from wsi_assets.drafts import Json
from wsi_assets.engine.layout import STORE_FORMAT, format_of
from wsi_assets.engine.records import FORMAT_FILE, Record, signed

_ACTION = "pin"


@dataclass(frozen=True)
class HubPins:
    store: Path

    def revision_of(self, hub_id: str) -> str | None:
        return _pinned(Record(self.store, "audit").entries(), hub_id) if self._has_records else None

    def settle(self, hub_id: str, revision: str) -> str:
        """Record it, unless another process has just recorded one. Return the one that counts."""
        if self._has_records:
            entry = {**signed(), "action": _ACTION, "subject": hub_id, "detail": revision}
            Record(self.store, "audit").extend(lambda entries: [] if _pinned(entries, hub_id) else [entry])
        return self.revision_of(hub_id) or revision

    @property
    def _has_records(self) -> bool:
        """A study that has never run, or is being migrated, has nothing yet that other weights could contradict."""
        return (self.store / FORMAT_FILE).exists() and format_of(self.store) == STORE_FORMAT


def _pinned(entries: Sequence[Json], hub_id: str) -> str | None:
    own = (one for one in entries if one["action"] == _ACTION and one["subject"].casefold() == hub_id.casefold())
    return next((str(one["detail"]) for one in own), None)
