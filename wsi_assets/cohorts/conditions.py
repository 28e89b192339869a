"""Select a sheet's rows with a SQL condition, through DuckDB."""

import atexit
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

from wsi_assets.cohorts import condition_worker
from wsi_assets.cohorts.condition_worker import MOST_GB, MOST_SECONDS, TOO_COSTLY
from wsi_assets.cohorts.sheet import Sheet
from wsi_assets.errors import StudyError, WsiAssetsError

_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?")
_turn = threading.Lock()
_workers: dict[int, subprocess.Popen[bytes]] = {}
"""By the id of the process that started each, so that a fork never talks to its parent's."""


def slides_where(sheet: Sheet, condition: str) -> set[str]:
    """Return the ids of the slides that meet `condition`, which must be quick and repeatable.

    A column of plain numbers compares as numbers. Ids, and codes such as `05`, stay text.
    """
    columns = {}
    for column in sheet.columns:
        values = [row.get(column) for row in sheet.rows]
        present = [value for value in values if value is not None]
        numeric = present and not column.endswith("_id") and all(map(_NUMBER.fullmatch, present))
        columns[column] = ("DOUBLE" if numeric else "VARCHAR", json.dumps(values))
    match _ask({"columns": columns, "condition": condition}):
        case {"slides": slides}:
            return set(slides)
        case {"unrepeatable": part}:
            raise StudyError(
                f'The condition "{condition}" uses {part}, so it may select other slides each time. '
                "Write a fixed value, such as DATE '2024-01-31', or put the choice in a column of the sheet."
            )
        case {"error": error}:
            raise StudyError(
                f'The condition "{condition}" fails: {error} '
                f"Text goes in single quotes, and the columns are {', '.join(sheet.columns)}."
            )
        case {"exit_code": code} if code != TOO_COSTLY:
            raise WsiAssetsError(f'DuckDB ended with code {code} on the condition "{condition}". Run again.')
    raise StudyError(
        f'The condition "{condition}" needs more than {MOST_SECONDS} s or {MOST_GB} GB. '
        "Simplify it, or put the choice in a column of the sheet."
    )


def _ask(request: dict[str, Any]) -> dict[str, Any]:
    with _turn:
        worker = _running_worker()
        assert worker.stdin
        assert worker.stdout
        try:
            with suppress(BrokenPipeError):
                worker.stdin.write(json.dumps(request).encode() + b"\n")
                worker.stdin.flush()
            answer = worker.stdout.readline()
            return dict(json.loads(answer)) if answer.endswith(b"\n") else {"exit_code": worker.wait()}
        except BaseException:  # After Ctrl-C, its late answer would be taken for the next condition's.
            _stop_worker()
            raise


def _running_worker() -> subprocess.Popen[bytes]:
    """Return this process's worker. One serves every condition, since starting it costs far more than an answer."""
    if (worker := _workers.get(os.getpid())) is None or worker.poll() is not None:
        _stop_worker()
        worker = _workers[os.getpid()] = subprocess.Popen(
            [sys.executable, "-P", "-m", condition_worker.__name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,  # Ctrl-C is for this process. The worker ends with its input.
        )
    return worker


@atexit.register
def _stop_worker() -> None:
    if worker := _workers.pop(os.getpid(), None):
        with suppress(BrokenPipeError), worker:
            worker.kill()
