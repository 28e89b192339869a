"""Small JSON files that are replaced whole."""

import json
import uuid
from pathlib import Path
from typing import Any


def read_ledger(path: Path) -> dict[str, Any]:
    """Return an empty ledger if the file is absent or damaged."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError):
        return {}


def write_ledger(path: Path, content: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        draft.write_text(json.dumps(content), encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
