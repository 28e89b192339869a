"""Which encoder made a bag, as its file or its folder says, and whether two bags were made alike."""

import os
import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path, PurePath
from typing import Any, NamedTuple

_ALSO_CALLED = {
    "uni": "uni1 univ1",
    "uni2_h": "uni2 univ2",
    "conch": "conch1 conchv1",
    "conch_v15": "conch15",
    "virchow": "virchow1 virchowv1",
    "virchow2": "virchowv2",
    "prov_gigapath": "gigapath",
    "prov_gigapath_flash": "gigapathflash",
    "h_optimus_0": "",
    "h_optimus_1": "",
    "phikon": "phikonv1",
    "phikon_v2": "phikon2",
    "midnight_12k": "midnight",
    "ctranspath": "chiefctranspath",  # TRIDENT's ctranspath has CHIEF's weights.
    **{f"kaiko_{size}": f"kaikovit{size}" for size in ("s8", "s16", "b8", "b16", "l14")},
    **{f"lunit_{size}": f"lunitvit{size}" for size in ("s8", "s16")},
    **dict.fromkeys(("resnet18", "resnet50", "h0_mini", "openmidnight", "gpfm", "digepath", "hipt", "retccl"), ""),
    **dict.fromkeys(("musk", "plip", "hibou_b", "hibou_l", "dinobloom", "dinov2_small"), ""),
    **dict.fromkeys(("titan", "prism", "chief", "madeleine", "cobra"), ""),  # These give one row for a slide.
}
_BY_LETTERS = {
    other: name for name, others in _ALSO_CALLED.items() for other in (name.replace("_", ""), *others.split())
}
_OF_CLAM = ("h5_files", "pt_files")
_OF_TRIDENT_OR_STAMP = re.compile(r"features_.+|.+-[0-9a-f]{8}")
_TRIDENTS_JOB = re.compile(r"(\d+(?:\.\d+)?)x_(\d+)px_\d+px_overlap")
_TRIDENTS_FEATURES = re.compile(r"(?:slide_)?features_(.+)")
Provenance = Mapping[str, Any]
INT8 = "int8v2"
"""The dtype of today's 8-bit encoders. The first release's, `int8`, rounded otherwise."""
_NUMERICS = ("arithmetic", "precision")
"""They change features a little, and depend on the machine."""
_OF_THE_FILE = ("max_patches", "storage")
"""They decide which rows are kept and to how many digits, and not what a row means."""
_OF_ONE_SLIDE = ("stain_fitted",)
"""It has a warning of its own, and must not keep the slide from its cohort or its model."""


def encoder_called(name: str) -> str | None:
    """Return the one encoder whose name is among the words of `name`, as in `features_uni_v2` or `UNI2-h`."""
    words, found = re.findall(r"[a-z0-9]+", name.casefold()), set()
    while words:
        runs = ((count, "".join(words[:count])) for count in range(len(words), 0, -1))
        count, letters = next((run for run in runs if run[1] in _BY_LETTERS), (1, ""))
        found.add(_BY_LETTERS.get(letters))
        del words[:count]
    found.discard(None)
    return found.pop() if len(found) == 1 else None


class Filing(NamedTuple):
    """What the folders that a bag lies in say of it. Many bags say nothing themselves."""

    encoder: str | None = None
    geometry: str | None = None
    """As in `256 px at 20x`."""
    is_another_folder: bool = False
    """Whether the study lists it under `features`, beside the folder that a model trained on."""


@lru_cache(maxsize=1024)
def filing_of(folder: PurePath, study: Path, unrelated: tuple[str, ...] = ()) -> Filing:
    """Go by the nearest folder that names an encoder, and by TRIDENT's job folder.

    A university may be called `uni` too. So further up, a folder does not count if it holds the study or the user's
    home, or if its name is among `unrelated`, unless it is named as TRIDENT and STAMP name theirs.
    """
    places = [place for place in (folder, *folder.parents) if place.name not in _OF_CLAM]
    encoders, home = [], Path(os.path.expanduser("~"))  # noqa: PTH111 - `Path.home` raises for a user who has none.
    for place in places:
        encoder = encoder_called(place.name)
        in_job = _TRIDENTS_JOB.fullmatch(place.parent.name) and _TRIDENTS_FEATURES.fullmatch(place.name)
        is_unrelated = encoder in unrelated or study.is_relative_to(place) or home.is_relative_to(place)
        if place == places[0] or _OF_TRIDENT_OR_STAMP.fullmatch(place.name) or in_job or not is_unrelated:
            encoders.append(encoder or (in_job[1] if in_job else None))
    jobs = filter(None, (_TRIDENTS_JOB.fullmatch(place.name) for place in places))
    geometries = (f"{job[2]} px at {float(job[1]):g}x" for job in jobs)
    return Filing(next(filter(None, encoders), None), next(geometries, None))


def conflict(one: Provenance, other: Provenance) -> str | None:
    """Return what makes them different feature spaces, the width before all else."""
    names = {*one, *other}.difference(_NUMERICS, _OF_THE_FILE, _OF_ONE_SLIDE)
    if "weights_hash" not in one.keys() & other.keys():  # Format 1 recorded only a sample's hash.
        names.discard("weights_hash")
    differing = sorted(name for name in names if one.get(name) != other.get(name))
    return "width" if "width" in differing else next(iter(differing), None)


def differing_dtypes(one: Provenance, other: Provenance) -> tuple[str, str] | None:
    """Return each one's dtype, if they differ. Features of format 1 state only what was asked for."""
    if one.get("precision") == other.get("precision") == "fast":
        kinds = [own.get("arithmetic", "the first release's fast kind") for own in (one, other)]
        if INT8 in kinds and kinds[0] != kinds[1]:
            return kinds[0], kinds[1]
    name = next((name for name in _NUMERICS if name in one and name in other), None)
    return (one[name], other[name]) if name and one[name] != other[name] else None
