"""Give a model one slide's bag: read it, tell whether the model takes it, and say how to encode more like it."""

from functools import cache, lru_cache, partial
from pathlib import Path

import torch

from wsi_assets.bags.feature_bag import FeatureBag
from wsi_assets.bags.files import mean_feature, odd_scale, read_checked_bag, read_provenance, scale_of
from wsi_assets.bags.provenance import Filing, Provenance, conflict, differing_dtypes, encoder_called
from wsi_assets.doubts import Doubt
from wsi_assets.encoders.catalog import EncoderSpec
from wsi_assets.encoders.running import loaded_encoder
from wsi_assets.encoders.weights import resolve
from wsi_assets.engine.sources import SourceFile, reading
from wsi_assets.engine.stage import Output
from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.heatmaps.scoring import Encoding
from wsi_assets.pipeline.slide.features import BagFile, Encoded, FeatureSpace
from wsi_assets.scoring.model_card import describe_features
from wsi_assets.scoring.model_folder import FoldModel, ModelFolder
from wsi_assets.scoring.trust import Trust

_ABSURD_NOVELTY = 1000
"""Serves a model that does not know its bags' scale. Kidney slides stay under 2 for a model of lung."""
_UNNAMED = "The bag does not say which encoder made it."


def read_features(bag: BagFile, *, with_coords: bool) -> FeatureBag:
    if isinstance(bag, Output):
        bag.usability().require_usable()
        return FeatureBag.read([bag.path], with_coords=with_coords)
    with reading(bag):
        return FeatureBag.of_slides([read_checked_bag(bag.path)], [bag.path] if with_coords else [])


@lru_cache(maxsize=8)
def trust_of(folder: Path, task: str, _identity: str) -> Trust:
    return Trust.load(folder, task)


def require_suited(
    bag: BagFile, features: torch.Tensor, member: FoldModel, model: ModelFolder, filed_as: Filing | None
) -> dict[str, str]:
    """Refuse other weights, geometry or scale. Return any lesser doubt, by its kind.

    `filed_as` is what the bag's folders say, if that is not just what the model knows. The file itself outranks it.
    """
    doubts = _of_provenance(read_provenance(bag.path, features.shape[1]), member, model, filed_as)
    if isinstance(bag, SourceFile):
        trust = trust_of(model.folder, model.task, model.identity)
        if trust.usual_scales and (reason := odd_scale(scale_of(features), trust.usual_scales)):
            raise UnusableSlideError(Status.UNREADABLE, reason)
        if not trust.usual_scales and trust.novelty and trust.novelty.of(mean_feature(features)) > _ABSURD_NOVELTY:
            raise UnusableSlideError(Status.UNREADABLE, "Its features are on another scale than the training slides'.")
    return doubts


def _of_provenance(
    provenance: Provenance, member: FoldModel, model: ModelFolder, filed_as: Filing | None
) -> dict[str, str]:
    doubts = _of_folders(filed_as, provenance, model) if filed_as else {}
    if not conflict(provenance, member.provenance):
        doubts |= _of_sampling(provenance.get("max_patches"), member.provenance.get("max_patches"), model)
        if differing := differing_dtypes(provenance, member.provenance):
            doubts[Doubt.ARITHMETIC] = "Its features' arithmetic is {}, and the model's was {}.".format(*differing)
        return doubts
    if provenance in model.takes(member):
        return {Doubt.UNKNOWN_ENCODER: _UNNAMED} if model.imported else doubts
    if provenance.keys() == {"encoder", "width"} and {"width": provenance["width"]} in model.takes(member):
        return _of_bare_name(str(provenance["encoder"]), "Its features are", model)
    reason = (
        f"Its features are {describe_features(provenance)}. "
        f"The model takes only those that are {describe_features(member.provenance)}."
    )
    raise UnusableSlideError(Status.UNSUPPORTED, reason)


def _of_folders(filed_as: Filing, provenance: Provenance, model: ModelFolder) -> dict[str, str]:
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


def encoding_of(features: Encoded, space: FeatureSpace, cores: int, device: str) -> Encoding:
    input_px, encoder = features.summary().provenance["encoder"]["input_px"], (space.encoder, space.weights_path)
    return Encoding(partial(loaded_encoder, *encoder, cores, device), partial(_stride_px, *encoder), input_px)


@cache
def _stride_px(spec: EncoderSpec, weights: Path | None) -> int | None:
    from wsi_assets.encoders.network import PatchNetwork  # timm takes seconds to import.

    return PatchNetwork(*resolve(spec, weights)).stride_px()
