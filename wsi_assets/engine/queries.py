"""Ask `results.duckdb` a question, or what it says of itself. Unlike writing it, this needs no polars."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import duckdb

from wsi_assets.digests import digest, stat_signature
from wsi_assets.engine.layout import DATABASE
from wsi_assets.errors import StudyError, WsiAssetsError, suggest
from wsi_assets.shipped import SQL_QUERIES, SQL_SCHEMA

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


class Answer(NamedTuple):
    columns: list[str]
    rows: list[tuple[Any, ...]]


def ready_queries() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SQL_QUERIES.glob("*.sql"))}


def open_results(study_folder: Path) -> duckdb.DuckDBPyConnection:
    if not (study_folder / DATABASE).exists():
        raise StudyError(f"{study_folder} has no results yet. Run `wsi-assets run` first.")
    path = (study_folder / DATABASE).absolute()
    # Opening the file by its name would join any connection of this process that still holds an older one.
    database = duckdb.connect(f":memory:{digest(str(path), stat_signature([path]))}")
    try:
        return database.execute(f"ATTACH IF NOT EXISTS {quoted(str(path))} AS results (READ_ONLY); USE results")
    except duckdb.Error as error:
        database.close()
        raise WsiAssetsError(f"{error}\nOpen {DATABASE} read-only elsewhere. `wsi-assets run` rebuilds it.") from None


def ask(study_folder: Path, query: str) -> Answer:
    with answering(study_folder, query) as answer:
        return Answer([], []) if answer is None else Answer(answer.columns, answer.fetchall())


@contextmanager
def answering(
    study_folder: Path, query: str, parameters: Sequence[object] = ()
) -> Iterator[duckdb.DuckDBPyRelation | None]:
    """Run SQL, or a ready query by name. The database is opened read-only."""
    if len(query.split()) == 1:
        name = query.strip().removesuffix(".sql").replace("-", "_")
        if name not in ready_queries():
            raise StudyError(f"There is no ready query '{name}'. {suggest(name, ready_queries())}")
        query = ready_queries()[name].read_text(encoding="utf-8")
    with open_results(study_folder) as database:
        try:
            yield database.sql(query, params=parameters or None)
        except duckdb.Error as error:
            if "Corrupt database" in str(error):
                raise WsiAssetsError(f"{study_folder / DATABASE} is damaged. `wsi-assets run` rebuilds it.") from None
            raise StudyError(str(error)) from None
