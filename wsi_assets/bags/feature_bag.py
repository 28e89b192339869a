"""The patches of one slide, or of all of a patient's slides, as a model takes them: whole, or chosen rows."""

import os
import struct
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from wsi_assets.bags.files import (
    features_dataset,
    is_hdf5,
    is_of_torch,
    read_bag,
    read_places_um,
    stored_features,
    unpadded,
)
from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.slides.patches import open_hdf5

Integers = NDArray[np.int64]
_HDF5_TYPES = {"<f2": torch.float16, "<f4": torch.float32, "<f8": torch.float64}
_ZIP_ENTRY_HEADER = struct.Struct("<26xHH")
"""It ends with the lengths of the two fields that lie between it and the entry's bytes."""
_GAP_BETWEEN_SLIDES_UM = 10_000


class _Runs(NamedTuple):
    """Where a file has its rows uncompressed and one after another: each run's first row, and that row's place."""

    first_rows: Integers
    offsets: Integers
    dtype: torch.dtype


class RowReader:
    """It finds the rows' bytes once. HDF5 is slow to pick rows, and a mapped file reads far around each."""

    def __init__(self, path: Path, *, patches: int) -> None:
        self._path, self._stamp = path, _stamp(path.stat())
        ends = np.array([0, patches - 1])
        expected = _through_library(path, ends)
        self._width = expected.shape[1]
        self._runs = _runs_of_hdf5(path) if is_hdf5(path) else _runs_of_tensor(path)
        if self._runs and not self.read(ends).equal(expected):  # Such as another byte order.
            self._runs = None

    def read(self, rows: Integers) -> torch.Tensor:
        """Return float32 features. The rows may repeat, and be in any order."""
        if _stamp(self._path.stat()) != self._stamp:
            raise self._changed()
        if self._runs is None:
            return _through_library(self._path, rows)
        first_rows, offsets, dtype = self._runs
        features = torch.empty(len(rows), self._width, dtype=dtype)
        stored, runs = features.view(torch.uint8).numpy(), first_rows.searchsorted(rows, side="right") - 1
        row_bytes = stored.shape[1]
        places = (offsets[runs] + (rows - first_rows[runs]) * row_bytes).tolist()
        with self._path.open("rb", buffering=0) as file:
            if hasattr(os, "posix_fadvise"):  # The disk then fetches them side by side.
                for place in places:
                    os.posix_fadvise(file.fileno(), place, row_bytes, os.POSIX_FADV_WILLNEED)
            for place, row in zip(places, stored, strict=True):
                file.seek(place)
                if file.readinto(row.data) != row_bytes:
                    raise self._changed()
        return features.float()

    def _changed(self) -> UnusableSlideError:
        return UnusableSlideError(Status.UNREADABLE, f"{self._path} was written again.")


def _stamp(stat: os.stat_result) -> tuple[int, int]:
    return stat.st_size, stat.st_mtime_ns


def _through_library(path: Path, rows: Integers) -> torch.Tensor:
    if not is_hdf5(path):
        return stored_features(path, mapped=True)[rows].float()
    with open_hdf5(path) as file:
        dataset = features_dataset(file)
        patches, width = unpadded(dataset.shape)
        if patches == 1:
            return read_bag(path)[rows]
        before = (slice(None),) * dataset.shape.index(patches)
        distinct, places = np.unique(rows, return_inverse=True)
        return torch.from_numpy(dataset[*before, distinct].astype(np.float32, copy=False).reshape(-1, width)[places])


def _runs_of_tensor(path: Path) -> _Runs | None:
    if not (is_of_torch(path) and zipfile.is_zipfile(path)):
        return None
    features = stored_features(path, mapped=True)
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        entries = [one for one in archive.infolist() if one.file_size == one.compress_size == features.nbytes]
        if len(entries) != 1 or not features.is_contiguous() or features.untyped_storage().nbytes() != features.nbytes:
            return None
        file.seek(entries[0].header_offset)
        skipped = sum(_ZIP_ENTRY_HEADER.unpack(file.read(_ZIP_ENTRY_HEADER.size)))
        return _Runs(np.array([0]), np.array([file.tell() + skipped]), features.dtype)


def _runs_of_hdf5(path: Path) -> _Runs | None:
    with open_hdf5(path) as file:
        dataset = features_dataset(file)
        dtype = _HDF5_TYPES.get(dataset.dtype.str)
        if not dtype or dataset.file != file:
            return None
        if (offset := dataset.id.get_offset()) is not None:
            return _Runs(np.array([0]), np.array([offset]), dtype)
        # CLAM and TRIDENT make each row a chunk.
        is_plain = dataset.ndim == 2 and dataset.id.get_create_plist().get_nfilters() == 0
        if not is_plain or not dataset.chunks or dataset.chunks[1] != dataset.shape[1]:
            return None
        chunks: list[tuple[int, int]] = []
        dataset.id.chunk_iter(lambda chunk: chunks.append((chunk.chunk_offset[0], chunk.byte_offset)))
        if len(chunks) * dataset.chunks[0] < len(dataset):  # One that was never written has no bytes.
            return None
        first_rows, offsets = np.array(sorted(chunks)).T
        starts_run = np.append(True, np.diff(offsets) != np.diff(first_rows) * dataset.shape[1] * dtype.itemsize)
        return _Runs(first_rows[starts_run], offsets[starts_run], dtype)


@dataclass(frozen=True)
class FeatureBag:
    features: torch.Tensor
    """Shaped [patches, width]."""
    coords_um: torch.Tensor | None = None
    """Each patch's top-left corner, x then y. Slides lie side by side. None if a file does not say."""
    patch_um: float | None = None
    slides: torch.Tensor | None = None
    """The number of the slide that each row came from. None if there is only one."""

    @classmethod
    def read(cls, paths: Sequence[Path], *, with_coords: bool) -> Self:
        return cls.of_slides([read_bag(path) for path in paths], paths if with_coords else [])

    @classmethod
    def of_slides(cls, by_slide: Sequence[torch.Tensor], placed_by: Sequence[Path]) -> Self:
        """`placed_by` has each slide's file, or none where the coordinates are not wanted."""
        places = [own for path in placed_by if (own := read_places_um(path))]
        coords_um, patch_um = None, None
        if len(places) == len(by_slide):
            coords_um = _side_by_side([torch.from_numpy(coords).float() for coords, _ in places])
            patch_um = places[0][1]
        if len(by_slide) == 1:
            return cls(by_slide[0], coords_um, patch_um)
        slides = torch.repeat_interleave(torch.tensor(list(map(len, by_slide))))
        return cls(torch.cat([*by_slide]), coords_um, patch_um, slides)

    def __len__(self) -> int:
        return len(self.features)

    def rows(self, chosen: torch.Tensor) -> Self:
        coords_um, slides = (None if own is None else own[chosen] for own in (self.coords_um, self.slides))
        return type(self)(self.features.index_select(0, chosen), coords_um, self.patch_um, slides)


def _side_by_side(slides: list[torch.Tensor]) -> torch.Tensor:
    for before, coords in pairwise(slides):
        coords[:, 0] += before[:, 0].max() + _GAP_BETWEEN_SLIDES_UM - coords[:, 0].min()
    return torch.cat(slides)
