"""Where the benchmarks find their data and keep their work, and how they call the command."""

import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from string import Template

import numpy as np
import psutil

_READY_BATCHES = 200
BASELINE = "009a6d5"
HERE = Path(__file__).parent
WORK = Path(os.environ.get("WSI_ASSETS_BENCH_FOLDER", HERE / "work"))
DATA = Path(
    os.environ.get("WSI_ASSETS_TEST_DATA") or sys.exit("Set WSI_ASSETS_TEST_DATA. See docs/results.md.")
).resolve()
COMMAND = [sys.executable, "-m", "wsi_assets"]


def write_study(name, more=""):
    """Write `studies/<name>.toml` into the work folder, with the data's path filled in."""
    (folder := WORK / name).mkdir(parents=True, exist_ok=True)
    text = Template((HERE / "studies" / f"{name}.toml").read_text()).substitute(data=DATA.as_posix())
    (folder / "study.toml").write_text(text + more)
    return folder


def baseline_checkout():
    """Return the folder with the source of the release that speeds are compared with, for PYTHONPATH."""
    if not (folder := WORK / BASELINE).exists():
        WORK.mkdir(exist_ok=True)
        subprocess.run(["git", "archive", BASELINE, "--output", f"{folder.resolve()}.tar"], cwd=HERE.parent, check=True)
        shutil.unpack_archive(f"{folder}.tar", folder, filter="data")
    return folder.resolve()


def fresh_study(name, text):
    shutil.rmtree(folder := WORK / name, ignore_errors=True)
    folder.mkdir(parents=True)
    (folder / "study.toml").write_text(text)
    return folder


def timed(work):
    """Return the seconds that it took, and its result."""
    started, result = time.perf_counter(), work()
    return time.perf_counter() - started, result


def call(study, *arguments, quietly=False):
    sys.stdout.flush()
    subprocess.run([*COMMAND, *map(str, arguments), "--study", study], check=True, capture_output=quietly)


def watch(command):
    """Run a command. Return its seconds, and the peak of its processes' summed memory in GB."""
    started, peak = time.perf_counter(), 0
    process = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(one.memory_info().rss for one in (process, *process.children(recursive=True))))
        time.sleep(0.2)
    if process.returncode:
        sys.exit(f"{command} failed.")
    return time.perf_counter() - started, peak / 1e9


def encoder_alone():
    """Return the default encoder's patches per second, on tensors that are ready."""
    from wsi_assets import machine
    from wsi_assets.encoders.catalog import ENCODERS
    from wsi_assets.encoders.running import load_encoder

    encoder = load_encoder(ENCODERS["resnet50_a1"], None, cores=machine.cores())
    batch = np.random.default_rng(0).integers(0, 256, (encoder.batch_size, 256, 256, 3), np.uint8)
    with ThreadPoolExecutor(encoder.streams) as pool:
        list(pool.map(encoder, [batch] * encoder.streams))
        return _READY_BATCHES * len(batch) / timed(lambda: list(pool.map(encoder, [batch] * _READY_BATCHES)))[0]
