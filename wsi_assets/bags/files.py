"""Read a bag's file: its features, and what it says of how they were made, by us or by CLAM, TRIDENT or STAMP."""

import json
import pickle
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import torch
from numpy.typing import NDArray

from wsi_assets.bags.plain_arrays import read_arrays
from wsi_assets.bags.provenance import encoder_called
from wsi_assets.digests import digest
from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.slides.files import OTHER_BAG_SUFFIXES
from wsi_assets.slides.patches import PatchBag, open_hdf5
from wsi_assets.slides.slide import unreadable

Shape = tuple[int, ...]
_NAMES = ("features", "feats", "feature", "feat", "embeddings", "embedding", "embeds")
_MOST_COORDINATES = 4
_POSSIBLE_SCALES = (1e-12, 1e12)
"""No encoder's features lie beyond these, and their squares soon leave float32's range."""
_FAR, _TIMES_SMALLER, _TIMES_LARGER = 1000, 100, 10
"""A bag that is too large does more harm: its prediction runs away, and takes a scaler or a correlation with it."""
_OLDEST_STAMP_STRIDE, _OLDEST_STAMP_UM = 224, 256
_MPP_AT_1X = 10
_NAMING_AN_ENCODER = ("encoder", "encoder_name", "model_name")


def _features_among(arrays: Mapping[str, Any]) -> Any:
    """Go by the usual names, or else take the only matrix that is too wide to be coordinates."""
    if named := [name for name in _NAMES if name in arrays]:
        return arrays[named[0]]
    shapes = {name: unpadded(array.shape) for name, array in arrays.items() if array.ndim > 1}
    wide = [name for name, shape in shapes.items() if len(shape) == 2 and shape[1] > _MOST_COORDINATES]
    if len(wide) != 1:
        raise unreadable("It has no array named 'features', and no single matrix that could be them.")
    return arrays[wide[0]]


def unpadded(shape: Shape) -> Shape:
    """Drop the axes of 1 that batching and pooling leave: (1, N, D), (N, 1, D) and (N, D, 1, 1) are all (N, D).

    A whole slide's one vector is a bag of one row.
    """
    if len(shape) == 1:
        return (1, *shape)
    if len(shape) == 4 and shape[2:] == (1, 1):
        return shape[:2]
    while len(shape) > 2 and 1 in shape[:-1]:
        shape = shape[: shape.index(1)] + shape[shape.index(1) + 1 :]
    return shape


def is_hdf5(path: Path) -> bool:
    return path.suffix.lower() not in {".pt", *OTHER_BAG_SUFFIXES}


def is_of_torch(path: Path) -> bool:
    return path.suffix.lower() in {".pt", ".pth"}


def read_bag(path: Path) -> torch.Tensor:
    """Return float32 features, shaped [patches, width]."""
    return stored_features(path).float()


def stored_features(path: Path, *, mapped: bool = False) -> torch.Tensor:
    """As `read_bag`, but in any type. With `mapped`, a `.pt` file's rows are read only as they are used."""
    content = {"features": _read_hdf5(path)} if is_hdf5(path) else _read_tensors(path, mapped=mapped)
    features: torch.Tensor = _features_among({name: one for name, one in content.items() if _is_plain(one)}).detach()
    if features.numel() == 0:
        raise UnusableSlideError(Status.NO_TISSUE, "Its bag is empty.")
    shape = unpadded(features.shape)
    if len(shape) != 2:
        raise unreadable(f"Its features' shape is {len(shape)}-dimensional, and not one row of features per patch.")
    return features.reshape(shape)


def read_checked_bag(path: Path) -> torch.Tensor:
    """Read a bag that was made elsewhere and has not been seen before."""
    features = read_bag(path)
    if not features.isfinite().all():
        raise unreadable("Its features hold NaN or infinite values.")
    if not features.any():
        raise unreadable("Its features are all zero.")
    scale = scale_of(features)
    if not _POSSIBLE_SCALES[0] <= scale <= _POSSIBLE_SCALES[1]:
        raise unreadable(f"Its features' scale is {scale:.2g}, which no encoder gives.")
    return features


def scale_of(features: torch.Tensor) -> float:
    """Return the root mean square, without a copy of the whole bag in float64."""
    squares = sum(float(rows.double().square().sum()) for rows in features.split(256))
    return float((squares / features.numel()) ** 0.5)


