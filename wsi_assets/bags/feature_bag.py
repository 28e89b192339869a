"""Bags as a model takes them, of one slide or of all of a patient's: whole, or only chosen rows of their files."""

import os
import struct
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from wsi_assets.bags import files
from wsi_assets.machine import map_ahead
from wsi_assets.slides.patches import open_hdf5
from wsi_assets.slides.slide import unreadable

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]
_ROWS_IN_CACHE = 200
_HDF5_TYPES = {"<f2": torch.float16, "<f4": torch.float32, "<f8": torch.float64}
_ZIP_ENTRY_HEADER = struct.Struct("<26xHH")
"""It ends with the lengths of the two fields that lie between it and the entry's bytes."""
_GAP_BETWEEN_SLIDES_UM = 10_000
_stamp = attrgetter("st_size", "st_mtime_ns")


@dataclass(frozen=True)
class FeatureBag:
    features: torch.Tensor
    """Shaped [patches, width]."""
    coords_um: torch.Tensor | None = None
    """Each patch's top-left corner, x then y. Slides lie side by side. None if a file does not say."""
    slides: torch.Tensor | None = None
    """The number of the slide that each row came from. None if there is only one."""

    @classmethod
    def read(cls, paths: Sequence[Path], *, with_coords: bool) -> Self:
        return cls.of_slides([files.read_bag(path) for path in paths], paths if with_coords else [])

    @classmethod
    def of_slides(cls, by_slide: Sequence[torch.Tensor], placed_by: Sequence[Path]) -> Self:
        """`placed_by` has each slide's file, or none where the coordinates are not wanted."""
        places = [torch.from_numpy(own).float() for own in map(files.read_places_um, placed_by) if own is not None]
        for before, coords in pairwise(places):
            coords[:, 0] += before[:, 0].max() + _GAP_BETWEEN_SLIDES_UM - coords[:, 0].min()
        coords_um = torch.cat(places) if len(places) == len(by_slide) else None
        if len(by_slide) == 1:
            return cls(by_slide[0], coords_um)
        slides = torch.repeat_interleave(torch.tensor(list(map(len, by_slide))))
        return cls(torch.cat([*by_slide]), coords_um, slides)

    def __len__(self) -> int:
        return len(self.features)

    def rows(self, chosen: torch.Tensor) -> Self:
        coords_um, slides = (None if own is None else own[chosen] for own in (self.coords_um, self.slides))
        return type(self)(self.features.index_select(0, chosen), coords_um, slides)


