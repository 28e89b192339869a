"""Where things are in a study's folder, and which format they are in."""

from pathlib import Path

from wsi_assets.errors import StudyError
from wsi_assets.store.ledger import read_ledger, write_ledger

STORE_FORMAT = 1
DATABASE = "results.duckdb"


def store_of(study_folder: Path) -> Path:
    """Return the study's store, after checking that this release can read it."""
    store = study_folder / "store"
    if (stored := read_ledger(store / "format.json").get("format", STORE_FORMAT)) > STORE_FORMAT:
        raise StudyError(f"{store} has format {stored}, and this release reads {STORE_FORMAT}. Upgrade wsi-assets.")
    return store


def stamp(store: Path) -> None:
    if not read_ledger(store / "format.json"):
        write_ledger(store / "format.json", {"format": STORE_FORMAT})
