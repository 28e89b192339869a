"""An artefact holds its rows of each SQL table in a Parquet file of that name."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import polars as pl

Row = dict[str, Any]


def write_tables(folder: Path, tables: Mapping[str, Sequence[Row]]) -> None:
    for name, rows in tables.items():
        if rows:
            pl.DataFrame(rows, infer_schema_length=None).write_parquet(folder / f"{name}.parquet")
