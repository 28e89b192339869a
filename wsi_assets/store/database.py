"""Write `results.duckdb` aside and rename it into place, so that readers and writers never meet."""

import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb
import polars as pl

from wsi_assets.digests import digest
from wsi_assets.drafts import put_in_place
from wsi_assets.errors import WsiAssetsError
from wsi_assets.shipped import SQL_SCHEMA
from wsi_assets.store.layout import DATABASE
from wsi_assets.store.tables import Row

Tables = Mapping[str, Sequence[pl.LazyFrame]]
"""The pieces of each table. A piece may leave columns out."""

_OLDEST_CLIENT = "v1.0.0"


def write_database(study_folder: Path, tables: Tables) -> None:
    with _replacing(study_folder) as draft:
        try:
            with duckdb.connect(draft, config={"storage_compatibility_version": _OLDEST_CLIENT}) as database:
                database.begin()
                for script in schema_scripts():
                    database.execute(script)
                database.execute("COMMENT ON TABLE slides IS '" + digest(schema_scripts()) + "'")
                _fill(database, tables, draft.parent)
                database.commit()
                database.checkpoint()  # Closing would too, but on a full disk it says nothing and leaves no tables.
        except (duckdb.IOException, duckdb.TransactionException, duckdb.FatalException) as error:
            raise WsiAssetsError(f"Cannot write {DATABASE}: {error}") from None


def replace_tables(study_folder: Path, tables: Tables, *, only_where: Mapping[str, str]) -> bool:
    """Refill some tables, or the rows that meet a condition. Return False if there is no sound database to keep."""
    try:
        with (
            _replacing(study_folder) as draft,
            duckdb.connect(shutil.copyfile(study_folder / DATABASE, draft)) as database,
        ):
            comments = database.sql("SELECT comment FROM duckdb_tables() WHERE table_name = 'slides'").fetchall()
            if comments != [(digest(schema_scripts()),)]:
                raise LookupError
            for name in tables:
                database.execute(f"DELETE FROM {name} WHERE {only_where.get(name, 'true')}")
            _fill(database, tables, draft.parent)
            database.checkpoint()
    except (FileNotFoundError, LookupError, duckdb.Error):
        return False
    return True


def schema_scripts() -> list[str]:
    return [script.read_text(encoding="utf-8") for script in sorted(SQL_SCHEMA.glob("*.sql"))]


@cache
def table_columns() -> dict[str, dict[str, str]]:
    """Return the type of each column of each table and view."""
    with duckdb.connect() as database:
        database.execute("\n".join(schema_scripts()))
        listed = "SELECT table_name, column_name, data_type FROM information_schema.columns ORDER BY ordinal_position"
        columns: dict[str, dict[str, str]] = defaultdict(dict)
        for table, column, kind in database.sql(listed).fetchall():
            columns[table][column] = kind
    return dict(columns)


def frame(rows: Iterable[Row]) -> pl.LazyFrame:
    return pl.LazyFrame(list(rows), infer_schema_length=None)


def timestamp(text: str) -> datetime:
    """Return UTC with no zone attached, which DuckDB would convert to local time."""
    return datetime.fromisoformat(text).astimezone(UTC).replace(tzinfo=None)


def _fill(database: duckdb.DuckDBPyConnection, tables: Tables, scratch: Path) -> None:
    for name, pieces in tables.items():
        if pieces and not (table := pl.concat(pieces, how="diagonal_relaxed").collect()).is_empty():
            table.write_parquet(rows := scratch / f"{name}.parquet", compression="lz4")
            database.execute(f"INSERT INTO {name} BY NAME FROM read_parquet(?)", [str(rows)])


@contextmanager
def _replacing(study_folder: Path) -> Iterator[Path]:
    target = study_folder / DATABASE
    for abandoned in study_folder.glob(".publishing-*"):  # Publishers take turns, so these were killed.
        shutil.rmtree(abandoned, ignore_errors=True)
    with TemporaryDirectory(prefix=".publishing-", dir=study_folder) as scratch:
        shutil.copymode(study_folder, scratch)  # After a kill, the rest of the group must be able to remove it.
        yield (draft := Path(scratch, DATABASE))
        # An analyst who wrote to the old file left a log that does not fit the new one.
        target.with_suffix(".duckdb.wal").unlink(missing_ok=True)
        put_in_place(draft, target)
