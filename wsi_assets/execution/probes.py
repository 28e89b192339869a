"""Quick trials for `doctor`, which store nothing. They run in a worker, since a decoder may crash."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from typing import NamedTuple

import numpy as np

from wsi_assets import machine
from wsi_assets.devices import CPU, make_current, repeatable
from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.models.catalog import row_of
from wsi_assets.recipes import ModelRecipe, Tiling, Training
from wsi_assets.slides.mask import TISSUE
from wsi_assets.slides.overview import read_overview
from wsi_assets.slides.segmentation import segment
from wsi_assets.slides.tiling import footprint_px
from wsi_assets.stages.slide.hidisc_encoder import HidiscEncoderStage
from wsi_assets.stages.slide.tissue_mask import TissueMaskStage
from wsi_assets.stages.sources import SourceFile, staged

_TIMED_SECONDS = 1.5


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
    from wsi_assets.models.batching import patches_to_sample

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
