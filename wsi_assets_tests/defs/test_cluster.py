"""Against a real `dask scheduler` and two `dask worker` processes, on loopback."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import Mock

import pytest

from wsi_assets_tests.support.processes import free_port, wait_for
from wsi_assets_tests.support.studies import make_bag_study

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The first test kills a worker, and a later one the scheduler."""
    tmp_path = tmp_path_factory.mktemp("cluster")
    address = f"tcp://127.0.0.1:{(port := free_port())}"
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with ExitStack() as stack, (tmp_path / "dask.log").open("w") as log:

        def start(*arguments):
            process = subprocess.Popen([sys.executable, "-m", "dask", *arguments, *local], stderr=log, cwd=tmp_path)
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        scheduler = start("scheduler", "--port", str(port))
        workers = [start("worker", address, "--nthreads", "1", "--no-nanny") for _ in range(2)]
        with distributed.Client(address, timeout=60) as client:
            client.wait_for_workers(2)
            yield address, scheduler, workers, client


def test_a_cluster_that_loses_a_worker_gives_the_local_results(cluster, finished_slide_study, new_slide_study):
    address, _, workers, client = cluster
    study = new_slide_study
    study.append(f'[compute]\nscheduler = "{address}"\n')

    def kill_a_worker_while_both_encode():
        wait_for(lambda: study.stored("patch_bag") and study.stored("cohort_manifest"))
        wait_for(lambda: len([path for path in study.folder.glob("store/drafts/*") if path.is_dir()]) == 2)
        workers[0].kill()

    def count_loads(dask_worker):
        from wsi_assets.encoders import running

        dask_worker.loads = running.load_encoder = Mock(wraps=running.load_encoder)

    client.run(count_loads)
    with ThreadPoolExecutor(1) as pool:
        killed = pool.submit(kill_a_worker_while_both_encode)
        study("run")
        killed.result()
    assert list(client.run(lambda dask_worker: dask_worker.loads.call_count).values()) == [1]
    for query in ("FROM probabilities ORDER BY ALL", "SELECT slide_id, status, patches FROM slides ORDER BY ALL"):
        assert study.sql(query) == finished_slide_study.sql(query)


def test_local_workers_side_by_side_give_the_same_results_too(finished_slide_study, slide_study, monkeypatch):
    monkeypatch.setattr("wsi_assets.machine.cores", lambda: 2)
    shutil.rmtree(slide_study / "store/fold_checkpoint")
    slide_study("run")
    weights = (
        sorted(map(Path.read_bytes, one.folder.glob("store/fold_checkpoint/*/*/*.safetensors")))
        for one in (slide_study, finished_slide_study)
    )
    assert next(weights) == next(weights) != []


def test_a_scheduler_that_dies_ends_the_run_with_a_message(cluster, tmp_path):
    address, scheduler, _, client = cluster
    study = make_bag_study(tmp_path / "study", patients=12)
    study.append(f'[compute]\nscheduler = "{address}"\n')
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: wait_for(lambda: any(client.processing().values())) and scheduler.kill())
        assert f"No Dask scheduler answers at {address}" in study("run", code=1).err


def test_a_finished_study_needs_no_scheduler(bag_study):
    bag_study.append(f'[compute]\nscheduler = "tcp://127.0.0.1:{free_port()}"\n')
    assert "Nothing to do" in bag_study("run").err
