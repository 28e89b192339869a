"""Say why a sheet's id has no file, where the folder holds something that was probably meant."""

import os
from collections.abc import Collection
from pathlib import Path

from wsi_assets.cohorts.spellings import numeric_twins
from wsi_assets.errors import Status
from wsi_assets.plan.names import as_text
from wsi_assets.stages.stage import Verdict

_NEVER_PIXELS = {"xml", "json", "geojson", "csv", "txt", "md5", "lock", "part", "ndpa", "qpdata"}


def near_misses(root: Path, absent: Collection[str], listed: Collection[str]) -> dict[str, Verdict]:
    """`listed` are the names of the files that can be read."""
    wanted = set(absent)
    found: dict[str, Verdict] = {}
    for twins in numeric_twins([*wanted, *listed]) if wanted else ():
        if other := next((name for name in twins if name not in wanted), None):
            reason = f"No file has this name, but there is '{as_text(other)}'. If that is it, correct the sheet."
            found |= dict.fromkeys(wanted.intersection(twins), Verdict(status=Status.MISSING, reason=reason))
    for _, subfolders, names in os.walk(root) if wanted else ():
        subfolders[:] = [name for name in subfolders if not name.endswith(".zarr")]
        for pieces in (name.split(".") for name in names):
            stems = (".".join(pieces[:count]).strip() for count in range(1, len(pieces) + 1))
            for name in wanted.intersection(stems) if _NEVER_PIXELS.isdisjoint(map(str.lower, pieces[1:])) else ():
                reason = f"'{as_text('.'.join(pieces))}' is there, but is not read. Unpack, convert or rename it."
                found[name] = Verdict(status=Status.UNSUPPORTED, reason=reason)
    return found
