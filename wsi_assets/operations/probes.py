"""Quick checks for `doctor`, which store nothing. They run in a worker, since a decoder may crash."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from typing import NamedTuple

import numpy as np

from wsi_assets import machine
from wsi_assets.encoders.encoder import centred_cosine
from wsi_assets.encoders.feeding import encode_patches
from wsi_assets.encoders.running import load_encoder
from wsi_assets.engine.sources import SourceFile, staged
from wsi_assets.errors import UnusableSlideError
from wsi_assets.machine import CPU, repeatable
from wsi_assets.pipeline.slide.features import FeaturesStage
from wsi_assets.pipeline.slide.tissue_mask import TissueMaskStage
from wsi_assets.recipes import ModelRecipe, Tiling, Training
from wsi_assets.slides.mask import read_overview
from wsi_assets.slides.patches import PatchBag, cut_patches, footprint_px, spread_sample
from wsi_assets.slides.photos import PatchFolder
from wsi_assets.slides.segmentation import segment
from wsi_assets.slides.slide import Slide

_COMPARED_PATCHES = 16


class EncoderTrial(NamedTuple):
    runtime: str
    width: int | None = None
    """None if no slide had tissue to encode."""
    cosine: float | None = None
    """The centred cosine to the CPU's exact features, where it runs otherwise."""


def import_native_libraries() -> None:
    for library in ("openslide", "h5py", "torchvision", "wsi_assets.encoders.onnx_encoder"):
        import_module(library)


def read_header(file: SourceFile, mask: TissueMaskStage | None, tiling: Tiling) -> None:
    """Raise if the file cannot be used. One with no `mask` is a bag."""
    file.require_reachable()
    with staged([file]):
        if mask:
            with mask.slide.open() as slide:
                footprint_px(tiling, mask.given_mpp.for_slide(slide))
        else:
            from wsi_assets.bags.files import read_checked_bag  # Imports PyTorch.

            read_checked_bag(file.path)


def training_step_error(device: str) -> float:
    """Return how far one step of CLAM's training lands from the CPU's, as a share of the step."""
    import torch

    from wsi_assets.models.aggregator import build_model

    def step(on: str) -> torch.Tensor:
        torch.manual_seed(0)
        model, bag = build_model(256, recipe), torch.randn(500, 256)
        before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
        with repeatable(on):
            model.to(on).loss(bag[None].to(on), [None], np.ones(1)).backward()
            torch.optim.SGD(model.parameters(), lr=1).step()
        return torch.nn.utils.parameters_to_vector(model.cpu().parameters()).detach() - before

    recipe = ModelRecipe(model="clam_mb", classes=("a", "b"), training=Training(dropout=0))
    expected = step(CPU)
    return float((step(device) - expected).norm() / expected.norm())


def try_encoder(stage: FeaturesStage, masks: Sequence[TissueMaskStage], device: str) -> EncoderTrial:
    """Load it, which checks its weights, and encode a few patches of the first of these slides that has tissue."""
    cores = machine.cores()
    encoder = load_encoder(stage.encoder, stage.weights_path, cores=cores, device=device)
    for mask in masks:
        with suppress(UnusableSlideError), staged([mask.slide]), mask.slide.open() as slide:
            few = spread_sample(_patches(slide, mask, stage.tiling), _COMPARED_PATCHES)
            with repeatable(device, strictly=False):
                features = np.concatenate(list(encode_patches(slide, few, encoder, cores=cores)))
            if encoder.runtime.endswith("cpu float32") or len(few) < 2:
                return EncoderTrial(encoder.runtime, features.shape[1])
            exact = load_encoder(replace(stage.encoder, precision="exact"), stage.weights_path, cores=cores)
            expected = np.concatenate(list(encode_patches(slide, few, exact, cores=cores)))
            return EncoderTrial(encoder.runtime, features.shape[1], centred_cosine(features, expected))
    return EncoderTrial(encoder.runtime)


def _patches(slide: Slide, stage: TissueMaskStage, tiling: Tiling) -> PatchBag:
    mpp = stage.given_mpp.for_slide(slide)
    if isinstance(slide, PatchFolder):
        mask = slide.mask(mpp)
        return cut_patches(mask, stage.segmentation, side_px=float(mask.scale[0]))
    mask = segment(read_overview(slide, mpp), stage.segmentation).mask
    return cut_patches(mask, stage.segmentation, side_px=footprint_px(tiling, mpp))
