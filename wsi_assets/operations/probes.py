"""Quick trials for `doctor`, which store nothing. They run in a worker, since a decoder may crash."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from wsi_assets import machine
from wsi_assets.encoders.encoder import Encoder, centred_cosine, encode_patches
from wsi_assets.encoders.loading import load_encoder
from wsi_assets.engine.sources import SourceFile, staged
from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.machine import CPU, make_current, repeatable
from wsi_assets.models.catalog import row_of
from wsi_assets.pipeline.slide.features import FeaturesStage
from wsi_assets.pipeline.slide.hidisc_encoder import HidiscEncoderStage
from wsi_assets.pipeline.slide.tissue_mask import TissueMaskStage
from wsi_assets.recipes import ModelRecipe, Tiling, Training
from wsi_assets.slides.mask import TISSUE
from wsi_assets.slides.opening import open_slide
from wsi_assets.slides.overview import read_overview
from wsi_assets.slides.patches import PatchBag, cut_patches, footprint_px, spread_sample
from wsi_assets.slides.photos import PatchFolder
from wsi_assets.slides.segmentation import segment
from wsi_assets.slides.slide import Slide
from wsi_assets.slides.synthetic import draw_slide, write_pyramid

_TIMED_SECONDS = 1.5
_ENCODING_SECONDS, _MOST_TIMED_PATCHES, _COMPARED_PATCHES = 1.5, 100_000, 16


class Header(NamedTuple):
    status: str
    reason: str | None = None
    area_mm2: float = 0


def import_native_libraries() -> None:
    for library in ("openslide", "h5py", "torchvision", "wsi_assets.encoders.onnx_encoder"):
        import_module(library)


def bag_shape(bag: SourceFile) -> tuple[int, int]:
    from wsi_assets.bags.files import read_bag

    with suppress(UnusableSlideError, OSError), staged([bag]):
        patches, width = read_bag(bag.path).shape
        return patches, width
    return 0, 0


def read_header(stage: TissueMaskStage | SourceFile, tiling: Tiling) -> Header:
    (file := stage.slide if isinstance(stage, TissueMaskStage) else stage).require_reachable()
    with staged([file]):
        return _header(stage, tiling)


def _header(stage: TissueMaskStage | SourceFile, tiling: Tiling) -> Header:
    try:
        if isinstance(stage, SourceFile):
            from wsi_assets.bags.files import read_checked_bag

            read_checked_bag(stage.path)
            return Header(Status.OK)
        with stage.slide.open() as slide:
            footprint_px(tiling, mpp := stage.given_mpp.for_slide(slide))
            return Header(
                Status.OK, None, sum(field.width * field.height for field in slide.fields) * (mpp / 1000) ** 2
            )
    except UnusableSlideError as error:
        return Header(error.status, error.reason)


def tissue_share(stage: TissueMaskStage) -> tuple[float, float]:
    """Return the share of the scanned area that is tissue, and the seconds that it took to find."""
    started = time.perf_counter()
    with suppress(UnusableSlideError), staged([stage.slide]), stage.slide.open() as slide:
        started = time.perf_counter() if stage.slide.remote else started  # A run downloads while it works.
        overview = read_overview(slide, stage.given_mpp.for_slide(slide))
        labels = (mask := segment(overview, stage.segmentation).mask).labels
        tissue = np.concatenate([labels[mask.window(field)].ravel() == TISSUE for field in mask.fields])
        return float(tissue.mean()), time.perf_counter() - started
    return 0.0, time.perf_counter() - started


def training_step_error(device: str) -> float:
    """Return how far one step of CLAM's training lands from the CPU's, as a share of the step."""
    import torch

    from wsi_assets.models.aggregator import build_model

    def step(on: str) -> torch.Tensor:
        torch.manual_seed(0)
        model, bag = build_model(256, recipe), torch.randn(500, 256)
        before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
        with repeatable(on):
            model.to(on).loss(bag.to(on), None, np.ones(1)).backward()
            torch.optim.SGD(model.parameters(), lr=1).step()
        return torch.nn.utils.parameters_to_vector(model.cpu().parameters()).detach() - before

    recipe = ModelRecipe(model="clam_mb", classes=("a", "b"), training=Training(dropout=0))
    expected = step(CPU)
    return float((step(device) - expected).norm() / expected.norm())


def pretraining_pace(stage: HidiscEncoderStage, device: str) -> tuple[float, float, int]:
    """Return the seconds per image when training and when encoding, and the features' width."""
    import torch

    from wsi_assets.encoders.network import PatchNetwork
    from wsi_assets.encoders.weights import untrained

    torch.set_num_threads(machine.cores())
    network = PatchNetwork(untrained(stage.encoder, stage.start.path if stage.start else None), None).to(device).train()
    images = torch.zeros(min(stage.settings.batch_images, 16), network.input_px, network.input_px, 3).to(device)

    def step() -> float:
        (loss := network(images).sum()).backward()
        return float(loss.item())

    training = _seconds(step) / len(images)
    return training, training / 3, network.width()


def training_pace(recipe: ModelRecipe, patches: int, width: int, device: str) -> float:
    """Return the seconds of one core per bag and epoch."""
    import torch

    from wsi_assets.models.aggregator import build_model
    from wsi_assets.models.training import patches_to_sample

    torch.set_num_threads(1)
    make_current(device)
    name = "clam_mb" if row_of(recipe).batching in {"graphs", "solved"} else recipe.model  # They take no bags.
    model = build_model(width, replace(recipe, model=name, outcome=None, classes=recipe.classes or ("a", "b")))
    sampled = patches_to_sample(recipe, [patches])
    bags = torch.randn(recipe.training.batch_bags if sampled else 1, sampled or patches, width).to(device)
    optimiser = torch.optim.Adam(model.to(device).parameters(), fused=True)

    def step() -> float:
        (loss := model.batch_loss(bags, [None] * len(bags), bags[:, 0, 0].gt(0).double().cpu().numpy())).backward()
        optimiser.step()
        return loss.item()

    return _seconds(step) / len(bags)


def _seconds(work: Callable[[], object]) -> float:
    work()
    started, calls = time.perf_counter(), 0
    while (spent := time.perf_counter() - started) < _TIMED_SECONDS:
        work()
        calls += 1
    return spent / calls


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
            if (number - filling) % encoder.streams == 0 and time.perf_counter() - started > _ENCODING_SECONDS:
                break
    return (time.perf_counter() - started) / patches, batch.shape[1]
