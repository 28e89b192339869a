"""Select a sheet's rows with a SQL condition, through DuckDB."""

import json
import os
import re
import subprocess
import sys
from functools import lru_cache

from wsi_assets.cohorts import condition_worker
from wsi_assets.cohorts.condition_worker import MOST_GB, MOST_SECONDS, TOO_COSTLY
from wsi_assets.cohorts.sheet import Sheet
from wsi_assets.errors import StudyError, WsiAssetsError

_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?")


def slides_where(sheet: Sheet, condition: str) -> frozenset[str]:
    """Return the ids of the slides that meet `condition`, which must be quick and repeatable.

    A column of plain numbers compares as numbers. Ids, and codes such as `05`, stay text.
    """
    columns = {}
    for column in sheet.columns:
        values = [row.get(column) for row in sheet.rows]
        present = [value for value in values if value is not None]
        numeric = present and not column.endswith("_id") and all(map(_NUMBER.fullmatch, present))
        columns[column] = ("DOUBLE" if numeric else "VARCHAR", json.dumps(values))
    return _evaluate(condition, tuple(columns.items()))


@lru_cache(maxsize=32)  # Each member of a sweep asks the same, and so does each plan of a process that lives long.
def _evaluate(condition: str, columns: tuple[tuple[str, tuple[str, str]], ...]) -> frozenset[str]:
    worker = subprocess.run(
        [sys.executable, "-P", "-m", condition_worker.__name__],
        input=json.dumps({"condition": condition, "columns": dict(columns)}).encode(),
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        start_new_session=True,  # Ctrl-C is for this process, which then kills the worker.
        check=False,
    )
    if worker.returncode == TOO_COSTLY:
        raise StudyError(
            f'The condition "{condition}" needs more than {MOST_SECONDS} s or {MOST_GB} GB. '
            "Simplify it, or put the choice in a column of the sheet."
        )
    if worker.returncode:
        raise WsiAssetsError(f'DuckDB ended with code {worker.returncode} on the condition "{condition}". Run again.')
    answer = json.loads(worker.stdout)
    if "unrepeatable" in answer:
        raise StudyError(
            f'The condition "{condition}" uses {answer["unrepeatable"]}, so it may select other slides each time. '
            "Write a fixed value, such as DATE '2024-01-31', or put the choice in a column of the sheet."
        )
    if "error" in answer:
        raise StudyError(
            f'The condition "{condition}" fails: {answer["error"]} '
            f"Text goes in single quotes, and the columns are {', '.join(dict(columns))}."
        )
    return frozenset(answer["slides"])
