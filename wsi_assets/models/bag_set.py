"""Labelled bags for training: in memory as far as a budget allows, and read from disk beyond it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from wsi_assets.bags.feature_bag import FeatureBag, Integers, RowReader
from wsi_assets.evaluation.weighted import Floats
from wsi_assets.machine import map_ahead

_ROWS_IN_CACHE = 200


class BagSet:
    def __init__(
        self, files: Sequence[Sequence[Path]], targets: Floats, *, budget_bytes: int, with_coords: bool = False
    ) -> None:
        """`files` has those of each bag: one slide's, or all of a patient's."""
        self.targets = targets
        self.weights: Floats | None = None
        """How much each bag counts in training, where they differ."""
        self._files = files
        self._free_bytes = budget_bytes
        self._with_coords = with_coords
        self._kept: dict[int, FeatureBag] = {}
        self._outlines: dict[int, FeatureBag] = {}
        """Each bag that has been read, without its features."""
        self._rows: dict[int, torch.Tensor] = {}
        self._readers: dict[int, list[RowReader]] = {}

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> FeatureBag:
        if index in self._kept:
            return self._kept[index]
        bag = FeatureBag.read(self._files[index], with_coords=self._with_coords)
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
            by_file = zip(self._files[index], sizes, strict=True)
            self._readers[index] = [RowReader(path, patches=size) for path, size in by_file]
        readers, sample = self._readers[index], outline.rows(torch.from_numpy(rows))
        if sample.slides is None:
            return replace(sample, features=readers[0].read(rows))
        slides, starts = sample.slides.numpy(), np.cumsum([0, *sizes])
        by_slide = torch.cat([readers[one].read(rows[slides == one] - starts[one]) for one in np.unique(slides)])
        return replace(sample, features=by_slide[slides.argsort(kind="stable").argsort()])

    def is_in_memory(self, index: int) -> bool:
        return index in self._kept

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
