"""Read a slide's features: our own HDF5 files, or `.pt` and HDF5 bags made elsewhere."""

import pickle
from collections.abc import Sequence
from pathlib import Path

import h5py
import numpy as np
import torch
from numpy.typing import NDArray

from wsi_assets.bags.layout import features_name, unpadded
from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.slides.patch_bag import open_hdf5

_POSSIBLE_SCALES = (1e-12, 1e12)
"""No encoder's features lie beyond these, and their squares soon leave float32's range."""
_FAR, _TIMES_SMALLER, _TIMES_LARGER = 1000, 100, 10
"""A bag that is too large does more harm: its prediction runs away, and takes a scaler or a correlation with it."""


def read_bag(path: Path) -> torch.Tensor:
    """Return float32 features, shaped [patches, width]."""
    features = _features_among(read_tensors(path)) if path.suffix.lower() == ".pt" else _read_hdf5(path)
    if features.numel() == 0:
        raise UnusableSlideError(Status.NO_TISSUE, "Its bag is empty.")
    if len(shape := unpadded(tuple(features.shape))) != 2:
        reason = f"Its features' shape is {len(shape)}-dimensional, and not one row of features per patch."
        raise UnusableSlideError(Status.UNREADABLE, reason)
    return features.detach().reshape(shape).float()


def mapped_features(path: Path) -> torch.Tensor:
    """Return a sound `.pt` bag as it is stored, without reading it."""
    features = _features_among(_named(torch.load(path, map_location="cpu", weights_only=True, mmap=True)))
    return features.detach().reshape(unpadded(tuple(features.shape)))


def read_checked_bag(path: Path) -> torch.Tensor:
    """Read a bag that was made elsewhere and has not been seen before."""
    features = read_bag(path)
    if not features.isfinite().all():
        raise UnusableSlideError(Status.UNREADABLE, "Its features hold NaN or infinite values.")
    if not features.any():
        raise UnusableSlideError(Status.UNREADABLE, "Its features are all zero.")
    if not _POSSIBLE_SCALES[0] <= (scale := scale_of(features)) <= _POSSIBLE_SCALES[1]:
        raise UnusableSlideError(Status.UNREADABLE, f"Its features' scale is {scale:.2g}, which no encoder gives.")
    return features


def scale_of(features: torch.Tensor) -> float:
    """Return the root mean square, without a copy of the whole bag in float64."""
    squares = sum(float(rows.double().square().sum()) for rows in features.split(256))
    return float((squares / features.numel()) ** 0.5)


def usual_scales(scales: Sequence[float]) -> tuple[float, float]:
    """Return the range of a cohort's middle 80%. Bags far from the median have no say, however many they are."""
    median = np.quantile(scales, 0.5, method="lower")
    near = [scale for scale in scales if median / _FAR <= scale <= median * _FAR]
    low, high = np.quantile(near, 0.1, method="higher"), np.quantile(near, 0.9, method="lower")
    return float(min(low, median)), float(max(high, median))


def odd_scale(scale: float, usual: Sequence[float]) -> str | None:
    """Say why a bag of this scale cannot stand beside those that gave `usual_scales`, or return None if it can."""
    if usual[0] / _TIMES_SMALLER <= scale <= usual[1] * _TIMES_LARGER:
        return None
    return f"Its features' scale is {scale:.2g}, and that of most other bags is {usual[0]:.2g} to {usual[1]:.2g}."


def mean_feature(bag: torch.Tensor) -> NDArray[np.float64]:
    return bag.mean(dim=0).double().numpy()


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    """Return the tensors of a `.pt` file by name. A bare one is `features`."""
    with path.open("rb") as file:
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            reason = "It is not a plain tensor, and nothing else is unpickled. If TRIDENT made it, use its .h5 file."
            raise UnusableSlideError(Status.UNREADABLE, reason) from error
        except Exception as error:  # A damaged pickle can raise anything at all.
            raise UnusableSlideError(Status.UNREADABLE, "The tensor file is damaged.") from error
    return _named(content)


def _named(content: object) -> dict[str, torch.Tensor]:
    if not isinstance(content, torch.Tensor | dict):
        raise UnusableSlideError(Status.UNREADABLE, f"It holds a {type(content).__name__}, not a tensor.")
    named = content if isinstance(content, dict) else {"features": content}
    return {str(name): value for name, value in named.items() if isinstance(value, torch.Tensor)}


def features_dataset(file: h5py.File) -> h5py.Dataset:
    members = ((name, file.get(name)) for name in file)
    numeric = {name: one for name, one in members if isinstance(one, h5py.Dataset) and one.dtype.kind in "fiub"}
    return numeric[features_name({name: one.shape for name, one in numeric.items() if one.shape})]


def _features_among(tensors: dict[str, torch.Tensor]) -> torch.Tensor:
    plain = {name: one for name, one in tensors.items() if _is_plain(one)}
    return plain[features_name({name: tuple(one.shape) for name, one in plain.items()})]


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
    return is_dense and not (tensor.is_complex() or tensor.is_quantized)


def _read_hdf5(path: Path) -> torch.Tensor:
    try:
        with open_hdf5(path) as file:
            stored = features_dataset(file)[...]
            # PyTorch widens float16 several times as quickly as NumPy.
            return torch.from_numpy(stored if stored.dtype == np.float16 else stored.astype(np.float32, copy=False))
    except (OSError, KeyError, RuntimeError) as error:
        if getattr(error, "errno", None):  # h5py reports damage as an OSError too, but with no number.
            raise
        raise UnusableSlideError(Status.UNREADABLE, "The HDF5 file is damaged or incomplete.") from error
