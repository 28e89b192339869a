"""HiDisc's training, with its sampling, decoding and augmentation, against the same steps on ready tensors."""

from unittest.mock import patch

import numpy as np
from common import WORK, timed
from glas_layouts import big_slide

from wsi_assets.encoders.catalog import EncoderSpec
from wsi_assets.encoders.network import PatchNetwork
from wsi_assets.encoders.weights import untrained
from wsi_assets.hidisc.patch_reader import PatchReader
from wsi_assets.hidisc.sampling import Sampler, SlideEntry
from wsi_assets.hidisc.training import pretrain
from wsi_assets.recipes import HiDiscSettings
from wsi_assets.slides.opening import open_slide
from wsi_assets.slides.patch_bag import PatchBag

SLIDES, ROUNDS = 16, 3
path = big_slide(13, 14)
bag = PatchBag(np.random.default_rng(0).integers(200, 7000, (5000, 2)), 256, 0.5)


def compare(architecture, side_px, settings):
    network = PatchNetwork(untrained(EncoderSpec(architecture=architecture, input_px=side_px)), None)
    sampler = Sampler([SlideEntry(str(slide // 2), len(bag)) for slide in range(SLIDES)], settings)
    reader = PatchReader(lambda _: open_slide(path), [bag] * SLIDES, size_px=side_px, budget_bytes=0)
    ready = reader.read(0, 0)

    def seconds(read):
        return timed(lambda: pretrain(network, sampler, read, settings, checkpoint=WORK / "unused", on_step=id))[0]

    def bare_seconds():
        with patch("wsi_assets.hidisc.training.augmenter", return_value=lambda images: images):
            return seconds(lambda *_: ready)

    whole, bare = np.median([(seconds(reader.read), bare_seconds()) for _ in range(ROUNDS)], axis=0)
    images = settings.iterations * settings.batch_images
    print(
        f"{architecture} at {side_px} px: {images / whole:.1f} images a second. The rest adds {whole / bare - 1:.0%}."
    )


compare("resnet50", 256, HiDiscSettings(iterations=1, batch_images=32))
compare("resnet18", 64, HiDiscSettings(iterations=10, batch_images=64, colour_jitter=0.8))
