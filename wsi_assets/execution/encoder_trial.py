"""For `doctor`: time an encoder on one of the study's own slides, and compare it with the CPU's exact features."""

import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from wsi_assets.devices import repeatable
from wsi_assets.encoders.encoder import Encoder, centred_cosine
from wsi_assets.encoders.loading import load_encoder
from wsi_assets.encoders.streaming import encode_patches
from wsi_assets.errors import UnusableSlideError
from wsi_assets.recipes import Tiling
from wsi_assets.slides.opening import open_slide
from wsi_assets.slides.overview import read_overview
from wsi_assets.slides.patch_bag import PatchBag
from wsi_assets.slides.patch_folders import PatchFolder
from wsi_assets.slides.pyramids import write_pyramid
from wsi_assets.slides.segmentation import segment
from wsi_assets.slides.slide import Slide
from wsi_assets.slides.spreading import spread_sample
from wsi_assets.slides.synthetic import draw_slide
from wsi_assets.slides.tiling import cut_patches, footprint_px
from wsi_assets.stages.slide.features import FeaturesStage
from wsi_assets.stages.slide.tissue_mask import TissueMaskStage
from wsi_assets.stages.sources import staged

_TIMED_SECONDS, _MOST_TIMED_PATCHES, _COMPARED_PATCHES = 1.5, 100_000, 16


class EncoderTrial(NamedTuple):
    seconds: float
    """For each patch, reading included."""
    width: int
    runtime: str
    cosine: float | None
    """The centred cosine to the CPU's exact features, where it runs otherwise."""


def try_encoder(stage: FeaturesStage, masks: Sequence[TissueMaskStage], device: str, cores: int) -> EncoderTrial:
    """Use the first of these slides that has tissue, or else a synthetic one. Loading checks the weights."""
    encoder = load_encoder(stage.encoder, stage.weights_path, cores=cores, device=device)
    with repeatable(device, strictly=False):
        for mask in masks:
            with suppress(UnusableSlideError), staged([mask.slide]), mask.slide.open() as slide:
                return _trial(stage, encoder, slide, _patches(slide, mask, stage.tiling), cores)
        with TemporaryDirectory() as folder:
            write_pyramid(path := Path(folder, "synthetic.tiff"), draw_slide("glands", seed=0), mpp=0.5)
            with open_slide(path) as slide:
                return _trial(stage, encoder, slide, PatchBag(256 * np.argwhere(np.ones((4, 4))), 256, 0.5), cores)


def _patches(slide: Slide, stage: TissueMaskStage, tiling: Tiling) -> PatchBag:
    mpp = stage.given_mpp.for_slide(slide)
    if isinstance(slide, PatchFolder):
        return cut_patches(mask := slide.mask(mpp), stage.segmentation, side_px=float(mask.scale[0]))
    mask = segment(read_overview(slide, mpp), stage.segmentation).mask
    return cut_patches(mask, stage.segmentation, side_px=footprint_px(tiling, mpp))


def _trial(stage: FeaturesStage, encoder: Encoder, slide: Slide, bag: PatchBag, cores: int) -> EncoderTrial:
    seconds, width = _streaming_pace(slide, bag, encoder, cores)
    if encoder.runtime.endswith("cpu float32") or len(few := spread_sample(bag, _COMPARED_PATCHES)) < 2:
        return EncoderTrial(seconds, width, encoder.runtime, None)
    exact = load_encoder(replace(stage.encoder, precision="exact"), stage.weights_path, cores=cores)
    ours, expected = (np.concatenate(list(encode_patches(slide, few, one, cores=cores))) for one in (encoder, exact))
    return EncoderTrial(seconds, width, encoder.runtime, centred_cosine(ours, expected))


def _streaming_pace(slide: Slide, bag: PatchBag, encoder: Encoder, cores: int) -> tuple[float, int]:
    """A small slide is gone through again. The first batches are not timed, since they fill the pipeline."""
    filling, patches, started = 2 * encoder.streams, 0, 0.0
    enough = replace(bag, coords=np.resize(bag.coords, (_MOST_TIMED_PATCHES, 2)))
    with closing(encode_patches(slide, enough, encoder, cores=cores)) as batches:
        for number, batch in enumerate(batches):
            if number <= filling:
                started = time.perf_counter()
                continue
            patches += len(batch)
            if (number - filling) % encoder.streams == 0 and time.perf_counter() - started > _TIMED_SECONDS:
                break
    return (time.perf_counter() - started) / patches, batch.shape[1]
