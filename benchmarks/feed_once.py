"""Run by bench_feed.py, in this checkout and in the baseline's: make features, and print what each slide took.

python feed_once.py STUDY CORES idle|real
"""

import json
import os
import sys
import time
from collections import defaultdict
from importlib import import_module
from pathlib import Path

import psutil

study, cores, encoder = sys.argv[1:]
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(cores)])
is_baseline = (Path(import_module("wsi_assets").__file__).parent / "execution").exists()
workers, plans, loading, weights = (
    import_module(f"wsi_assets.{name}")
    for name in (
        ("execution.performing", "plan.study", "encoders.loading", "encoders.weights")
        if is_baseline
        else ("engine.workers", "pipeline.plan.study", "encoders.running", "encoders.weights")
    )
)


class Idle:
    """An encoder that does nothing. Its features are a grid of the patch's own pixels, so that they can be compared."""

    runtime, dtype, batch_size = "idle cpu float32", "float32", 1

    def __init__(self, spec, local_weights, *, cores, **_):
        self.blueprint, _ = weights.resolve(spec, local_weights)
        self.streams, self.doubts, self.is_fast = cores, {}, spec.precision == "fast"

    def __call__(self, pixels):
        return pixels[:, ::15, ::15].reshape(len(pixels), -1).astype("float32")


def cpu_seconds():
    own = psutil.Process()
    return sum(sum(one.cpu_times()[:2]) for one in (own, *own.children()))


if encoder == "idle":
    loading.load_encoder = Idle
slides = defaultdict(lambda: {"seconds": 0, "cpu_seconds": 0})
for task in plans.Plan.of(Path(study)).tasks:
    started, cpu_started = time.perf_counter(), cpu_seconds()
    workers.perform(task)
    seconds, own = time.perf_counter() - started, slides[task.subject]
    own["seconds"] += seconds
    own["cpu_seconds"] += cpu_seconds() - cpu_started
    if task.stage.name == "features":
        own |= {"encoding_seconds": seconds, "patches": task.output.summary().patches, "path": str(task.output.path)}
print(json.dumps(slides))
