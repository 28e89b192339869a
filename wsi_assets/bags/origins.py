"""What a bag's file says of how it was made and where its patches lie, as CLAM, TRIDENT and STAMP each write it."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from wsi_assets.bags.files import features_dataset, read_bag, read_tensors
from wsi_assets.bags.layout import unpadded
from wsi_assets.slides.patch_bag import PatchBag, open_hdf5

_OLDEST_STAMP_STRIDE, _OLDEST_STAMP_UM = 224, 256
_MPP_AT_1X = 10
_NAMING_AN_ENCODER = ("encoder", "encoder_name", "model_name")


def read_provenance(path: Path, width: int) -> dict[str, Any]:
    """Return what tells one feature space from another. Of CLAM's bags only the width is known."""
    if path.suffix.lower() == ".pt":
        return {"width": width}
    with open_hdf5(path) as file:
        with suppress(KeyError, TypeError, ValueError):  # Another tool's attribute of that name is free text.
            return {**json.loads(file.attrs["provenance"]), "width": width}
        stated = _attributes(file)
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
        found = {"encoder": next((stated[name] for name in _NAMING_AN_ENCODER if name in stated), None)}
    return {name: value for name, value in found.items() if value is not None} | {"width": width}


def read_placement(path: Path, *, source_mpp: float | None) -> PatchBag | None:
    """Return the patches in level-0 pixels, or None if the file does not tell. STAMP's µm need `source_mpp`."""
    coords, patches, stated, in_um = _of_tensors(path) if path.suffix.lower() == ".pt" else _of_hdf5(path)
    if coords is None or unpadded(coords.shape) != (patches, 2):
        return None
    coords = coords.reshape(patches, 2).astype(float)
    side = stated.get("side_px") or stated.get("patch_size_level0") or _stride(coords)
    if in_um:
        if source_mpp is None:
            return None
        if "unit" not in stated and side == _OLDEST_STAMP_STRIDE:
            coords, side = coords * _OLDEST_STAMP_UM / side, _OLDEST_STAMP_UM
        side = stated.get("tile_size_um") or stated.get("tile_size") or side
        coords, side = coords / source_mpp, side / source_mpp
    if not side or not np.isfinite(coords).all():
        return None
    mpp = stated.get("source_mpp") or source_mpp or 0
    of_trident = (
        stated.get("overlap", 0) / stated["patch_size"]
        if {"target_magnification", "patch_size"} <= stated.keys()
        else 0.0
    )
    return PatchBag(np.round(coords).astype(np.int64), float(side), mpp, stated.get("overlap_share", of_trident))


def read_places_um(path: Path) -> tuple[np.ndarray, float] | None:
    """Return the patches' corners and their side in µm, or None if the file alone does not tell."""
    if path.suffix.lower() == ".pt":
        return None
    _, _, stated, in_um = _of_hdf5(path)
    nominal = _MPP_AT_1X / stated["level0_magnification"] if stated.get("level0_magnification") else None
    placed = read_placement(path, source_mpp=1.0 if in_um else nominal)
    return (
        (placed.coords * placed.source_mpp, placed.side_px * placed.source_mpp)
        if placed and placed.source_mpp
        else None
    )


class _Placed(NamedTuple):
    coords: np.ndarray | None
    patches: int
    stated: dict[str, Any]
    in_um: bool


def _of_tensors(path: Path) -> _Placed:
    """Such a file states no unit, and only whole numbers are surely pixels."""
    if (coords := read_tensors(path).get("coords")) is None or not coords.double().frac().eq(0).all():
        return _Placed(None, 0, {}, False)
    return _Placed(coords.detach().double().numpy(), len(read_bag(path)), {}, False)


def _of_hdf5(path: Path) -> _Placed:
    with open_hdf5(path) as file:
        coords = file.get("coords")
        values = coords[...] if isinstance(coords, h5py.Dataset) and coords.dtype.kind in "fiu" else None
        return _Placed(values, unpadded(features_dataset(file).shape)[0], _attributes(file), "feats" in file)


def _attributes(file: h5py.File) -> dict[str, Any]:
    """STAMP puts them on the file, and TRIDENT on the datasets."""
    holders = (file, *(file[name] for name in ("coords", "features") if name in file))
    scalars = {name: value for holder in holders for name, value in holder.attrs.items() if np.ndim(value) == 0}
    plain = {name: np.asarray(value).item() for name, value in scalars.items()}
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
