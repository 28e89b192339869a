"""The rows of a query or a table, each by column."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

Row = dict[str, Any]


def filled_columns(rows: Sequence[Row]) -> list[str]:
    return [column for column in rows[0] if any(row[column] is not None for row in rows)]


def fetch_rows(answer: "DuckDBPyConnection") -> list[Row]:
    columns = [column[0] for column in answer.description]
    return [dict(zip(columns, row, strict=True)) for row in answer.fetchall()]
