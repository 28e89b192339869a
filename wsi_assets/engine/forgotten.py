"""Recognise the patients who have withdrawn, so that they are not read again, without keeping their ids.

Each has one receipt in the audit log, with keyed hashes of their id, slides' names and files. The key is in the
receipt, and is no secret of the user's, since whoever runs the study must leave them out.
"""

import hmac
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, Self

from wsi_assets.cohorts.spellings import patient_of, plain
from wsi_assets.drafts import Json
from wsi_assets.engine.records import Record
from wsi_assets.slides.files import without_suffix

FORGET = "forget"
Kind = Literal["patient", "slide", "file"]


class Forgotten:
    def __init__(self, receipts: Iterable[Json]) -> None:
        self.receipts = list(receipts)
        self.key: str = self.receipts[0]["key"] if self.receipts else secrets.token_hex(16)
        self._hashes = {one for receipt in self.receipts for one in receipt["hashes"]}

    @classmethod
    def of(cls, store: Path) -> Self:
        return cls(entry for entry in Record(store, "audit").entries() if entry["action"] == FORGET)

    def has(self, kind: Kind, text: str | None) -> bool:
        return bool(self._hashes and text and self.hashed(kind, text) in self._hashes)

    def names(self, id_: str) -> bool:
        """Tell whether it is one of them, or one of their slides."""
        return self.has("patient", id_) or self.has("slide", without_suffix(id_))

    def hashed(self, kind: Kind, text: str) -> str:
        spelling = plain(patient_of(text) if kind == "patient" else text)
        return hmac.digest(self.key.encode(), f"{kind} {spelling}".encode(errors="replace"), "sha256")[:16].hex()

    def trained(self, model: str | None) -> bool:
        """Tell whether the model of this identity trained on any of them."""
        return any(model in receipt["models"] for receipt in self.receipts)
