"""Tell which encoder a name or a path speaks of. Many bags say nothing themselves, and only their folder does."""

import re
from functools import lru_cache
from pathlib import PurePath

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
_IN_TRIDENTS_JOB = re.compile(r".*/[\d.]+x_\d+px_\d+px_overlap/(?:slide_)?features_([^/]+)")


def encoder_called(name: str) -> str | None:
    """Return the one encoder whose name is among the words of `name`, as in `features_uni_v2` or `UNI2-h`."""
    words, found = re.findall(r"[a-z0-9]+", name.casefold()), set()
    while words:
        runs = ((count, "".join(words[:count])) for count in range(len(words), 0, -1))
        count, letters = next((run for run in runs if run[1] in _BY_LETTERS), (1, ""))
        found.add(_BY_LETTERS.get(letters))
        del words[:count]
    return next(iter(known)) if len(known := found - {None}) == 1 else None


@lru_cache(maxsize=1024)
def encoder_of_folder(folder: PurePath) -> str | None:
    """Go by the bags' own folder. One further up counts only if it is named as TRIDENT and STAMP name theirs."""
    own, *above = [name for name in reversed(folder.parts) if name not in _OF_CLAM] or [""]
    known = filter(None, map(encoder_called, [own, *filter(_OF_TRIDENT_OR_STAMP.fullmatch, above)]))
    return next(known, found[1] if (found := _IN_TRIDENTS_JOB.fullmatch(folder.as_posix())) else None)