class BagSet:
    """Labelled bags for training: in memory as far as a budget allows, and read from disk beyond it."""

    def __init__(
        self, paths: Sequence[Sequence[Path]], targets: Floats, *, budget_bytes: int, with_coords: bool = False
    ) -> None:
        """`paths` has those of each bag: one slide's, or all of a patient's."""
        self.targets = targets
        self.weights: Floats | None = None
        """How much each bag counts in training, where they differ."""
        self._paths = paths
        self._free_bytes = budget_bytes
        self._with_coords = with_coords
        self._kept: dict[int, FeatureBag] = {}
        self._outlines: dict[int, FeatureBag] = {}
        """Each bag that has been read, without its features."""
        self._rows: dict[int, torch.Tensor] = {}
        self._readers: dict[int, list[RowReader]] = {}

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> FeatureBag:
        if index in self._kept:
            return self._kept[index]
        bag = FeatureBag.read(self._paths[index], with_coords=self._with_coords)
        self._outlines[index] = replace(bag, features=torch.empty(len(bag), 0))
        bag = bag.rows(self._rows[index]) if index in self._rows else bag
        # Epochs visit bags at random, so evicting one for another would gain nothing.
        if bag.features.nbytes <= self._free_bytes:
            self._kept[index] = bag
            self._free_bytes -= bag.features.nbytes
        return bag

    def __iter__(self) -> Iterator[FeatureBag]:
        return self.visit(range(len(self)))

    def size_of(self, index: int) -> int:
        return len(self._outlines[index] if index in self._outlines else self[index])

    def draw_rows(self, index: int, count: int, rng: np.random.Generator) -> Integers:
        """Draw rows at random. A smaller bag repeats its rows evenly."""
        size = self.size_of(index)
        return np.resize(rng.choice(size, min(count, size), replace=False), count)

    def sample(self, index: int, rows: Integers) -> FeatureBag:
        """Return rows from `draw_rows`, reading no others."""
        if index in self._kept:
            return self._kept[index].rows(torch.from_numpy(rows))
        outline = self._outlines[index]
        sizes = [len(outline)] if outline.slides is None else outline.slides.bincount().tolist()
        if index not in self._readers:
            by_file = zip(self._paths[index], sizes, strict=True)
            self._readers[index] = [RowReader(path, patches=size) for path, size in by_file]
        readers, sample = self._readers[index], outline.rows(torch.from_numpy(rows))
        if sample.slides is None:
            return replace(sample, features=readers[0].read(rows))
        slides, starts = sample.slides.numpy(), np.cumsum([0, *sizes])
        by_slide = torch.cat([readers[one].read(rows[slides == one] - starts[one]) for one in np.unique(slides)])
        return replace(sample, features=by_slide[slides.argsort(kind="stable").argsort()])

    def holds(self, indices: Iterable[int]) -> bool:
        return all(index in self._kept for index in indices)

    @cached_property
    def moments(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The variance and the mean of each feature within each bag, both shaped [bags, width]."""
        # Small results that were kept one by one would strand the freed memory around them.
        moments = torch.empty(len(self), 2, self[0].features.shape[1])
        for own, bag in zip(moments, self, strict=True):
            own[0], own[1] = _moments(bag.features)
        return moments[:, 0], moments[:, 1]

    @property
    def spread(self) -> torch.Tensor:
        """Each feature's standard deviation. One that is nearly constant here must not be blown up in a later slide."""
        within, means = self.moments
        spread = (within.mean(dim=0) + means.var(dim=0, correction=0)).sqrt()
        return spread.clamp(min=0.1 * spread.mean().item() + 1e-12)

    def narrow(self, index: int, rows: torch.Tensor) -> None:
        """From now on this bag is only these rows."""
        self._rows[index] = rows
        if index in self._kept:
            self._free_bytes += self._kept.pop(index).features.nbytes

    def visit(self, order: Iterable[int]) -> Iterator[FeatureBag]:
        """Unless all bags are in memory, the next one is read while the caller works on this one."""
        if len(self._kept) == len(self):
            return map(self.__getitem__, order)
        return map_ahead(self.__getitem__, order, threads=1, ahead=1)


def _moments(features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """`var_mean` walks down each column in turn, which is slow once a bag outgrows the processor's cache."""
    if len(features) <= _ROWS_IN_CACHE:
        return torch.var_mean(features, dim=0, correction=0)
    origin = features[0].double()
    total, squares = torch.zeros(2, len(origin), dtype=torch.float64)
    room = origin.new_empty(_ROWS_IN_CACHE, len(origin))
    for block in features.split(_ROWS_IN_CACHE):
        away = room[: len(block)].copy_(block).sub_(origin)
        total += away.sum(dim=0)
        squares += away.square_().sum(dim=0)
    mean = total / len(features)
    return (squares / len(features) - mean**2).float(), (origin + mean).float()


class _Runs(NamedTuple):
    """Where a file has its rows uncompressed and one after another: each run's first row, and that row's place."""

    first_rows: Integers
    offsets: Integers
    dtype: torch.dtype


class RowReader:
    """It finds the rows' bytes once. HDF5 is slow to pick rows, and a mapped file reads far around each."""

    def __init__(self, path: Path, *, patches: int) -> None:
        self._path, self._stat = path, path.stat()
        ends = np.array([0, patches - 1])
        expected = _through_library(path, ends)
        self._width = expected.shape[1]
        self._runs = _runs_of_hdf5(path) if files.is_hdf5(path) else _runs_of_tensor(path)
        if self._runs and not self.read(ends).equal(expected):  # Such as another byte order.
            self._runs = None

    def read(self, rows: Integers) -> torch.Tensor:
        """Return float32 features. The rows may repeat, and be in any order."""
        if _stamp(self._path.stat()) != _stamp(self._stat):
            raise unreadable(f"{self._path} was written again.")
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
                    raise unreadable(f"{self._path} was written again.")
        return features.float()


def _through_library(path: Path, rows: Integers) -> torch.Tensor:
    if not files.is_hdf5(path):
        return files.stored_features(path, mapped=True)[rows].float()
    with open_hdf5(path) as file:
        dataset = files.features_dataset(file)
        patches, width = files.unpadded(dataset.shape)
        if patches == 1:
            return files.read_bag(path)[rows]
        before = (slice(None),) * dataset.shape.index(patches)
        distinct, places = np.unique(rows, return_inverse=True)
        return torch.from_numpy(dataset[*before, distinct].astype(np.float32, copy=False).reshape(-1, width)[places])


def _runs_of_tensor(path: Path) -> _Runs | None:
    if not (files.is_of_torch(path) and zipfile.is_zipfile(path)):
        return None
    features = files.stored_features(path, mapped=True)
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        entries = [one for one in archive.infolist() if one.file_size == one.compress_size == features.nbytes]
        if len(entries) != 1 or not features.is_contiguous() or features.untyped_storage().nbytes() != features.nbytes:
            return None
        file.seek(entries[0].header_offset)
        skipped = sum(_ZIP_ENTRY_HEADER.unpack(file.read(_ZIP_ENTRY_HEADER.size)))
        return _Runs(np.array([0]), np.array([file.tell() + skipped]), features.dtype)


def _runs_of_hdf5(path: Path) -> _Runs | None:
    with open_hdf5(path) as file:
        dataset = files.features_dataset(file)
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
