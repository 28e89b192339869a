"""Write `results.duckdb` aside and rename it into place, so that readers and writers never meet."""

import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import duckdb
import polars as pl

from wsi_assets.digests import digest
from wsi_assets.drafts import put_in_place, read_cache, removed_afterwards, write_cache
from wsi_assets.engine.layout import DATABASE
from wsi_assets.engine.queries import (
    Stamps,
    is_of_another_release,
    quoted,
    read_stamps,
    require_own_database,
    schema_scripts,
)
from wsi_assets.errors import WsiAssetsError
from wsi_assets.shipped import cache_folder

Row = dict[str, Any]
Tables = Mapping[str, Sequence[pl.LazyFrame]]
"""The pieces of each table. A piece may leave columns out."""
_OLDEST_CLIENT = "v1.0.0"


def write_tables(folder: Path, tables: Mapping[str, Sequence[Row]]) -> None:
    for name, rows in tables.items():
        if rows:
            pl.DataFrame(rows, infer_schema_length=None).write_parquet(folder / f"{name}.parquet")


def write_database(study_folder: Path, tables: Tables, stamps: Stamps) -> None:
    with _replacing(study_folder) as draft:
        try:
            with _created(draft) as database:
                _fill(database, tables, stamps, draft.parent)
        except (duckdb.IOException, duckdb.TransactionException, duckdb.FatalException) as error:
            raise WsiAssetsError(f"Cannot write {DATABASE}: {error}") from None


def replace_tables(study_folder: Path, tables: Tables, stamps: Stamps, *, only_where: Mapping[str, str]) -> bool:
    """Refill some tables, or the rows that meet a condition. Return False if there is no sound database to keep."""
    if not read_stamps(study_folder):
        return False
    try:
        with _replacing(study_folder) as draft:
            if is_of_another_release(study_folder):
                _carry_over(study_folder / DATABASE, draft)
            else:
                shutil.copyfile(study_folder / DATABASE, draft)
            with duckdb.connect(draft) as database:
                database.begin()
                for name in tables:
                    database.execute(f"DELETE FROM {name} WHERE {only_where.get(name, 'true')}")
                _fill(database, tables, stamps, draft.parent)
    except (FileNotFoundError, duckdb.Error):
        return False
    return True


@cache
def table_columns() -> dict[str, dict[str, str]]:
    """Return the type of each column of each table and view. It is kept, since DuckDB is slow to bind the views."""
    name = digest(schema_scripts(), duckdb.__version__)
    with suppress(OSError):  # A full or read-only cache only costs time.
        if cached := read_cache(cache_folder("tables") / name):
            return cached
    with duckdb.connect() as database:
        database.execute("\n".join(schema_scripts()))
        listed = "SELECT table_name, column_name, data_type FROM information_schema.columns ORDER BY ordinal_position"
        columns: dict[str, dict[str, str]] = defaultdict(dict)
        for table, column, kind in database.sql(listed).fetchall():
            columns[table][column] = kind
    with suppress(OSError):
        write_cache(cache_folder("tables") / name, columns, flush=False)
    return dict(columns)


def frame(rows: Iterable[Row]) -> pl.LazyFrame:
    return pl.LazyFrame(list(rows), infer_schema_length=None)


def timestamp(text: str) -> datetime:
    """Return UTC with no zone attached, which DuckDB would convert to local time."""
    return datetime.fromisoformat(text).astimezone(UTC).replace(tzinfo=None)


def _created(path: Path) -> duckdb.DuckDBPyConnection:
    """Return a connection to new, empty tables, within a transaction."""
    database = duckdb.connect(path, config={"storage_compatibility_version": _OLDEST_CLIENT}).begin()
    for script in schema_scripts():
        database.execute(script)
    return database.execute(f"COMMENT ON TABLE slides IS '{digest(schema_scripts())}'")


