"""An epoch of the batched recipe against the paper's, on synthetic bags of 10,000 x 1,024 and in 3 GB of memory.

A patch is its tissue type's centre, plus its slide's own look, plus noise. Each slide mixes 16 types in its own shares.
In a positive slide, a run of 1% of the patches is of one more type, which is no farther from the rest than any other.
"""

import argparse
import os
import resource
import shutil
import time
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import h5py
import numpy as np
import psutil
import torch
from common import WORK
from sklearn.metrics import roc_auc_score

from wsi_assets import machine
from wsi_assets.engine.workers import Workers
from wsi_assets.models.catalog import MODELS
from wsi_assets.pipeline.experiment.scope import LabelledBag
from wsi_assets.pipeline.shared.fold_training import FoldTraining
from wsi_assets.recipes import ModelRecipe

TRAIN, VAL, TEST = 300, 38, 100
"""A fold validates on an eighth as many as it trains on. Test bags are never stored."""
PATCHES, WIDTH, FOCUS, TYPES = 10_000, 1024, 100, 16
TYPE_SPREAD, LOOK_SPREAD = 0.5, 0.25
"""In each feature, against noise of 1."""
MEMORY_BYTES = 3 * 10**9
CLASSES = ("clear", "focus")
FOLDER = WORK / "big_bags"


def draw_bag(seed, number):
    """Odd numbers have the focus."""
    centres = np.random.default_rng(seed).normal(0, TYPE_SPREAD, (TYPES + 1, WIDTH))
    rng = np.random.default_rng([seed, 1, number])
    types = np.sort(rng.choice(TYPES, PATCHES, p=rng.dirichlet(np.ones(TYPES))))
    types[rng.integers(PATCHES - FOCUS) :][: FOCUS * (number % 2)] = TYPES
    on_slide = torch.from_numpy(centres + rng.normal(0, LOOK_SPREAD, WIDTH)).float()
    noise = torch.randn(PATCHES, WIDTH, generator=torch.Generator().manual_seed(int(rng.integers(2**62))))
    return noise.add_(on_slide[types])


def write_bags(seed, layout):
    """Our own files are `h5`. CLAM and TRIDENT store each row as a chunk."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    paths = [FOLDER / f"{seed}_{number}.{layout.replace('chunked', 'chunked.h5')}" for number in range(TRAIN + VAL)]
    for number, path in enumerate(paths):
        if path.exists():
            continue
        features, unfinished = draw_bag(seed, number), path.with_suffix(".partial")
        if layout == "pt":
            torch.save(features, unfinished)
        else:
            with h5py.File(unfinished, "w") as file:
                file.create_dataset("features", data=features, chunks=(1, WIDTH) if layout == "chunked" else None)
        unfinished.rename(path)
    return paths


def forget(paths):
    """Take these files out of the page cache, as a container's limit on memory would."""
    for path in paths:
        with path.open("rb") as file:
            os.fdatasync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def train_fold(paths, task, training, *, cold, test_seed):
    used = psutil.Process().memory_info()  # The limit also counts what libraries have reserved and never touch.
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES + used.data - used.rss,) * 2)
    machine.memory_bytes = lambda: MEMORY_BYTES
    slides = [
        LabelledBag(path.name, CLASSES[at % 2], "train" if at < TRAIN else "val", SimpleNamespace(path=path))
        for at, path in enumerate(paths)
    ]
    recipe = ModelRecipe(
        model="clam_mb", classes=CLASSES, subtyping=task == "subtyping", training=MODELS["clam_mb"].training(training)
    )
    fold = FoldTraining(recipe=recipe, fold=0, slides=slides, cores=machine.cores())
    starts, ends = [], []

    def start_epoch():
        forget(paths if cold else [])
        starts.append(time.perf_counter())

    def end_epoch(_):
        ends.append(time.perf_counter())
        start_epoch()

    start_epoch()
    model, _ = fold.train(fold.bags("train"), seed=1, on_progress=end_epoch)
    usage, seconds = resource.getrusage(resource.RUSAGE_SELF), np.subtract(ends, starts[:-1])
    later = f", and {np.median(seconds[1:]):.1f} s after the first" if len(seconds) > 1 else ""
    print(f"{task}, {training}: {len(seconds)} epochs of {seconds.mean():.1f} s in the mean{later}.")
    print(f"  Peak memory {usage.ru_maxrss * 1024 / 1e9:.2f} GB. {usage.ru_inblock * 512 / 1e9:.1f} GB came from disk.")
    if test_seed is not None:
        numbers = np.arange(TEST) + TRAIN + VAL
        auc = roc_auc_score(numbers % 2, [model.prediction(draw_bag(test_seed, one))[1] for one in numbers])
        print(f"  AUC {auc:.3f} on {TEST} synthetic test bags.")
    return seconds


def in_new_worker(*arguments, **options):
    with closing(Workers()) as workers:
        return workers.call(partial(train_fold, *arguments, **options))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--layout", choices=["h5", "chunked", "pt"], default="h5")
    parser.add_argument("--task", choices=["subtyping", "detection"], default="subtyping")
    parser.add_argument("--cold", action="store_true", help="Read from disk in every epoch, not from the page cache.")
    parser.add_argument("--keep", action="store_true", help="Leave the 14 GB of bags for another run.")
    chosen = parser.parse_args()
    try:
        paths = write_bags(chosen.seed, chosen.layout)
        quick = in_new_worker(paths, chosen.task, {"recipe": "batched"}, cold=chosen.cold, test_seed=chosen.seed)
        slow = in_new_worker(paths, chosen.task, {"max_epochs": 1}, cold=chosen.cold, test_seed=None)
        print(f"Ratio {slow[0] / quick.mean():.1f}, counting the first pass over every bag, which standardises.")
        print(f"Ratio {slow[0] / np.median(quick[1:]):.1f} for each later epoch.")
    finally:
        if not chosen.keep:
            shutil.rmtree(FOLDER, ignore_errors=True)


if __name__ == "__main__":
    main()
