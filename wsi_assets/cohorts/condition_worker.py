"""The process that evaluates conditions: a line of JSON in, a line of JSON out.

Inside one call of `repeat` or `range`, DuckDB heeds neither `interrupt` nor `memory_limit`. Only a process can be
stopped there.
"""

import json
import os
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import duckdb
import psutil

from wsi_assets.cohorts.repeatability import Repeatability

MOST_SECONDS = 2
"""Of processor time, so that a busy machine refuses nothing that an idle one accepts."""
MOST_GB = 1
TOO_COSTLY = 75
"""The exit code when a condition passes either limit."""
_LOOK_EVERY_S = 0.02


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
