"""Write a slide's features as HDF5, in float32 or in half the bytes, and take up those that are written already."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from wsi_assets.drafts import replacing
from wsi_assets.errors import WsiAssetsError
from wsi_assets.recipes import Storage
from wsi_assets.slides.patches import Indices, PatchBag, open_hdf5

Rows = tuple[Indices, NDArray[np.float32]]
"""Some patches' places in their bag, and their features."""
_ROWS_AT_ONCE = 4096
_MOST_ROUNDING = 1e-3
"""As a share of a row's length. Within its range, float16 loses at most half of that."""


class FeaturesFile:
    """It starts with the bag's coordinates, and takes their features in any order."""

    def __init__(self, file: h5py.File, bag: PatchBag, storage: Storage) -> None:
        self._file, self._patches, self._storage = file, len(bag), storage
        bag.write_into(file)

    def write(self, places: Indices, features: NDArray[np.float32]) -> None:
        stored = self._file.require_dataset("features", (self._patches, features.shape[1]), self._storage)
        rising = np.argsort(places)
        stored[places[rising]] = _as_stored(features[rising], self._storage)


def write_features(path: Path, bag: PatchBag, rows: Iterable[Rows], notes: Mapping[str, str], storage: Storage) -> int:
    """Return the features' width."""
    with h5py.File(path, "w", locking=False) as file:
        writer = FeaturesFile(file, bag, storage)
        file.attrs.update(notes)
        for places, features in rows:
            writer.write(places, features)
        return int(file["features"].shape[1])


def write_slide_features(path: Path, row: NDArray[np.float32], notes: Mapping[str, str]) -> None:
    """One row for a whole slide has no coordinates."""
    with h5py.File(path, "w", locking=False) as file:
        file["features"] = _as_stored(row, "float32")
        file.attrs.update(notes)


class StoredFeatures(NamedTuple):
    """They need not be encoded again: an earlier sample's, or those made while the slide was read for another."""

    path: Path
    patches: int
    warnings: Mapping[str, str]

    def rows_of(self, bag: PatchBag) -> Iterator[Rows]:
        """Yield the features of those patches of `bag` that it has."""
        place_of = {corner: place for place, corner in enumerate(map(tuple, bag.coords.tolist()))}
        with open_hdf5(self.path) as file:
            places = np.array([place_of.get(corner, -1) for corner in map(tuple, file["coords"][()].tolist())])
            for start in range(0, len(places), _ROWS_AT_ONCE):
                block = slice(start, start + _ROWS_AT_ONCE)
                wanted = places[block] >= 0
                if wanted.any():
                    yield places[block][wanted], file["features"][block][wanted].astype(np.float32)


@contextmanager
def leaving(path: Path, bag: PatchBag, key: str, warnings: Mapping[str, str]) -> Iterator[FeaturesFile]:
    """Write features for a task that has yet to start. `warnings` may grow until the block ends."""
    with replacing(path) as draft, h5py.File(draft, "w", locking=False) as file:
        yield FeaturesFile(file, bag, "float32")
        file.attrs.update(key=key, warnings=json.dumps(warnings))


def left_at(path: Path, key: str) -> StoredFeatures | None:
    """Return what `leaving` wrote, if it is whole and has this key."""
    try:
        with open_hdf5(path) as file:
            found = StoredFeatures(path, len(file["features"]), json.loads(file.attrs["warnings"]))
            return found if file.attrs["key"] == key else None
    except (OSError, KeyError):
        return None


def _as_stored(features: NDArray[np.float32], storage: Storage) -> NDArray[np.floating]:
    if not np.isfinite(features).all():
        raise WsiAssetsError("The encoder gave NaN or infinite features. Check its weights, mean and std.")
    if features.dtype == storage:
        return features
    with np.errstate(over="ignore"):
        stored = features.astype(storage)
    lost = np.linalg.norm(stored - features, axis=1) > _MOST_ROUNDING * np.linalg.norm(features, axis=1)
    if lost.any():
        raise WsiAssetsError(
            f"Its features do not fit {storage}, which holds sizes from 0.00006 to 65,504: a patch's largest is "
            f'{np.abs(features[lost]).max():.3g}. Give the encoder storage = "float32".'
        )
    return stored
