"""Estimate the time and space of what is left to do, from short trials on this machine."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

from wsi_assets.stages import machine, probes
from wsi_assets.stages.orders import Bag, FeaturesOrder, FoldOrder, HiDiscOrder, MaskOrder, Order
from wsi_assets.stages.task import Task

_T = TypeVar("_T")
_SAMPLED_SLIDES, _SAMPLED_BAGS = 6, 12
_MASK_BYTES, _CHECKPOINT_BYTES, _ENCODER_BYTES = 200_000, 4_000_000, 100_000_000
_BOOKKEEPING_S = 0.04


class Cost(NamedTuple):
    asset: str
    tasks: int
    seconds: float
    bytes: float


class Forecast:
    """`call` runs a probe in a worker. `areas_mm2` holds each readable slide's scanned area, by fingerprint."""

    def __init__(self, tasks: Sequence[Task], areas_mm2: Mapping[str, float], call: Callable[..., Any]) -> None:
        self._tasks = list({task.artifact: task for task in tasks}.values())
        self._areas_mm2, self._call = areas_mm2, call
        self._orders = {task.artifact.key: task.order for task in tasks}
        self._trials: dict[object, Any] = {}

    def encoders(self) -> dict[str, tuple[float, int]]:
        """Load each encoder that the study does not train. Return its seconds per patch, and its width."""
        orders = {task.asset.partition("/")[2]: task.order for task in self._tasks}
        return {
            name: self._encoder(order) for name, order in orders.items() if name and isinstance(order, FeaturesOrder)
        }

    def costs(self) -> Iterator[Cost]:
        by_asset = defaultdict(list)
        for task in self._tasks:
            if not task.artifact.record():
                by_asset[task.asset].append(self._cost(task.order))
        for asset, costs in by_asset.items():
            seconds, size = map(sum, zip(*costs, strict=True))
            yield Cost(asset, len(costs), seconds + _BOOKKEEPING_S * len(costs), size)

    def _cost(self, order: Order) -> tuple[float, float]:
        match order:
            case MaskOrder():
                return self._tissue[1] / machine.cores(), _MASK_BYTES
            case FeaturesOrder():
                patches, (pace, width) = self._patches(order), self._encoder(order)
                return patches * pace, patches * (4 * width + 16)
            case HiDiscOrder():
                images = order.settings.iterations * order.settings.batch_images
                return images * self._pretraining(order)[0], _ENCODER_BYTES
            case FoldOrder():
                return self._training(order) / machine.cores(), _CHECKPOINT_BYTES
        return 0, 0

    @cached_property
    def _tissue(self) -> tuple[float, float]:
        """The share of a scan that is tissue, and the seconds to find it."""
        orders = (task.order for task in self._tasks)
        masks = [
            order for order in orders if isinstance(order, MaskOrder) and order.slide.fingerprint in self._areas_mm2
        ]
        trials = [self._call(probes.tissue_share, order) for order in _spread(masks, _SAMPLED_SLIDES)] or [(0, 0)]
        return fmean(share for share, _ in trials), fmean(seconds for _, seconds in trials)

    def _patches(self, order: FeaturesOrder) -> float:
        if record := order.patch_bag.record():
            return float(record.summary.get("patches", 0))
        patch_mm2 = (order.tiling.mpp * order.tiling.patch_px / 1000) ** 2
        return self._areas_mm2.get(order.slide.fingerprint, 0) * self._tissue[0] / patch_mm2

    def _encoder(self, order: FeaturesOrder) -> tuple[float, int]:
        if order.weights and isinstance(trained := self._orders.get(order.weights.fingerprint), HiDiscOrder):
            _, pace, width = self._pretraining(trained)
        else:
            pace, width = self._once((order.encoder, order.weights), probes.encoder_pace, order)
        return pace, width

    def _pretraining(self, order: HiDiscOrder) -> Any:
        return self._once(order.encoder, probes.pretraining_pace, order)

    def _training(self, order: FoldOrder) -> float:
        bags = [example.bag for example in order.examples if example.bag]
        if not (shapes := [shape for bag in _spread(bags, _SAMPLED_BAGS) if (shape := self._shape(bag))[0]]):
            return 0
        patches, width = max(1, round(fmean(shape[0] for shape in shapes))), shapes[0][1]
        pace = self._once(
            (order.recipe.model, width, patches.bit_length()), probes.training_pace, order.recipe, patches, width
        )
        settings = order.recipe.training
        stops = settings.early_stopping and not settings.average_weights
        epochs = min(settings.max_epochs, settings.min_epochs + settings.patience) if stops else settings.max_epochs
        return float(pace * len(bags) * epochs)

    def _shape(self, bag: Bag) -> tuple[float, int]:
        if bag.features and isinstance(order := self._orders[bag.key], FeaturesOrder):
            return self._patches(order), self._encoder(order)[1]
        patches, width = self._once(bag.key, probes.bag_shape, bag.path)
        return patches, width

    def _once(self, name: object, probe: Callable[..., Any], *arguments: object) -> Any:
        if name not in self._trials:
            self._trials[name] = self._call(probe, *arguments)
        return self._trials[name]


def _spread(items: Sequence[_T], count: int) -> Sequence[_T]:
    return items[:: math.ceil(len(items) / count) or 1]
