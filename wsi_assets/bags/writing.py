"""Write a slide's features as HDF5, in float32 or in half the bytes."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import NDArray

from wsi_assets.errors import WsiAssetsError
from wsi_assets.recipes import Storage
from wsi_assets.slides.patches import Indices, PatchBag

Rows = tuple[Indices, NDArray[np.float32]]
"""Some patches' places in their bag, in rising order, and their features."""
_MOST_ROUNDING = 1e-3
"""As a share of a row's length. Within its range, float16 loses at most half of that."""


def write_features(path: Path, bag: PatchBag, rows: Iterable[Rows], notes: Mapping[str, str], storage: Storage) -> int:
    """Return the features' width."""
    with h5py.File(path, "w", locking=False) as file:
        bag.write_into(file)
        file.attrs.update(notes)
        for places, features in rows:
            stored = file.require_dataset("features", (len(bag), features.shape[1]), storage)
            stored[places] = _as_stored(features, storage)
        return int(file["features"].shape[1])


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