def hash_of_rows(features: torch.Tensor) -> str:
    """Hash a bag alike in any file, with its rows in any order, and in float16 too if that holds enough of it."""
    fits_half = features.numel() >= 64 and 1e-3 < float(features.max()) < 1e4
    parts = (rows.half().view(torch.int16) if fits_half else rows.view(torch.int32) for rows in features.split(256))
    return digest(len(features), torch.stack([bits.sum(dim=0) for bits in parts]).sum(dim=0).tolist())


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


def _read_tensors(path: Path, *, mapped: bool = False) -> dict[str, Any]:
    """Return what a file that is not HDF5 holds, by name. A bare tensor is `features`."""
    if not is_of_torch(path):
        return {name: torch.from_numpy(array) for name, array in read_arrays(path).items()}
    mapped = mapped and zipfile.is_zipfile(path)  # PyTorch cannot map its oldest format.
    with path.open("rb") as file:
        try:
            content = torch.load(path if mapped else file, map_location="cpu", weights_only=True, mmap=mapped)
        except pickle.UnpicklingError as error:
            reason = "It is not a plain tensor, and nothing else is unpickled. If TRIDENT made it, use its .h5 file."
            raise unreadable(reason) from error
        except Exception as error:  # A damaged pickle can raise anything at all.
            raise unreadable("The tensor file is damaged.") from error
    if not isinstance(content, torch.Tensor | dict):
        raise unreadable(f"It holds a {type(content).__name__}, not a tensor.")
    return content if isinstance(content, dict) else {"features": content}


def features_dataset(file: h5py.File) -> h5py.Dataset:
    datasets = {name: one for name, one in file.items() if isinstance(one, h5py.Dataset)}
    return _features_among({name: one for name, one in datasets.items() if one.shape and one.dtype.kind in "fiub"})


def _is_plain(tensor: object) -> bool:
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        return False
    return not (tensor.is_nested or tensor.is_meta or tensor.is_complex() or tensor.is_quantized)


def _read_hdf5(path: Path) -> torch.Tensor:
    try:
        with open_hdf5(path) as file:
            stored = features_dataset(file)[...]
    except (OSError, KeyError, RuntimeError) as error:
        if getattr(error, "errno", None):  # h5py reports damage as an OSError too, but with no number.
            raise
        # h5py's own words name the file's size, so a hundred cut files would print a hundred lines.
        raise unreadable("The HDF5 file is damaged or incomplete.") from error
    with np.errstate(over="ignore"):  # What is too large becomes infinite, and is refused for that.
        # PyTorch widens float16 several times as quickly as NumPy.
        return torch.from_numpy(stored if stored.dtype == np.float16 else stored.astype(np.float32, copy=False))


def read_provenance(path: Path, width: int) -> dict[str, Any]:
    """Return what tells one feature space from another. Of CLAM's bags only the width is known."""
    if not is_hdf5(path):
        encoder = is_of_torch(path) and _first_name(_read_tensors(path, mapped=True), _NAMING_AN_ENCODER)
        return ({"encoder": encoder} if encoder else {}) | {"width": width}
    with open_hdf5(path) as file:
        with suppress(KeyError, TypeError, ValueError):  # Another tool's attribute of that name is free text.
            return {**json.loads(file.attrs["provenance"]), "width": width}
        stated = _attributes(file)
        by_holder = [_scalars(holder) for holder in (features_dataset(file), file, file.get("coords")) if holder]
    names = [name for own in by_holder if (name := _first_name(own, (*_NAMING_AN_ENCODER, "extractor")))]
    if stated.get("feat_type", "tile") != "tile":
        found = {"tool": "STAMP", "encoder": stated.get("encoder"), "level": stated["feat_type"]}
    elif "extractor" in stated:
        size_um = stated.get("tile_size_um", stated.get("tile_size"))
        found = {"tool": "STAMP", "encoder": stated["extractor"], "patch_um": size_um}
        found["patch_px"] = stated.get("tile_size_px")
    elif "target_magnification" in stated:
        found = {"tool": "TRIDENT", "encoder": stated.get("encoder"), "patch_px": stated.get("patch_size")}
        found["magnification"] = stated["target_magnification"]
    else:
        found = {"encoder": _first_name(stated, _NAMING_AN_ENCODER) or next(iter(names), None)}
    known = sorted({encoder for name in names if (encoder := encoder_called(name))})
    if len(known) > 1 and "level" not in found:  # A slide encoder's file may name its patches' encoder too.
        found["encoder"] = " and ".join(known)  # It contradicts itself, and so is like no other bag.
    return {name: value for name, value in found.items() if value is not None} | {"width": width}


