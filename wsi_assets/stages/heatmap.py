"""Draw where on one slide a prediction came from."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from wsi_assets.bags.files import read_bag
from wsi_assets.encoders.encoder import Encoder
from wsi_assets.encoders.loading import load_encoder
from wsi_assets.encoders.weights import resolve
from wsi_assets.errors import Status
from wsi_assets.heatmaps.files import visible_box, write_heatmap
from wsi_assets.heatmaps.scoring import Encoding, FoldGroup, Heat, PatchScorer, choose_scorer, fine_heat, plain_heat
from wsi_assets.models.aggregator import Aggregator
from wsi_assets.models.checkpoints import cached_model
from wsi_assets.recipes import HeatmapSettings
from wsi_assets.slides.mask import TissueMask
from wsi_assets.slides.patch_bag import PatchBag
from wsi_assets.slides.slide import Slide
from wsi_assets.stages.orders import FeaturesOrder, FeatureSpace, HeatmapOrder, MaskOrder
from wsi_assets.stages.sources import open_source, reading
from wsi_assets.stages.task import require_usable
from wsi_assets.store.artifacts import Artifact, Draft, Summary


class Heated(NamedTuple):
    heat: Heat
    scorer: PatchScorer
    slide: Slide
    bag: PatchBag
    mask: TissueMask
    about: Summary


def make(order: HeatmapOrder, draft: Draft) -> Summary:
    return draw(order, draft.folder, cores=draft.cores, on_progress=draft.report)


def draw(order: HeatmapOrder, folder: Path, *, cores: int, on_progress: Callable[[float], object] = id) -> Summary:
    with heated(order, cores=cores, on_progress=on_progress) as (heat, _, slide, bag, mask, about):
        _encoder.cache_clear()  # Drawing needs its memory.
        return {"status": Status.OK, **write_heatmap(folder, heat, slide, bag, mask, order.settings, about)}


@contextmanager
def heated(order: HeatmapOrder, *, cores: int, on_progress: Callable[[float], object]) -> Iterator[Heated]:
    """The prediction always comes from the stored features, however the windows are encoded."""
    torch.set_num_threads(cores)
    networks = defaultdict(list)
    for reader in order.readers:
        require_usable(reader.features.summary())
        networks[reader.features, reader.space].append(cached_model(reader.checkpoint, order.model_key))
    groups = [_group(features, space, own, cores) for (features, space), own in networks.items()]
    scorer, about = predict_and_score(groups, [reader.fold for reader in order.readers], order.settings)
    bag = PatchBag.load(order.readers[0].features.folder / FeaturesOrder.main_file)
    mask = TissueMask.load(order.mask.folder / MaskOrder.main_file)
    visible_box(mask, order.settings)
    with reading(order.slide), open_source(order.slide) as slide:
        if order.settings.overlap == 0 or scorer.kind == "word" or order.slide.precut:
            heat = plain_heat(scorer, bag, mask)
        else:
            heat = fine_heat(scorer, slide, bag, mask, order.settings, cores=cores, on_progress=on_progress)
        yield Heated(heat, scorer, slide, bag, mask, {**order.about, **about})


def predict_and_score(
    groups: list[FoldGroup], folds: list[int], settings: HeatmapSettings
) -> tuple[PatchScorer, Summary]:
    recipe = groups[0].networks[0].recipe
    mean = np.mean([network.probabilities(group.features) for group in groups for network in group.networks], axis=0)
    shown = settings.class_name or recipe.classes[int(mean.argmax())]
    if recipe.model == "nagcn":  # Each fold numbers its words in its own way.
        groups, folds = [groups[0]._replace(networks=groups[0].networks[:1])], folds[:1]
    scorer, contrary = choose_scorer(groups, recipe.classes.index(shown), settings.show)
    return scorer, {
        "predicted": recipe.classes[int(mean.argmax())],
        "probabilities": dict(zip(recipe.classes, mean.tolist(), strict=True)),
        "class": shown,
        "folds": folds,
        "contrary_attention": bool(contrary),
    }


def _group(features: Artifact, space: FeatureSpace, networks: list[Aggregator], cores: int) -> FoldGroup:
    input_px = features.summary()["provenance"]["encoder"]["input_px"]
    bag = read_bag(features.folder / FeaturesOrder.main_file)
    return FoldGroup(networks, bag, Encoding(partial(_encoder, space, cores), partial(_stride_px, space), input_px))


@lru_cache(maxsize=1)
def _encoder(space: FeatureSpace, cores: int, maps: bool) -> Encoder:
    return load_encoder(space.encoder, space.weights_path, cores=cores, maps=maps)


@cache
def _stride_px(space: FeatureSpace) -> int | None:
    from wsi_assets.encoders.network import PatchNetwork  # timm takes seconds to import.

    return PatchNetwork(*resolve(space.encoder, space.weights_path)).stride_px()
