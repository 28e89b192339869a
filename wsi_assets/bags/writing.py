"""Write a slide's features as HDF5, in float32 or in half the bytes."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import NDArray

from wsi_assets.errors import WsiAssetsError
from wsi_assets.recipes import Storage
from wsi_assets.slides.patches import Indices, PatchBag

Rows = tuple[Indices, NDArray[np.float32]]
"""Some patches' places in their bag, and their features."""
_MOST_ROUNDING = 1e-3
"""As a share of a row's length. Within its range, float16 loses at most half of that."""


class FeaturesFile:
    def __init__(self, file: h5py.File, patches: int, storage: Storage) -> None:
        self._file, self._patches, self._storage = file, patches, storage
        self._features: h5py.Dataset | None = None

    def note(self, notes: Mapping[str, str]) -> None:
        self._file.attrs.update(notes)

    def write(self, places: Indices, features: NDArray[np.float32]) -> None:
        if self._features is None:
            self._features = self._file.create_dataset("features", (self._patches, features.shape[1]), self._storage)
        rising = np.argsort(places)
        self._features[places[rising]] = _as_stored(features[rising], self._storage)

    @property
    def width(self) -> int:
        return int(self._file["features"].shape[1])


@contextmanager
def features_file(path: Path, bag: PatchBag, storage: Storage) -> Iterator[FeaturesFile]:
    with h5py.File(path, "w", locking=False) as file:
        bag.write_into(file)
        yield FeaturesFile(file, len(bag), storage)


def write_features(path: Path, bag: PatchBag, rows: Iterable[Rows], notes: Mapping[str, str], storage: Storage) -> int:
    """Return the features' width."""
    with features_file(path, bag, storage) as file:
        file.note(notes)
        for places, features in rows:
            file.write(places, features)
        return file.width


def write_slide_features(path: Path, row: NDArray[np.float32], notes: Mapping[str, str]) -> None:
    """One row for a whole slide has no coordinates."""
    with h5py.File(path, "w", locking=False) as file:
        file["features"] = _as_stored(row, "float32")
        file.attrs.update(notes)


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
