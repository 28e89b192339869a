from contextlib import closing

import pytest

from wsi_assets.engine.cluster import Cluster
from wsi_assets.engine.stage import Stage
from wsi_assets.engine.task import Planner, Scope
from wsi_assets.engine.workers import Workers

distributed = pytest.importorskip("distributed")


class Counting(Stage):
    name, per, group, main_file = "counting", Scope, "cohorts", "metadata.json"

    text: str

    def make(self, draft):
        return {"number": int(self.text)}


def test_a_result_whose_worker_died_meanwhile_is_told_from_a_tasks_own_error(tmp_path, monkeypatch):
    """The race is too brief to stage with a kill, so the client hears of the loss as each result arrives."""
    gather = distributed.Client._gather

    async def gather_and_lose(client, futures, **options):
        results = await gather(client, futures, **options)
        for key in list(client.futures):
            if client.futures[key].status == "finished":
                client._handle_lost_data(key)
        return results

    monkeypatch.setattr(distributed.Client, "_gather", gather_and_lose)
    scope = Scope(planner=Planner(tmp_path, device="cpu"), cohort="main", subject="main", partition="main")
    sound, faulty = (scope.plan(Counting(text=text)).task for text in ("7", "seven"))
    local = {"n_workers": 1, "processes": False, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(**local) as dask,
        closing(Cluster(dask.scheduler_address, Workers(), "cpu")) as cluster,
    ):
        errors = dict(cluster.run([sound, faulty], on_progress=lambda _: None))
    assert (errors[sound], sound.artifact.metadata().summary) == (None, {"number": 7})
    assert "'seven'" in str(errors[faulty])
