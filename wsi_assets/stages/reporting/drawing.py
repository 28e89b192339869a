"""Load what a heatmap needs, score its windows and draw them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from wsi_assets.bags.feature_bag import FeatureBag
from wsi_assets.encoders.catalog import EncoderSpec
from wsi_assets.encoders.weights import resolve
from wsi_assets.evaluation.logits import calls_of_folds
from wsi_assets.heatmaps.files import visible_box, write_heatmap
from wsi_assets.heatmaps.scoring import Encoding, FoldGroup, Heat, PatchScorer, choose_scorer, fine_heat, plain_heat
from wsi_assets.models.aggregator import Aggregator
from wsi_assets.models.catalog import row_of
from wsi_assets.models.checkpoints import cached_model
from wsi_assets.recipes import HeatmapSettings
from wsi_assets.slides.mask import TissueMask
from wsi_assets.slides.patch_bag import PatchBag
from wsi_assets.slides.slide import Slide
from wsi_assets.slides.stains.normalising import normalised, stored_fit
from wsi_assets.stages.common.encoders import loaded_encoder, unload_encoder
from wsi_assets.stages.common.feature_space import Encoded, FeatureSpace
from wsi_assets.stages.sources import reading

if TYPE_CHECKING:
    from wsi_assets.stages.experiment.heatmap import HeatmapStage

Description = dict[str, Any]
"""What `heatmap.json` holds."""


class ScoredSlide(NamedTuple):
    heat: Heat
    scorer: PatchScorer
    slide: Slide
    bag: PatchBag
    mask: TissueMask
    description: Description


def draw(
    heatmap: "HeatmapStage", folder: Path, *, cores: int, device: str, on_progress: Callable[[float], object] = id
) -> Description:
    scored = scored_slide(heatmap, cores=cores, device=device, on_progress=on_progress)
    with scored as (heat, _, slide, bag, mask, description):
        if heat.method != "plain":
            unload_encoder()  # Drawing needs its memory.
        return write_heatmap(folder, heat, slide, bag, mask, heatmap.settings, description)


@contextmanager
def scored_slide(
    heatmap: "HeatmapStage", *, cores: int, device: str, on_progress: Callable[[float], object]
) -> Iterator[ScoredSlide]:
    """Score a slide's windows, and yield them with the open slide. The prediction comes from its stored features."""
    torch.set_num_threads(cores)
    settings, networks = heatmap.settings, defaultdict(list)
    for reader in heatmap.readers:
        networks[reader.features, reader.space].append(cached_model(reader.checkpoint.path, heatmap.plugin))
    groups = [_group(features, space, own, cores, device) for (features, space), own in networks.items()]
    folds = [reader.fold for reader in heatmap.readers]
    scorer, description = predict_and_score(groups, folds, settings, heatmap.thresholds)
    bag, mask = PatchBag.load(heatmap.readers[0].features.path), TissueMask.load(heatmap.mask.path)
    if of_patches := heatmap.readers[0].features.summary().of_patches:
        description["sample"] = [len(bag), of_patches]
    visible_box(mask, settings)
    colour_profile = heatmap.readers[0].space.encoder.colour_profile
    with reading(heatmap.slide), heatmap.slide.open(colour_profile=colour_profile) as slide:
        if settings.overlap == 0 or not scorer.takes_windows or heatmap.slide.kind == "patch folder":
            heat = plain_heat(scorer, bag, mask)
        else:
            recoloured = normalised(slide, stored_fit(heatmap.readers[0].features.path))
            heat = fine_heat(
                scorer,
                recoloured,
                bag,
                mask,
                settings,
                cores=cores,
                on_progress=on_progress,
                is_sample=bool(of_patches),
            )
        yield ScoredSlide(heat, scorer, slide, bag, mask, asdict(heatmap.subject) | description)


def predict_and_score(
    groups: list[FoldGroup], folds: list[int], settings: HeatmapSettings, thresholds: Sequence[float]
) -> tuple[PatchScorer, Description]:
    """Predict the slide, and return a scorer of its patches for the class to show, with what the heatmap will say."""
    recipe = groups[0].networks[0].recipe
    by_fold = np.array(
        [
            network.prediction(FeatureBag(group.features, group.coords_um))
            for group in groups
            for network in group.networks
        ]
    )
    mean = by_fold.mean(axis=0)
    if classes := recipe.classes:
        called = calls_of_folds(by_fold, [thresholds[fold] for fold in folds]) if thresholds else mean.argmax()
        predicted, probabilities = classes[int(called)], dict(zip(classes, mean.tolist(), strict=True))
        shown = settings.class_name or predicted
    else:
        shown, probabilities = str(groups[0].networks[0].objective.quantity), {}
        predicted = f"{shown} {mean.item():.3g}"
    if row_of(recipe).draws == "words":  # Each fold numbers its words in its own way.
        groups, folds = [groups[0]._replace(networks=groups[0].networks[:1])], folds[:1]
    scorer, contrary = choose_scorer(groups, classes.index(shown) if classes else 0, settings.show)
    return scorer, {
        "predicted": predicted,
        "probabilities": probabilities,
        "class": shown,
        "folds": folds,
        "contrary_attention": bool(contrary),
        **({"at_operating_point": True} if thresholds else {}),
    }


def _group(features: Encoded, space: FeatureSpace, networks: list[Aggregator], cores: int, device: str) -> FoldGroup:
    input_px, encoder = features.summary().provenance["encoder"]["input_px"], (space.encoder, space.weights_path)
    encoding = Encoding(partial(loaded_encoder, *encoder, cores, device), partial(_stride_px, *encoder), input_px)
    bag = FeatureBag.read([features.path], with_coords=networks[0].reads_coords)
    return FoldGroup(networks, bag.features, encoding, bag.coords_um)


@cache
def _stride_px(spec: EncoderSpec, weights: Path | None) -> int | None:
    from wsi_assets.encoders.network import PatchNetwork  # timm takes seconds to import.

    return PatchNetwork(*resolve(spec, weights)).stride_px()
