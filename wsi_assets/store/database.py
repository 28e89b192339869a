"""Write `results.duckdb` aside and rename it into place, so that readers and writers never meet."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb
import polars as pl

from wsi_assets.shipped import SQL_SCHEMA
from wsi_assets.store.layout import DATABASE

Tables = Mapping[str, Sequence[pl.LazyFrame]]
"""The pieces of each table. A piece may leave columns out."""

_OLDEST_CLIENT = "v1.0.0"


def write_database(study_folder: Path, tables: Tables) -> None:
    target = study_folder / DATABASE
    with TemporaryDirectory(prefix=".publishing-", dir=study_folder) as scratch:
        draft, rows = Path(scratch, DATABASE), Path(scratch, "rows.parquet")
        with duckdb.connect(draft, config={"storage_compatibility_version": _OLDEST_CLIENT}) as database:
            database.begin()
            for script in sorted(SQL_SCHEMA.glob("*.sql")):
                database.execute(script.read_text(encoding="utf-8"))
            for name, pieces in tables.items():
                if pieces and not (table := pl.concat(pieces, how="diagonal_relaxed").collect()).is_empty():
                    table.write_parquet(rows := rows.with_stem(name), compression="lz4")
                    database.execute(f"INSERT INTO {name} BY NAME FROM read_parquet(?)", [str(rows)])
            database.commit()
        # An analyst who wrote to the old file left a log that does not fit the new one.
        target.with_suffix(".duckdb.wal").unlink(missing_ok=True)
        draft.replace(target)
