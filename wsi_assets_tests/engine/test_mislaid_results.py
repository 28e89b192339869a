import asyncio
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
from distributed.cfexecutor import _cascade_future

from wsi_assets.engine.cluster import was_mislaid


def error_of_a_task():
    try:
        int("not a number")
    except ValueError as error:
        return ValueError, error, error.__traceback__


@pytest.mark.parametrize(
    ("status", "result", "is_mislaid"),
    [("lost", (1, None), True), ("finished", (1, None), False), ("error", error_of_a_task(), False)],
)
def test_a_result_whose_worker_died_meanwhile_is_told_from_a_tasks_own_error(status, result, is_mislaid):
    """The race is too brief to stage on a cluster, so Dask's own executor is handed its outcome."""

    async def pass_on():
        await _cascade_future(SimpleNamespace(status=status, _result=lambda **_: asyncio.sleep(0, result)), ours)

    ours = Future()
    asyncio.run(pass_on())
    assert was_mislaid(ours) == is_mislaid
