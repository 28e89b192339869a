"""Apply a model to one slide: tell whether it may be given the bag, and draw its heatmap."""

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
from wsi_assets.bags.files import mean_feature, odd_scale, read_provenance, scale_of
from wsi_assets.bags.provenance import Filing, conflict, differing_dtypes, encoder_called
from wsi_assets.doubts import Doubt
from wsi_assets.encoders.catalog import EncoderSpec
from wsi_assets.encoders.running import loaded_encoder, unload_encoder
from wsi_assets.encoders.weights import resolve
from wsi_assets.engine.sources import reading
from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.evaluation.weighted import calls_of_folds
from wsi_assets.heatmaps.files import visible_box, write_heatmap
from wsi_assets.heatmaps.scoring import Encoding, FoldGroup, Heat, PatchScorer, choose_scorer, fine_heat, plain_heat
from wsi_assets.models.aggregator import Aggregator, cached_model
from wsi_assets.models.catalog import row_of
from wsi_assets.pipeline.slide.feature_space import Encoded, FeatureSpace
from wsi_assets.recipes import HeatmapSettings
from wsi_assets.scoring.model_card import describe_features
from wsi_assets.scoring.model_folder import FoldModel, ModelFolder
from wsi_assets.scoring.trust import Trust
from wsi_assets.slides.colour import normalised, stored_fit
from wsi_assets.slides.mask import TissueMask
from wsi_assets.slides.patches import PatchBag
from wsi_assets.slides.slide import Slide

if TYPE_CHECKING:
    from wsi_assets.pipeline.experiment.heatmap import HeatmapStage

_ABSURD_NOVELTY = 1000
"""Serves a model that does not know its bags' scale. Kidney slides stay under 2 for a model of lung."""
_UNNAMED = "The bag does not say which encoder made it."
Description = dict[str, Any]
"""What `heatmap.json` holds."""


def require_suited(
    bag: Path, width: int, member: FoldModel, model: ModelFolder, filed_as: Filing | None
) -> dict[str, str]:
    """Refuse other weights or geometry. Return any lesser doubt, by its kind.

    `filed_as` is what the bag's folders say, if that is not just what the model knows. The file itself outranks it.
    """
    provenance = read_provenance(bag, width)
    doubts = _of_folders(filed_as, provenance, model) if filed_as else {}
    if not conflict(provenance, member.provenance):
        doubts |= _of_sampling(provenance.get("max_patches"), member.provenance.get("max_patches"), model)
        if differing := differing_dtypes(provenance, member.provenance):
            doubts[Doubt.ARITHMETIC] = "Its features' arithmetic is {}, and the model's was {}.".format(*differing)
        return doubts
    if provenance in model.takes(member):
        return {Doubt.UNKNOWN_ENCODER: _UNNAMED} if model.imported else doubts
    if provenance.keys() == {"encoder", "width"} and {"width": width} in model.takes(member):
        return _of_bare_name(str(provenance["encoder"]), "Its features are", model)
    reason = (
        f"Its features are {describe_features(provenance)}. "
        f"The model takes only those that are {describe_features(member.provenance)}."
    )
    raise UnusableSlideError(Status.UNSUPPORTED, reason)


def require_usual_scale(features: torch.Tensor, trust: Trust) -> None:
    if trust.usual_scales and (reason := odd_scale(scale_of(features), trust.usual_scales)):
        raise UnusableSlideError(Status.UNREADABLE, reason)
    if not trust.usual_scales and trust.novelty and trust.novelty.of(mean_feature(features)) > _ABSURD_NOVELTY:
        raise UnusableSlideError(Status.UNREADABLE, "Its features are on another scale than the training slides'.")


def _of_folders(filed_as: Filing, provenance: dict[str, Any], model: ModelFolder) -> dict[str, str]:
    if filed_as.geometry not in {None, model.geometry} and "patch_px" not in provenance:
        reason = f"Its folder is one of patches of {filed_as.geometry}, and the model takes only {model.geometry}."
        raise UnusableSlideError(Status.UNSUPPORTED, reason)
    if "encoder" in provenance:
        return {}
    if filed_as.is_another_folder:
        raise _of_another_encoder(f"Its folder is one of features by {filed_as.encoder}", model)
    if filed_as.encoder:
        return _of_bare_name(filed_as.encoder, "Its folder is one of features", model)
    return {Doubt.UNKNOWN_ENCODER: _UNNAMED} if model.encoder_name else {}


def _of_bare_name(stated: str, subject: str, model: ModelFolder) -> dict[str, str]:
    """The bag or its folder names an encoder, and the files of the model's own bags named none."""
    if model.encoder_name is None:
        return {Doubt.UNKNOWN_ENCODER: f"{subject} by {stated}, and the model does not know its own encoder."}
    if (encoder_called(stated) or stated) != model.encoder_name:
        raise _of_another_encoder(f"{subject} by {stated}", model)
    return {}


def _of_another_encoder(fault: str, model: ModelFolder) -> UnusableSlideError:
    own = model.encoder_name or model.feature_folder
    return UnusableSlideError(Status.UNSUPPORTED, f"{fault}, and the model takes only those by {own}.")


def _of_sampling(own: int | None, models: int | None, model: ModelFolder) -> dict[str, str]:
    if own == models:
        return {}
    if own and model.task == "detection":
        reason = "It was made with max_patches, and a sample could miss what detection looks for."
        raise UnusableSlideError(Status.UNSUPPORTED, reason)
    given, usual = (f"at most {most:,} patches" if most else "every patch" for most in (own, models))
    return {Doubt.MAX_PATCHES: f"It holds {given} of its slide, and the model's bags held {usual}."}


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
