"""Select a sheet's rows with a SQL condition, which DuckDB evaluates in a process of its own.

Inside one call of `repeat` or `range`, DuckDB heeds neither `interrupt` nor `memory_limit`. Only a process can be
stopped there.
"""

import json
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Mapping
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

import duckdb
import psutil

from wsi_assets.errors import StudyError, WsiAssetsError

if TYPE_CHECKING:  # The process starts sooner without it.
    from wsi_assets.cohorts.sheet import Sheet

_MOST_SECONDS, _MOST_GB = 2, 1
"""The seconds are of processor time, so that a busy machine refuses nothing that an idle one accepts."""
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?")
_OR_A_COLUMN = "or put the choice in a column of the sheet."
_CLOCK_WORDS = {"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"}
"""These parse as columns, and are the clock unless the sheet has such a column."""
_PURE_TABLES = {"generate_series", "json_each", "json_tree", "range", "repeat", "unnest"}
"""The catalogue gives table functions no stability. The others read DuckDB's state, or run SQL held in text."""
_FUNCTIONS = """
SELECT
    function_name,
    -- One consistent overload clears a name: `+` and `year` have others only for the time zone's sake.
    CASE
        WHEN function_name IN ('error', 'make_timestamptz', 'timezone') THEN false  -- The time zone is fixed.
        WHEN function_name = 'reservoir_quantile' THEN true  -- It draws a sample.
        ELSE bool_and(stability <> 'CONSISTENT')
    END,
    list(macro_definition) FILTER (function_type = 'macro')
FROM duckdb_functions() GROUP BY function_name
"""
_VIEWS = "SELECT view_name FROM duckdb_views()"
_TOO_COSTLY = 75
"""The exit code when a condition passes either limit."""


def slides_where(sheet: "Sheet", condition: str) -> frozenset[str]:
    """Return the ids of the slides that meet `condition`, which must be quick and repeatable."""
    columns = {column: [row.get(column) for row in sheet.rows] for column in sheet.columns}
    return _ask_worker(condition, json.dumps(columns))


@lru_cache(maxsize=32)  # Each member of a sweep asks the same, and so does each plan of a process that lives long.
def _ask_worker(condition: str, columns_json: str) -> frozenset[str]:
    worker = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=f"[{json.dumps(condition)}, {columns_json}, {_MOST_SECONDS}, {_MOST_GB}]".encode(),
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        start_new_session=True,  # Ctrl-C is for this process, which then kills the worker.
        check=False,
    )
    subject = f'The condition "{condition}"'
    if worker.returncode == _TOO_COSTLY:
        raise StudyError(f"{subject} needs more than {_MOST_SECONDS} s or {_MOST_GB} GB. Simplify it, {_OR_A_COLUMN}")
    if worker.returncode:
        raise WsiAssetsError(f"{subject} made DuckDB end with code {worker.returncode}. Run again.")
    answer = json.loads(worker.stdout)
    if isinstance(answer, str):
        raise StudyError(f"{subject} {answer}")
    return frozenset(answer)


def as_table(columns: Mapping[str, list[str | None]]) -> duckdb.DuckDBPyConnection:
    """Hold the cells as the table `sheet`. Plain numbers compare as numbers, but not ids or codes such as `05`."""
    # With no temporary folder nothing spills to disk, and with one thread rows keep their order.
    database = duckdb.connect(config={"enable_external_access": False, "temp_directory": "", "threads": 1})
    database.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'").fetchall()
    selections = []
    for column, cells in columns.items():
        is_numeric = any(cells) and not column.endswith("_id") and all(map(_NUMBER.fullmatch, filter(None, cells)))
        kind, name = "DOUBLE" if is_numeric else "VARCHAR", column.replace('"', '""')
        selections.append(f"""unnest(from_json(?, '["{kind}"]')) AS "{name}" """)
    as_json = list(map(json.dumps, columns.values()))
    database.execute(f"CREATE TABLE sheet AS SELECT {', '.join(selections)}", as_json).fetchall()
    return database


def slides_or_fault(database: duckdb.DuckDBPyConnection, condition: str) -> list[str] | str:
    """Nothing limits its time or its memory here."""
    columns = database.table("sheet").columns
    try:
        if part := _unrepeatable_part(database, condition, columns):
            remedy = f"Write a fixed value, such as DATE '2024-01-31', {_OR_A_COLUMN}"
            return f"uses {part}, so it may select other slides each time. {remedy}"
        return [slide_id for (slide_id,) in database.table("sheet").filter(condition).select("slide_id").fetchall()]
    except (duckdb.Error, ValueError, RecursionError) as error:
        fault = str(error).partition("\n")[0].rstrip(".")
        return f"fails: {fault}. Text goes in single quotes, and the columns are {', '.join(columns)}."


def _exit_at_the_limits(seconds: float, gigabytes: float) -> None:
    process = psutil.Process()
    deadline_s, ceiling_bytes = time.process_time() + seconds, process.memory_info().rss + gigabytes * 10**9
    while time.process_time() < deadline_s and process.memory_info().rss < ceiling_bytes:
        time.sleep(0.02)
    os._exit(_TOO_COSTLY)


def _unrepeatable_part(database: duckdb.DuckDBPyConnection, condition: str, columns: Collection[str]) -> str | None:
    """Name a part that may give another answer next time. Nothing is evaluated."""
    clock_words, followed = _CLOCK_WORDS.difference(columns), set[str]()

    def part_of(expression: str) -> str | None:
        for node in _syntax_nodes(database, expression):
            match node:
                case {"sample": {"method": _}}:
                    return "a sample"
                case {"class": "column_ref", "column_names": [*_, str(name)]} if name in clock_words:
                    return name
                case {"type": "base_table", "table_name": str(name)} if name in _catalogue(database, _VIEWS):
                    return name
                case {"type": "table_function", "function": {"function_name": name}} if name not in _PURE_TABLES:
                    return f"{name}()"
                case {"function_name": name}:
                    is_method = node.get("schema", "main") not in {"main", "system"}  # As `born.age()` parses.
                    if name == "age" and len(node.get("arguments", ())) + is_method == 1:
                        return "age() of one date, which counts from today"
                    is_volatile, macros = _catalogue(database, _FUNCTIONS).get(name, (False, None))
                    unseen = set(macros or ()) - followed  # A macro may call itself.
                    followed.update(unseen)
                    if is_volatile or any(map(part_of, unseen)):
                        return f"{name}()"
        return None

    return part_of(condition)


@cache  # Listing the functions takes longer than all the rest, and most conditions call none.
def _catalogue(database: duckdb.DuckDBPyConnection, query: str) -> dict[str, list[Any]]:
    return {name: facts for name, *facts in database.execute(query).fetchall()}


def _syntax_nodes(database: duckdb.DuckDBPyConnection, expression: str) -> list[dict[str, Any]]:
    """Return them in lower case, since SQL's names have none."""
    query = "SELECT json_serialize_sql(?, skip_null := true, skip_empty := true)"
    ((text,),) = database.execute(query, [f"SELECT {expression}"]).fetchall()
    nodes = []

    def keep(node: dict[str, Any]) -> dict[str, Any]:
        nodes.append(node)
        return node

    tree = json.loads(text.lower(), object_hook=keep)
    if tree["error"]:
        raise ValueError(tree["error_message"])
    return nodes


if __name__ == "__main__":
    asked, cells_by_column, *limits = json.load(sys.stdin)
    table = as_table(cells_by_column)
    threading.Thread(target=_exit_at_the_limits, args=limits, daemon=True).start()
    json.dump(slides_or_fault(table, asked), sys.stdout)
