"""Find the patches of a slide that were already encoded under another `max_patches`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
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
        self._way = _without_budget(provenance)
        self._key = digest("samples", pixels, self._way)

    def largest(self) -> EarlierSample | None:
        if not (found := noted_for_reuse(self._draft.artifact.store, self._key)):
            return None
        artifact, stored = found
        if _without_budget(stored.summary.get("provenance", {})) != self._way:  # It was redone on another machine.
            return None
        return EarlierSample(artifact.folder / self._file_name, stored.summary["patches"], stored.warnings)

    def note(self, patches: int) -> None:
        if not (largest := self.largest()) or largest.patches < patches:
            self._draft.artifact.note_for_reuse(self._key)


def _without_budget(provenance: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in provenance.items() if name not in {"max_patches", "width"}}
