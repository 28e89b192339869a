"""Against a real Slurm of one node."""

import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from wsi_assets.errors import StudyError
from wsi_assets.study.loading import load_study
from wsi_assets_tests.support.processes import wait_for
from wsi_assets_tests.support.slurm import one_node, slurm

pytest.importorskip("dask_jobqueue")
SLURM = '[compute]\nslurm = {{ interface = "lo", cores = 1, {} }}\n'


@pytest.fixture(scope="module")
def node():
    with one_node(), pytest.MonkeyPatch.context() as patch:
        patch.setattr("wsi_assets.engine.cluster._LOOK_EVERY_S", 0.5)
        yield


@pytest.fixture
def study(node, finished_slide_study, tmp_path):
    """Its features are to be made again. A shell, and Slurm's patterns for logs, would each misread its path."""
    study = finished_slide_study.copy_to(tmp_path / "a 100%j study")
    shutil.rmtree(study / "store/features")
    return study


def queue(column="%i"):
    return slurm("squeue", "--noheader", f"--format={column}")


def test_a_job_that_is_cancelled_in_mid_run_is_replaced_and_the_results_are_the_local_ones(
    study, finished_slide_study, caplog
):
    study.append(SLURM.format('partition = "work", jobs = 1, gpus = 1, memory_gb = 3, walltime = "00:20:00"'))

    def cancel_while_it_encodes():
        wait_for(lambda: study.stored("features"), every=0.01)
        ((job,), asked) = queue(), queue("%b|%C|%m|%l")
        (worker,) = (one for one in psutil.process_iter(["environ"]) if is_worker_of(job, one))
        worker.suspend()  # Or it might finish before Slurm acts.
        made = len(study.stored("features"))
        slurm("scancel", job)
        return job, asked, made

    def is_worker_of(job, process):
        return (process.info["environ"] or {}).get("SLURM_JOB_ID") == job and "python" in process.name()

    with ThreadPoolExecutor(1) as pool:
        cancelling = pool.submit(cancel_while_it_encodes)
        study("run")
        job, asked, made = cancelling.result()
    assert asked == ["gres:gpu:1|1|3G|20:00"]
    assert 0 < made < len(study.stored("features")) == len(finished_slide_study.stored("features"))
    assert f"job {job} has ended" in caplog.text
    assert "CANCELLED" in caplog.text
    assert "Work runs on" in caplog.text
    for path in finished_slide_study.stored("features"):
        made, local = (one / "store" / path / "features.h5" for one in (study, finished_slide_study))
        assert made.exists() == local.exists()
        assert not local.exists() or made.read_bytes() == local.read_bytes()
    wait_for(lambda: not queue(), seconds=30)
    assert not list(study.folder.glob("store/**/*.pem"))


def test_jobs_whose_workers_cannot_start_end_the_run_with_their_words(study, monkeypatch):
    study.append(SLURM.format("jobs = 3"))
    monkeypatch.setattr("sys.executable", "/not/on/the/node/python")
    said = study("run", code=1).err
    assert "end before their workers start" in said
    assert "/not/on/the/node/python: No such file" in said


def test_what_slurm_refuses_is_a_mistake_in_the_study(study):
    study.append(SLURM.format('partition = "absent"'))
    assert "invalid partition specified: absent" in study("run", code=2).err
    assert "invalid partition specified: absent" in study("doctor", code=2).err
    assert not queue()


def test_doctor_refuses_a_network_that_this_machine_lacks(bag_study):
    bag_study.append('[compute]\nslurm = { interface = "absent0" }\n')
    said = bag_study("doctor", code=2).err
    assert "slurm.interface is 'absent0', and this machine has no such network" in said


def test_ctrl_c_still_interrupts_once_slurm_has_been_asked(study, monkeypatch):
    study.append(SLURM.format('partition = "absent"'))
    for name in ("slurm", "runner"):  # Their import sets a handler.
        monkeypatch.delitem(sys.modules, f"dask_jobqueue.{name}")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    study("run", code=2)
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("table", "said"),
    [
        ("slurm = { job = 2 }", "Did you mean 'jobs'"),
        ("slurm = { gpus = 4 }", "raise jobs"),
        ('slurm = { walltime = "4h" }', "such as 04:00:00"),
        ('slurm = { partition = "gpu\\nrm -r ~" }', "slurm.partition is not a valid name"),
        ('slurm = { options = ["--qos=long\\nrm -r ~"] }', "one option of sbatch"),
        ('slurm = {}\ndevice = "cuda"', "Set slurm.gpus = 1"),
        ('slurm = {}\nscheduler = "tcp://127.0.0.1:8786"', "Remove one of them"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, table, said):
    (tmp_path / "study.toml").write_text(f"[compute]\n{table}\n")
    with pytest.raises(StudyError, match=said):
        load_study(tmp_path)
