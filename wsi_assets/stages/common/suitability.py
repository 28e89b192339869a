"""Whether a model may be given a bag."""

from pathlib import Path

from wsi_assets.bags.origins import read_provenance
from wsi_assets.bags.provenance import conflict, other_arithmetic
from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.scoring.model_card import describe_features
from wsi_assets.scoring.model_folder import Member, ModelFolder


def require_suited(bag: Path, width: int, member: Member, model: ModelFolder) -> dict[str, str]:
    """Refuse other weights or geometry. Return any lesser doubt, by its kind."""
    provenance = read_provenance(bag, width)
    if not conflict(provenance, member.provenance):
        doubts = _of_sampling(provenance.get("max_patches"), member.provenance.get("max_patches"), model)
        if differing := other_arithmetic(provenance, member.provenance):
            doubts["arithmetic"] = "Its features' arithmetic is {}, and the model's was {}.".format(*differing)
        return doubts
    if provenance in model.takes(member):
        return {"unknown_encoder": "The bag does not say which encoder made it."} if model.imported else {}
    reason = (
        f"Its features are {describe_features(provenance)}. "
        f"The model takes only those that are {describe_features(member.provenance)}."
    )
    raise UnusableSlideError(Status.UNSUPPORTED, reason)


def _of_sampling(own: int | None, models: int | None, model: ModelFolder) -> dict[str, str]:
    if own == models:
        return {}
    if own and model.task == "detection":
        reason = "It was made with max_patches, and a sample could miss what detection looks for."
        raise UnusableSlideError(Status.UNSUPPORTED, reason)
    given, usual = (f"at most {most:,} patches" if most else "every patch" for most in (own, models))
    return {"max_patches": f"It holds {given} of its slide, and the model's bags held {usual}."}
