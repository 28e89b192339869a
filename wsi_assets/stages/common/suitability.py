"""Whether a model may be given a bag."""

from pathlib import Path

import torch

from wsi_assets.bags.encoder_names import encoder_called
from wsi_assets.bags.files import mean_feature, odd_scale, scale_of
from wsi_assets.bags.origins import read_provenance
from wsi_assets.bags.provenance import conflict, other_arithmetic
from wsi_assets.doubts import Doubt
from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.scoring.model_card import describe_features
from wsi_assets.scoring.model_folder import Member, ModelFolder
from wsi_assets.scoring.trust import Trust

_ABSURD_NOVELTY = 1000
"""Serves a model that does not know its bags' scale. Kidney slides stay under 2 for a model of lung."""


def require_suited(bag: Path, width: int, member: Member, model: ModelFolder, filed_as: str | None) -> dict[str, str]:
    """Refuse other weights or geometry. Return any lesser doubt, by its kind.

    `filed_as` is another encoder than the model's, if the bag's folder names one. What the file says outranks it.
    """
    provenance = read_provenance(bag, width)
    if filed_as and "encoder" not in provenance:
        raise _of_another_encoder(f"Its folder is one of features by {filed_as}", model)
    if not conflict(provenance, member.provenance):
        doubts = _of_sampling(provenance.get("max_patches"), member.provenance.get("max_patches"), model)
        if differing := other_arithmetic(provenance, member.provenance):
            doubts[Doubt.ARITHMETIC] = "Its features' arithmetic is {}, and the model's was {}.".format(*differing)
        return doubts
    if provenance in model.takes(member):
        return {Doubt.UNKNOWN_ENCODER: "The bag does not say which encoder made it."} if model.imported else {}
    if provenance.keys() == {"encoder", "width"} and {"width": width} in model.takes(member):
        return _of_bare_name(str(provenance["encoder"]), model)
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


def _of_bare_name(stated: str, model: ModelFolder) -> dict[str, str]:
    """The bag names its encoder and nothing more, and the model's own bags named none."""
    if model.encoder_name is None:
        return {Doubt.UNKNOWN_ENCODER: f"Its features are by {stated}, and the model does not know its own encoder."}
    if (encoder_called(stated) or stated) != model.encoder_name:
        raise _of_another_encoder(f"Its features are by {stated}", model)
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
