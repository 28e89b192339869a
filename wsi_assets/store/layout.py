"""Where things are in a study's folder, and which format they are in."""

import json
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from wsi_assets.drafts import replace_bytes
from wsi_assets.errors import StudyError
from wsi_assets.store.records import FORMAT_FILE, RECORDS, Record

STORE_FORMAT = 2
DATABASE = "results.duckdb"


def store_of(study_folder: Path) -> Path:
    """Return the study's store, after checking that it is not of a later release."""
    if (stored := format_of(store := study_folder / "store")) > STORE_FORMAT:
        raise StudyError(f"{store} has format {stored}, and this release reads {STORE_FORMAT}. Upgrade wsi-assets.")
    return store


def format_of(store: Path) -> int:
    """Return the store's format. If `format.json` is lost, tell it by what the store holds."""
    return _stamped_format(store) or (1 if _looks_like_format_1(store) else STORE_FORMAT)


def prepare(store: Path) -> None:
    """Make the store ready to be written to, and mend any record that has one damaged copy."""
    with FileLock(store / "locks" / "preparing.lock"):
        for name in RECORDS:
            Record(store, name).mend()
        if _stamped_format(store) is None:
            stamp(store)


def stamp(store: Path, number: int = STORE_FORMAT) -> None:
    replace_bytes(store / FORMAT_FILE, json.dumps({"format": number}).encode())


def _stamped_format(store: Path) -> int | None:
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        return int(json.loads((store / FORMAT_FILE).read_bytes())["format"])
    return None


def _looks_like_format_1(store: Path) -> bool:
    return (store / "fingerprints").exists() and not (store / "records").exists()
