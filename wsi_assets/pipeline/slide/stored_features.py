"""Features that need not be encoded again: an earlier sample's, or those made while the slide was read for another."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from wsi_assets.drafts import replacing

if TYPE_CHECKING:
    from wsi_assets.bags.writing import FeaturesFile, Rows
    from wsi_assets.slides.patches import PatchBag

_ROWS_AT_ONCE = 4096


class StoredFeatures(NamedTuple):
    path: Path
    patches: int
    warnings: Mapping[str, str]

    def rows_of(self, bag: "PatchBag") -> Iterator["Rows"]:
        """Yield the features of those patches of `bag` that it has."""
        from wsi_assets.slides.patches import open_hdf5

        place_of = {corner: place for place, corner in enumerate(map(tuple, bag.coords.tolist()))}
        with open_hdf5(self.path) as file:
            places = np.array([place_of.get(corner, -1) for corner in map(tuple, file["coords"][()].tolist())])
            for start in range(0, len(places), _ROWS_AT_ONCE):
                block = slice(start, start + _ROWS_AT_ONCE)
                wanted = places[block] >= 0
                if wanted.any():
                    yield places[block][wanted], file["features"][block][wanted].astype(np.float32)


@contextmanager
def leaving(path: Path, bag: "PatchBag", key: str, warnings: Mapping[str, str]) -> Iterator["FeaturesFile"]:
    """Write features for a task that has yet to start. `warnings` may grow until the block ends."""
    from wsi_assets.bags.writing import features_file

    with replacing(path) as draft, features_file(draft, bag, "float32") as file:
        yield file
        file.note({"key": key, "warnings": json.dumps(warnings)})


def left_at(path: Path, key: str) -> StoredFeatures | None:
    """Return what `leaving` wrote, if it is whole and has this key."""
    from wsi_assets.slides.patches import open_hdf5

    try:
        with open_hdf5(path) as file:
            found = StoredFeatures(path, len(file["features"]), json.loads(file.attrs["warnings"]))
            return found if file.attrs["key"] == key else None
    except (OSError, KeyError):
        return None
