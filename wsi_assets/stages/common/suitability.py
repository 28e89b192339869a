"""Whether a model may be given a bag."""

from pathlib import Path

from wsi_assets.bags.origins import read_provenance
from wsi_assets.bags.provenance import OTHER_ARITHMETIC, conflict, other_arithmetic
from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.scoring.model_card import describe_features
from wsi_assets.scoring.model_folder import Member, ModelFolder


def require_suited(bag: Path, width: int, member: Member, model: ModelFolder) -> str | None:
    """Refuse other weights or geometry. Return a doubt for other arithmetic, or where the bag does not tell."""
    provenance = read_provenance(bag, width)
    if not conflict(provenance, member.provenance):
        differing = other_arithmetic(provenance, member.provenance)
        return f"{OTHER_ARITHMETIC} {differing[0]}, and the model's was {differing[1]}." if differing else None
    if model.imported and provenance == {"width": member.provenance["width"]}:  # As it was trained on, by CLAM.
        return "The bag does not say which encoder made it."
    reason = (
        f"Its features are {describe_features(provenance)}. "
        f"The model takes only those that are {describe_features(member.provenance)}."
    )
    raise UnusableSlideError(Status.UNSUPPORTED, reason)