def _carry_over(old: Path, draft: Path) -> None:
    """Put another release's rows into today's tables. Its results are stale, so only a run could write them anew."""
    with _created(draft) as database:
        views = _views(database)
        database.commit().execute(f"ATTACH {quoted(str(old))} AS old (READ_ONLY)")
        # slide_predictions was a view then too, but of tables that are views now.
        listed = """SELECT table_name, list(column_name) FROM duckdb_columns() WHERE database_name = 'old'
            AND (table_oid IN (SELECT table_oid FROM duckdb_tables()) OR table_name = 'slide_predictions') GROUP BY 1"""
        for table, columns in database.sql(listed).fetchall():
            if table in views:
                _make_table(database, table)
            if shared := ", ".join(f'"{name}"' for name in columns if name in table_columns().get(table, ())):
                with suppress(duckdb.ConstraintException):  # It needs a new column, and waits for the run.
                    database.execute(f"INSERT INTO {table} BY NAME SELECT {shared} FROM old.{table}")
        database.checkpoint()


def _views(database: duckdb.DuckDBPyConnection) -> set[str]:
    return {name for (name,) in database.sql("SELECT view_name FROM duckdb_views() WHERE NOT internal").fetchall()}


def _make_table(database: duckdb.DuckDBPyConnection, view: str) -> None:
    """Let a view take rows from a release in which it was a table. It keeps those that it has."""
    database.execute(f"CREATE TABLE _rows AS FROM {view}; DROP VIEW {view}; ALTER TABLE _rows RENAME TO {view}")


def _fill(database: duckdb.DuckDBPyConnection, tables: Tables, stamps: Stamps, scratch: Path) -> None:
    views, padded = _views(database), []
    for name in sorted(tables, key=views.__contains__):  # The tables first, since the views rest on them.
        if name in views:
            _make_table(database, name)
        table = pl.concat(tables[name], how="diagonal_relaxed").collect() if tables[name] else pl.DataFrame()
        if not table.is_empty():
            rows = scratch / f"{name}.parquet"
            table.write_parquet(rows, compression="lz4")
            database.execute(f"INSERT INTO {name} BY NAME FROM read_parquet(?)", [str(rows)])
            padded += [name] if _pad_lists(database, name) else []
    for name, stamp in stamps.items():
        database.execute(f"COMMENT ON TABLE {name} IS {quoted(stamp)}")
    database.commit()
    for name in padded:
        database.execute(f"DELETE FROM {name} WHERE rowid = (SELECT max(rowid) FROM {name})")
    database.checkpoint()  # Closing would too, but on a full disk it says nothing and leaves no tables.


def _pad_lists(database: duckdb.DuckDBPyConnection, table: str) -> bool:
    """DuckDB 1.0 cannot read a column whose lists are all empty. Add a row that fills them even once deleted."""
    columns = database.table(table)
    kinds = zip(columns.columns, columns.types, strict=True)
    if lists := ", ".join(f'[NULL] AS "{name}"' for name, kind in kinds if kind.id == "list"):
        database.execute(f"INSERT INTO {table} SELECT * REPLACE ({lists}) FROM {table} LIMIT 1")
    return bool(lists)


@contextmanager
def _replacing(study_folder: Path) -> Iterator[Path]:
    require_own_database(study_folder)
    target = study_folder / DATABASE
    for abandoned in study_folder.glob(".publishing-*"):  # Publishers take turns, so these were killed.
        shutil.rmtree(abandoned, ignore_errors=True)
    with removed_afterwards(Path(mkdtemp(prefix=".publishing-", dir=study_folder))) as scratch:
        shutil.copymode(study_folder, scratch)  # After a kill, the rest of the group must be able to remove it.
        draft = scratch / DATABASE
        yield draft
        # An analyst who wrote to the old file left a log that does not fit the new one.
        target.with_suffix(".duckdb.wal").unlink(missing_ok=True)
        put_in_place(draft, target)
