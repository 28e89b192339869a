"""Find the patches of a slide that were already encoded under another `max_patches` or `storage`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from wsi_assets.bags.writing import Rows
from wsi_assets.digests import digest
from wsi_assets.slides.patch_bag import PatchBag, open_hdf5
from wsi_assets.store.artifacts import Draft, noted_for_reuse

_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class EarlierSample:
    path: Path
    patches: int
    warnings: Mapping[str, str]

    def rows_of(self, bag: PatchBag) -> Iterator[Rows]:
        """Yield the features of those patches of `bag` that it has."""
        place_of = {corner: place for place, corner in enumerate(map(tuple, bag.coords.tolist()))}
        with open_hdf5(self.path) as file:
            places = np.array([place_of.get(corner, -1) for corner in map(tuple, file["coords"][()].tolist())])
            for start in range(0, len(places), _ROWS_AT_ONCE):
                if (wanted := (some := places[start : start + _ROWS_AT_ONCE]) >= 0).any():
                    yield some[wanted], file["features"][start : start + _ROWS_AT_ONCE][wanted].astype(np.float32)


class Samples:
    """All that was encoded from the same pixels in the same way. The store notes which is the largest."""

    def __init__(self, draft: Draft, file_name: str, pixels: object, provenance: Mapping[str, Any]) -> None:
        self._draft, self._file_name = draft, file_name
        self._pixels, self._way = pixels, _without_budget(provenance)

    def largest(self) -> EarlierSample | None:
        """One in float32 serves for float16 too."""
        in_float32 = {name: value for name, value in self._way.items() if name != "storage"}
        ways = [self._way, in_float32] if "storage" in self._way else [self._way]
        return max(filter(None, map(self._noted, ways)), key=attrgetter("patches"), default=None)

    def note(self, patches: int) -> None:
        if self._draft.afresh or not (largest := self._noted(self._way)) or largest.patches < patches:
            self._draft.artifact.note_for_reuse(self._key(self._way))

    def _noted(self, way: Mapping[str, Any]) -> EarlierSample | None:
        if not (found := noted_for_reuse(self._draft.artifact.store, self._key(way))):
            return None
        artifact, stored = found
        if _without_budget(stored.summary.get("provenance", {})) != way:  # It was redone on another machine.
            return None
        return EarlierSample(artifact.folder / self._file_name, stored.summary["patches"], stored.warnings)

    def _key(self, way: Mapping[str, Any]) -> str:
        return digest("samples", self._pixels, way)


def _without_budget(provenance: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in provenance.items() if name not in {"max_patches", "width"}}
