"""HiDisc's training, with its sampling, decoding and augmentation, against the same steps on ready tensors."""

import time
from contextlib import closing
from unittest.mock import patch

import numpy as np
from common import WORK
from glas_layouts import big_slide

from wsi_assets.encoders.catalog import EncoderSpec
from wsi_assets.encoders.network import PatchNetwork
from wsi_assets.encoders.weights import untrained
from wsi_assets.engine.workers import Workers
from wsi_assets.hidisc.training import PatchReader, Sampler, SlideEntry, pretrain
from wsi_assets.recipes import HiDiscSettings
from wsi_assets.slides.opening import open_slide
from wsi_assets.slides.patches import PatchBag

ROUNDS = 3
MANY_SLIDES = {"slides": 200, "patches": 5000, "budget_bytes": 0}
"""More slides than stay open, and every patch decoded afresh."""
FEW_PATCHES = {"slides": 16, "patches": 8, "budget_bytes": 2**30}


def compare(architecture, side_px, settings, cohort):
    path, slides = big_slide(13, 14), cohort["slides"]
    bag = PatchBag(np.random.default_rng(0).integers(200, 7000, (cohort["patches"], 2)), 256, 0.5)
    network = PatchNetwork(untrained(EncoderSpec(architecture=architecture, input_px=side_px)), None)
    sampler = Sampler([SlideEntry(str(slide // 2), len(bag)) for slide in range(slides)], settings)
    reader = PatchReader(
        lambda _: open_slide(path), [bag] * slides, size_px=side_px, budget_bytes=cohort["budget_bytes"]
    )
    ready = reader.read(0, 0)

    def step_seconds(read):
        """The first step also sets up, and the last reads nothing ahead, so neither counts."""
        ends, never_saved = [], {"checkpoint": WORK / "unused", "checkpoint_seconds": np.inf}
        pretrain(network, sampler, read, settings, on_step=lambda _: ends.append(time.perf_counter()), **never_saved)
        return np.diff(ends[:-1]).mean()

    def bare_seconds():
        with patch("wsi_assets.hidisc.training.augment", lambda images, _: images):
            return step_seconds(lambda *_: ready)

    whole, bare = np.median([(step_seconds(reader.read), bare_seconds()) for _ in range(ROUNDS)], axis=0)
    speed = f"{settings.batch_images / whole:.1f} images a second"
    return f"{architecture} at {side_px} px, {slides} slides: {speed}. The rest adds {whole / bare - 1:.0%}."


if __name__ == "__main__":
    small = HiDiscSettings(iterations=30, batch_images=64, colour_jitter=0.8)
    with closing(Workers()) as workers:
        print(workers.call(compare, "resnet50", 256, HiDiscSettings(iterations=5, batch_images=32), MANY_SLIDES))
        for cohort in (MANY_SLIDES, FEW_PATCHES):
            print(workers.call(compare, "resnet18", 64, small, cohort))
