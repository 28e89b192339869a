"""A transformer at fast precision against exact, from a slide of real tissue."""

from dataclasses import replace

import numpy as np
from common import timed
from glas_layouts import big_slide

from wsi_assets import machine
from wsi_assets.encoders.catalog import ENCODERS
from wsi_assets.encoders.encoder import centred_cosine
from wsi_assets.encoders.feeding import encode_patches
from wsi_assets.encoders.running import load_encoder
from wsi_assets.slides.opening import open_slide
from wsi_assets.slides.patches import PatchBag

bag = PatchBag(200 + 256 * np.argwhere(np.ones((16, 16))), 256, 0.5)


def encode(precision):
    encoder = load_encoder(replace(ENCODERS["dinov2_small"], precision=precision), None, cores=machine.cores())
    with open_slide(big_slide(9, 9)) as slide:
        seconds, batches = timed(lambda: list(encode_patches(slide, bag, encoder, cores=machine.cores())))
    print(f"{encoder.runtime}: {len(bag) / seconds:.1f} patches a second.")
    return seconds, np.concatenate(batches)


(exact_seconds, exact), (fast_seconds, fast) = map(encode, ("exact", "fast"))
print(f"Ratio {exact_seconds / fast_seconds:.2f}, centred cosine {centred_cosine(fast, exact):.4f}.")
