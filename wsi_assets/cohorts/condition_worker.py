"""The process that evaluates one condition: JSON in, JSON out.

Inside one call of `repeat` or `range`, DuckDB heeds neither `interrupt` nor `memory_limit`. Only a process can be
stopped there.
"""

import json
import os
import sys
import threading
import time
from collections.abc import Collection, Mapping
from typing import Any

import duckdb
import psutil

MOST_SECONDS = 2
"""Of processor time, so that a busy machine refuses nothing that an idle one accepts."""
MOST_GB = 1
TOO_COSTLY = 75
"""The exit code when a condition passes either limit."""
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


def _answer(condition: str, columns: Mapping[str, tuple[str, str]]) -> dict[str, object]:
    """Each column is its SQL type and its cells in JSON."""
    # With no temporary folder nothing spills to disk, and with one thread rows keep their order.
    database = duckdb.connect(config={"enable_external_access": False, "temp_directory": "", "threads": 1})
    database.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'").fetchall()
    selections = []
    for position, (column, (kind, _)) in enumerate(columns.items(), start=1):
        name = column.replace('"', '""')
        selections.append(f"""unnest(from_json(${position}, '["{kind}"]')) AS "{name}" """)
    cells = [cells for _, cells in columns.values()]
    database.execute(f"CREATE TABLE sheet AS SELECT {', '.join(selections)}", cells).fetchall()

    threading.Thread(target=_exit_at_the_limits, daemon=True).start()
    try:
        if part := _unrepeatable_part(database, condition, columns):
            return {"unrepeatable": part}
        rows = database.table("sheet").filter(condition).select("slide_id").fetchall()
    except (duckdb.Error, ValueError, RecursionError) as error:
        return {"error": str(error).partition("\n")[0]}
    return {"slides": [slide_id for (slide_id,) in rows]}


def _exit_at_the_limits() -> None:
    process = psutil.Process()
    deadline_s, ceiling_bytes = time.process_time() + MOST_SECONDS, process.memory_info().rss + MOST_GB * 10**9
    while time.process_time() < deadline_s and process.memory_info().rss < ceiling_bytes:
        time.sleep(0.02)
    os._exit(TOO_COSTLY)


def _unrepeatable_part(database: duckdb.DuckDBPyConnection, condition: str, columns: Collection[str]) -> str | None:
    """Name a part that may give another answer next time. Nothing is evaluated."""
    functions = {name: facts for name, *facts in database.execute(_FUNCTIONS).fetchall()}
    views = {name for (name,) in database.execute("SELECT view_name FROM duckdb_views()").fetchall()}
    clock_words = _CLOCK_WORDS.difference(columns)

    def part_of(expression: str) -> str | None:
        for node in _syntax_nodes(database, expression):
            match node:
                case {"sample": {"method": _}}:
                    return "a sample"
                case {"class": "COLUMN_REF", "column_names": [*_, str(name)]} if name.lower() in clock_words:
                    return name.lower()
                case {"type": "BASE_TABLE", "table_name": str(name)} if name.lower() in views:
                    return name.lower()
                case {"type": "TABLE_FUNCTION", "function": {"function_name": name}}:
                    if name.lower() not in _PURE_TABLES:
                        return f"{name.lower()}()"
                case {"function_name": name}:
                    if name.lower() == "age" and _argument_count(node) == 1:
                        return "age() of one date, which counts from today"
                    is_volatile, macros = functions.pop(name.lower(), (False, None))  # A macro may call itself.
                    if is_volatile or any(map(part_of, macros or ())):
                        return f"{name.lower()}()"
        return None

    return part_of(condition)


def _syntax_nodes(database: duckdb.DuckDBPyConnection, expression: str) -> list[dict[str, Any]]:
    query = "SELECT json_serialize_sql(?, skip_null := true, skip_empty := true)"
    ((text,),) = database.execute(query, [f"SELECT {expression}"]).fetchall()
    nodes = []

    def keep(node: dict[str, Any]) -> dict[str, Any]:
        nodes.append(node)
        return node

    tree = json.loads(text, object_hook=keep)
    if tree["error"]:
        raise ValueError(tree["error_message"].rstrip(".") + ".")
    return nodes


def _argument_count(call: dict[str, Any]) -> int:
    """In `born.age()`, the first argument parses as a schema."""
    return len(call.get("arguments", ())) + (call.get("schema", "main").lower() not in {"main", "system"})


if __name__ == "__main__":
    json.dump(_answer(**json.load(sys.stdin)), sys.stdout)
