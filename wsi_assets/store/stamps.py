"""What `results.duckdb` says of itself. This is apart from writing it, so that a query starts without polars."""

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import duckdb

from wsi_assets.digests import digest, stat_signature
from wsi_assets.errors import StudyError
from wsi_assets.shipped import SQL_SCHEMA
from wsi_assets.store.layout import DATABASE

Stamps = Mapping[str, str]
"""What the database was written from. Each is its table's comment, and so changes at the same moment as the rows."""


def read_stamps(study_folder: Path) -> Stamps:
    """Return a text for every table, or nothing if the database is absent or cannot be read."""
    with suppress(FileNotFoundError, duckdb.Error):
        return _stamps(study_folder / DATABASE, stat_signature([study_folder / DATABASE]))
    return {}


def is_of_another_release(study_folder: Path) -> bool:
    stamps = read_stamps(study_folder)
    return "slides" in stamps and (stamps["slides"] != digest(schema_scripts()) or not stamps.get("audit_log"))


def require_own_database(study_folder: Path) -> None:
    if (tables := read_stamps(study_folder)) and not {"slides", "artifacts"} <= tables.keys():
        raise StudyError(f"The results would replace {study_folder / DATABASE}, which is not ours. Move it.")


def schema_scripts() -> list[str]:
    return [script.read_text(encoding="utf-8") for script in sorted(SQL_SCHEMA.glob("*.sql"))]


def quoted(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


@lru_cache(maxsize=1)
def _stamps(path: Path, _stat: str) -> Stamps:
    with duckdb.connect() as database:  # Opening the file itself would join a reader that holds an older one.
        database.execute(f"ATTACH {quoted(str(path))} AS results (READ_ONLY)")
        return dict(database.sql("SELECT table_name, coalesce(comment, '') FROM duckdb_tables()").fetchall())
