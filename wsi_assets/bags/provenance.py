"""Compare what two bags, or a bag and a model, say of how their features were made."""

from collections.abc import Mapping
from typing import Any

Provenance = Mapping[str, Any]
INTEGERS = "int8v2"
"""The arithmetic of today's 8-bit encoders. The first release's, `int8`, rounded otherwise."""
_NUMERICS = ("arithmetic", "precision")
"""They change features a little, and depend on the machine."""
_OF_THE_FILE = ("max_patches", "storage")
"""They decide which rows are kept and to how many digits, and not what a row means."""
_OF_ONE_SLIDE = ("stain_fitted",)
"""It has a warning of its own, and must not keep the slide from its cohort or its model."""


def conflict(one: Provenance, other: Provenance) -> str | None:
    """Return what makes them different feature spaces, the width before all else."""
    names = {*one, *other}.difference(_NUMERICS, _OF_THE_FILE, _OF_ONE_SLIDE)
    if "weights_hash" not in one.keys() & other.keys():  # Format 1 recorded only a sample's hash.
        names.discard("weights_hash")
    differing = sorted(name for name in names if one.get(name) != other.get(name))
    return "width" if "width" in differing else next(iter(differing), None)


def other_arithmetic(one: Provenance, other: Provenance) -> tuple[str, str] | None:
    """Return each one's arithmetic, if they differ. Features of format 1 state only what was asked for."""
    if one.get("precision") == other.get("precision") == "fast":
        kinds = [own.get("arithmetic", "the first release's fast kind") for own in (one, other)]
        if INTEGERS in kinds and kinds[0] != kinds[1]:
            return kinds[0], kinds[1]
    name = next((name for name in _NUMERICS if name in one and name in other), None)
    return (one[name], other[name]) if name and one[name] != other[name] else None
