"""The process that evaluates conditions: a line of JSON in, a line of JSON out.

Inside one call of `repeat` or `range`, DuckDB heeds neither `interrupt` nor `memory_limit`. Only a process can be
stopped there.
"""

import json
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import duckdb
import psutil

_CLOCK_WORDS = {"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"}
"""These parse as columns, and are the clock unless the sheet has such a column."""
_PURE_TABLES = {"generate_series", "json_each", "json_tree", "range", "repeat", "unnest"}
"""The catalogue gives table functions no stability. The others read DuckDB's state, or run SQL held in text."""
# The catalogue's exceptions: these depend on the time zone at most, which is fixed; and that one draws a sample.
_STEADY, _UNSTEADY = {"error", "make_timestamptz", "timezone"}, {"reservoir_quantile"}
MOST_SECONDS = 2
"""Of processor time, so that a busy machine refuses nothing that an idle one accepts."""
MOST_GB = 1
TOO_COSTLY = 75
"""The exit code when a condition passes either limit."""
_LOOK_EVERY_S = 0.02


class Repeatability:
    def __init__(self, database: duckdb.DuckDBPyConnection) -> None:
        self._database = database
        self._macros: dict[str, list[str]] = defaultdict(list)
        stabilities = defaultdict(set)
        catalogue = "SELECT function_name, function_type, stability, macro_definition FROM duckdb_functions()"
        for name, kind, stability, definition in database.execute(catalogue).fetchall():
            if kind == "macro":
                self._macros[name].append(definition)
            elif stability:
                stabilities[name].add(stability)
        # One consistent overload clears a name: `+` and `year` have others only for the time zone's sake.
        self._unsteady = {name for name, found in stabilities.items() if "CONSISTENT" not in found} - _STEADY
        self._unsteady |= _UNSTEADY
        self._views = {name for (name,) in database.execute("SELECT view_name FROM duckdb_views()").fetchall()}

    def first_fault(self, condition: str, columns: Collection[str]) -> str | None:
        """Name the first part that is not repeatable. Nothing is evaluated. Raise ValueError on bad syntax."""
        return self._fault(condition, _CLOCK_WORDS - {column.lower() for column in columns}, within=frozenset())

    def _fault(self, expression: str, clock_words: set[str], within: frozenset[str]) -> str | None:
        for node in _nodes(self._parse(expression)):
            match node:
                case {"sample": {"method": _}}:
                    return "a sample"
                case {"class": "COLUMN_REF", "column_names": [*_, name]} if name.lower() in clock_words:
                    return str(name.lower())
                case {"type": "BASE_TABLE", "table_name": name} if name.lower() in self._views:
                    return str(name.lower())
                case {"type": "TABLE_FUNCTION", "function": {"function_name": name}}:
                    if name.lower() not in _PURE_TABLES:
                        return f"{name.lower()}()"
                case {"function_name": name}:
                    if (name := name.lower()) == "age" and _argument_count(node) == 1:
                        return "age() of one date, which counts from today"
                    bodies = () if name in within else self._macros.get(name, ())
                    if name in self._unsteady or any(self._fault(one, clock_words, within | {name}) for one in bodies):
                        return f"{name}()"
        return None

    def _parse(self, expression: str) -> Any:
        query = "SELECT json_serialize_sql(?, skip_null := true, skip_empty := true)"
        ((text,),) = self._database.execute(query, [f"SELECT {expression}"]).fetchall()
        if (tree := json.loads(text))["error"]:
            raise ValueError(tree["error_message"].rstrip(".") + ".")
        return tree


def _nodes(tree: Any) -> Iterator[dict[str, Any]]:
    pending = [tree]
    while pending:
        if isinstance(node := pending.pop(), dict):
            yield node
            pending.extend(node.values())
        elif isinstance(node, list):
            pending.extend(node)


def _argument_count(call: dict[str, Any]) -> int:
    """In `born.age()`, the first argument parses as a schema."""
    return len(call.get("arguments", ())) + (call.get("schema", "main").lower() not in {"main", "system"})


def serve() -> None:
    # With no temporary folder nothing spills to disk, and with one thread rows keep their order.
    with duckdb.connect(config={"enable_external_access": False, "temp_directory": "", "threads": 1}) as database:
        database.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'").fetchall()
        repeatability = Repeatability(database)
        for line in sys.stdin.buffer:
            if not line.endswith(b"\n"):  # The asker was killed.
                break
            request = json.loads(line)
            _load(database, request["columns"])
            with _limited():
                answer = _answer(database, repeatability, request["condition"])
            print(json.dumps(answer), flush=True)


def _load(database: duckdb.DuckDBPyConnection, columns: Mapping[str, tuple[str, str]]) -> None:
    """Each column is its SQL type and its cells in JSON."""
    selections = []
    for position, (column, (kind, _)) in enumerate(columns.items(), start=1):
        name = column.replace('"', '""')
        selections.append(f"""unnest(from_json(${position}, '["{kind}"]')) AS "{name}" """)
    cells = [cells for _, cells in columns.values()]
    database.execute(f"CREATE OR REPLACE TABLE sheet AS SELECT {', '.join(selections)}", cells).fetchall()


def _answer(database: duckdb.DuckDBPyConnection, repeatability: Repeatability, condition: str) -> dict[str, object]:
    try:
        sheet = database.table("sheet")
        if part := repeatability.first_fault(condition, sheet.columns):
            return {"unrepeatable": part}
        return {"slides": [slide_id for (slide_id,) in sheet.filter(condition).select("slide_id").fetchall()]}
    except (duckdb.Error, ValueError, RecursionError) as error:
        return {"error": str(error).partition("\n")[0]}


@contextmanager
def _limited() -> Iterator[None]:
    process, done = psutil.Process(), threading.Event()
    deadline_s, ceiling_bytes = time.process_time() + MOST_SECONDS, process.memory_info().rss + MOST_GB * 10**9

    def watch() -> None:
        while not done.wait(_LOOK_EVERY_S):
            if time.process_time() > deadline_s or process.memory_info().rss > ceiling_bytes:
                os._exit(TOO_COSTLY)

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


if __name__ == "__main__":
    with suppress(BrokenPipeError):
        serve()