def _first_name(stated: Mapping[str, object], keys: Sequence[str]) -> str | None:
    return next((name for name in map(stated.get, keys) if isinstance(name, str)), None)


def read_placement(path: Path, *, source_mpp: float | None) -> PatchBag | None:
    """Return the patches in level-0 pixels, or None if the file does not tell. STAMP's µm need `source_mpp`."""
    places = _stated_places(path)
    pixel = source_mpp if places and places.in_um else 1
    if not places or not pixel:
        return None
    coords, side, _, stated = places
    is_of_trident = {"target_magnification", "patch_size"} <= stated.keys()
    overlap = stated.get("overlap_share", stated.get("overlap", 0) / stated["patch_size"] if is_of_trident else 0.0)
    mpp = stated.get("source_mpp") or source_mpp or 0
    return PatchBag(np.round(coords / pixel).astype(np.int64), side / pixel, mpp, overlap)


def read_places_um(path: Path) -> np.ndarray | None:
    """Return the patches' corners in µm, or None if the file alone does not tell."""
    places = _stated_places(path) if is_hdf5(path) else None
    if not places:
        return None
    power = places.stated.get("level0_magnification")
    mpp = 1.0 if places.in_um else places.stated.get("source_mpp") or (power and _MPP_AT_1X / power)
    return places.coords.round() * mpp if mpp else None


class _Places(NamedTuple):
    coords: np.ndarray
    side: float
    in_um: bool
    """Or else those two are in level-0 pixels."""
    stated: dict[str, Any]


def _stated_places(path: Path) -> _Places | None:
    if not is_hdf5(path):  # It states no unit, and only whole numbers are surely pixels.
        tensor = _read_tensors(path, mapped=True).get("coords")
        if not isinstance(tensor, torch.Tensor) or not tensor.double().frac().eq(0).all():
            return None
        coords, patches, stated, is_named_as_stamps = tensor.detach().double().numpy(), len(read_bag(path)), {}, False
    else:
        with open_hdf5(path) as file:
            dataset, patches = file.get("coords"), unpadded(features_dataset(file).shape)[0]
            if not isinstance(dataset, h5py.Dataset) or dataset.dtype.kind not in "fiu":
                return None
            coords, stated, is_named_as_stamps = dataset[...], _attributes(file), "feats" in file
    if unpadded(coords.shape) != (patches, 2) or not np.isfinite(coords).all():
        return None
    coords = coords.reshape(patches, 2).astype(float)
    side_px = stated.get("side_px") or stated.get("patch_size_level0")
    side = side_px or _stride(coords)
    # Others name their features as STAMP does, and count pixels.
    in_um = stated.get("unit") == "um" or "tile_size_um" in stated or (is_named_as_stamps and "extractor" in stated)
    if is_named_as_stamps and "unit" not in stated and not side_px and side == _OLDEST_STAMP_STRIDE:
        coords, side, in_um = coords * _OLDEST_STAMP_UM / side, _OLDEST_STAMP_UM, True
    if in_um:
        side = stated.get("tile_size_um") or stated.get("tile_size") or side
    return _Places(coords, float(side), in_um, stated) if side else None


def _attributes(file: h5py.File) -> dict[str, Any]:
    """STAMP puts them on the file, and TRIDENT on the datasets."""
    holders = (file, *(file[name] for name in ("coords", "features") if name in file))
    return {name: value for holder in holders for name, value in _scalars(holder).items()}


def _scalars(holder: h5py.HLObject) -> dict[str, Any]:
    plain = {name: np.asarray(value).item() for name, value in holder.attrs.items() if np.ndim(value) == 0}
    texts = {name: value.decode(errors="replace") for name, value in plain.items() if isinstance(value, bytes)}
    return {name: value for name, value in (plain | texts).items() if value != "None"}


def _stride(coords: np.ndarray) -> float:
    """Return the commonest step between neighbours in a row or column. Each of CLAM's contours has its own grid."""
    steps = []
    for axis in (0, 1):
        along, across = np.diff(coords[np.lexsort((coords[:, axis], coords[:, 1 - axis]))], axis=0).T[[axis, 1 - axis]]
        steps += along[(across == 0) & (along > 0)].round(2).tolist()
    values, counts = np.unique(steps, return_counts=True)
    return float(values[counts.argmax()]) if steps else 0.0
