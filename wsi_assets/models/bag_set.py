"""Labelled bags for training: in memory as far as a budget allows, and read from disk beyond it."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from wsi_assets.bags.files import read_bag


class BagSet:
    def __init__(self, paths: Sequence[Path], labels: Sequence[int], *, budget_bytes: int) -> None:
        self.labels = list(labels)
        self._paths = list(paths)
        self._free_bytes = budget_bytes
        self._kept: dict[int, torch.Tensor] = {}
        self._rows: dict[int, torch.Tensor] = {}

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        if index in self._kept:
            return self._kept[index]
        bag = read_bag(self._paths[index])[self._rows.get(index, slice(None))]
        # Epochs visit bags at random, so evicting one for another would gain nothing.
        if bag.nbytes <= self._free_bytes:
            self._kept[index] = bag
            self._free_bytes -= bag.nbytes
        return bag

    def __iter__(self) -> Iterator[tuple[torch.Tensor, int]]:
        return self.visit(range(len(self)))

    def narrow(self, index: int, rows: torch.Tensor) -> None:
        """From now on this bag is only these rows."""
        self._rows[index] = rows
        if index in self._kept:
            self._free_bytes += self._kept.pop(index).nbytes

    def visit(self, order: Iterable[int]) -> Iterator[tuple[torch.Tensor, int]]:
        """Yield bags with their labels, reading the next one while the caller works on this one."""
        indices = list(order)
        with ThreadPoolExecutor(1) as reader:
            upcoming = None
            for position, index in enumerate(indices, start=1):
                bag = upcoming.result() if upcoming else self[index]
                on_disk = position < len(indices) and indices[position] not in self._kept
                upcoming = reader.submit(self.__getitem__, indices[position]) if on_disk else None
                yield bag, self.labels[index]
