"""Run by bench_feed.py, in this checkout and in the baseline's: make a study's features as `run` does, and time that.

    python feed_once.py STUDY CORES idle|real

The cohort `warm` goes first, and starts the workers.
"""

import json
import os
import sys
import time
from importlib import import_module
from itertools import groupby
from pathlib import Path

import psutil

STAGES = ("tissue_mask", "patch_bag", "features")
study, cores, encoder = sys.argv[1:]
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(cores)])
is_baseline = (Path(import_module("wsi_assets").__file__).parent / "execution").exists()
if is_baseline:
    workers, plans, loading = "execution.workers", "plan.study", "encoders.loading"
else:
    workers, plans, loading = "engine.workers", "pipeline.plan.study", "encoders.running"


class Idle:
    """An encoder that does nothing. Its features are a grid of the patch's own pixels, so that they can be compared."""

    runtime, dtype, batch_size = "idle cpu float32", "float32", 1

    def __init__(self, spec, local_weights, *, cores, **_):
        self.blueprint, _ = import_module("wsi_assets.encoders.weights").resolve(spec, local_weights)
        self.streams, self.doubts, self.is_fast = cores, {}, spec.precision == "fast"

    def __call__(self, pixels):
        return pixels[:, ::15, ::15].reshape(len(pixels), -1).astype("float32")


def load_only_idle_encoders():
    import_module(f"wsi_assets.{loading}").load_encoder = Idle


def cpu_seconds():
    own = psutil.Process()
    return sum(sum(one.cpu_times()[:2]) for one in (own, *own.children(recursive=True)))


def make(tasks):
    """Return the seconds of each asset. Like `run`, it ends one asset before it begins the next."""
    seconds = []
    for _, own in groupby(tasks, lambda task: task.asset):
        started = time.perf_counter()
        for _, error in pool.run(list(own), on_progress=id):
            if error:
                raise error
        seconds.append(time.perf_counter() - started)
    return seconds


pool = import_module(f"wsi_assets.{workers}").Workers()
if encoder == "idle":
    pool.call(load_only_idle_encoders)
planned = import_module(f"wsi_assets.{plans}").Plan.of(Path(study)).tasks
warm, timed = (
    [task for task in planned if task.cohort == name and task.stage.name in STAGES] for name in ("warm", "timed")
)
make(warm)
cpu_before, seconds = cpu_seconds(), make(timed)
stored = [task.output for task in timed if task.stage.name == "features"]
took = {"seconds": sum(seconds), "encoding_seconds": seconds[-1], "cpu_seconds": cpu_seconds() - cpu_before}
print(json.dumps(took | {"patches": sum(one.summary().patches for one in stored), "file": str(stored[0].path)}))
pool.close()
