"""Read a slide's features: our own HDF5 files, or `.pt` and HDF5 bags made elsewhere."""

import pickle
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.slides.patch_bag import open_hdf5


def read_bag(path: Path) -> torch.Tensor:
    """Return float32 features, shaped [patches, width]."""
    features = _read_tensor_file(path) if path.suffix.lower() == ".pt" else _read_hdf5(path)
    if features.numel() == 0:
        raise UnusableSlideError(Status.NO_TISSUE, "Its bag is empty.")
    if features.ndim != 2:
        reason = f"It holds an array of shape {tuple(features.shape)}, not one row of features per patch."
        raise UnusableSlideError(Status.UNREADABLE, reason)
    return features.detach().float()


def read_checked_bag(path: Path) -> torch.Tensor:
    """Read a bag that was made elsewhere and has not been seen before."""
    features = read_bag(path)
    if not features.isfinite().all():
        raise UnusableSlideError(Status.UNREADABLE, "Its features hold NaN or infinite values.")
    return features


def mean_feature(bag: torch.Tensor) -> NDArray[np.float64]:
    return bag.mean(dim=0).double().numpy()


def _read_tensor_file(path: Path) -> torch.Tensor:
    with path.open("rb") as file:
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            reason = "It is not a plain tensor, and nothing else is unpickled. If TRIDENT made it, use its .h5 file."
            raise UnusableSlideError(Status.UNREADABLE, reason) from error
        except Exception as error:  # A damaged pickle can raise anything at all.
            raise UnusableSlideError(Status.UNREADABLE, "The tensor file is damaged.") from error
    if not isinstance(content, torch.Tensor):
        raise UnusableSlideError(Status.UNREADABLE, f"It holds a {type(content).__name__}, not a tensor.")
    return content


def _read_hdf5(path: Path) -> torch.Tensor:
    try:
        with open_hdf5(path) as file:
            name = next((name for name in ("features", "feats") if name in file), None)
            if name is None:
                raise UnusableSlideError(Status.UNREADABLE, "It has no dataset named 'features'.")
            if file.attrs.get("feat_type", "tile") != "tile":
                raise UnusableSlideError(
                    Status.UNSUPPORTED, "It holds a whole slide's or patient's feature, not a bag."
                )
            return torch.from_numpy(file[name].astype("float32")[...])
    except OSError as error:
        if error.errno:  # h5py reports damage as an OSError too, but with no number.
            raise
        raise UnusableSlideError(Status.UNREADABLE, f"The HDF5 file is damaged: {error}") from error
