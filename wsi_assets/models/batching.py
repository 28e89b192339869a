"""What each step of training sees: one bag, samples of many, a batch of graphs, or single patches."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import cached_property
from itertools import starmap, zip_longest
from typing import TYPE_CHECKING, cast

import numpy as np
import torch

from wsi_assets.bags.feature_bag import FeatureBag
from wsi_assets.evaluation.weighted import Floats
from wsi_assets.models.aggregator import Aggregator
from wsi_assets.models.bag_set import BagSet
from wsi_assets.models.catalog import WHOLE_BAGS_AT_ONCE, row_of
from wsi_assets.recipes import ModelRecipe

if TYPE_CHECKING:
    from wsi_assets.models.nagcn import Nagcn
    from wsi_assets.models.patch_models import SameLabel

_FEWEST_SAMPLED, _MOST_SAMPLED, _FEWEST_STEPS = 16, 512, 4
_RANDOM_SLOTS = (5, 25)
_PATCHES_AT_ONCE, _PATCHES_PER_EPOCH = 512, 100_000


class Batches:
    def __init__(self, model: Aggregator, bags: BagSet, rng: np.random.Generator) -> None:
        self._model, self._bags, self._rng = model, bags, rng
        self._settings, self._objective = model.recipe.training, model.objective
        self._targets = model.objective.for_loss(bags.targets, bags.targets)

    def epoch(self) -> Iterator[torch.Tensor]:
        """Yield one loss per optimiser step."""
        match row_of(self._model.recipe).batching:
            case "solved":
                return iter([self._objective.loss(self._model.predict_all(self._bags), self._targets)])
            case "patches":
                return self._of_patches(cast("SameLabel", self._model))
            case "graphs":
                return self._of_graphs(cast("Nagcn", self._model))
        if self._settings.recipe != "batched":
            return self._of_single_bags(self._order())
        sampled = patches_to_sample(self._model.recipe, self._sizes)
        return self._of_samples(sampled) if sampled else self._of_whole_bags()

    def _order(self) -> list[int]:
        return draw_epoch(self._targets, self._rng, evenly=self._settings.weighted_sampling)

    def _of_single_bags(self, order: list[int]) -> Iterator[torch.Tensor]:
        model = self._model
        for index, bag in zip(order, self._bags.visit(order), strict=True):
            features = self._mixed(model.standardised(bag.features), index)
            yield model.loss(features, model.coords_of(bag), self._targets[index, None])

    def _of_whole_bags(self) -> Iterator[torch.Tensor]:
        losses = self._of_single_bags(order := self._order())
        for batch in np.array_split(order, math.ceil(len(order) / WHOLE_BAGS_AT_ONCE)):
            yield torch.stack([next(losses) for _ in batch]).mean()

    def _of_samples(self, patches: int) -> Iterator[torch.Tensor]:
        model, steps = self._model, math.ceil(len(self._bags) / self._settings.batch_bags)
        with ThreadPoolExecutor(1) as reader:
            for _ in range(math.ceil(_FEWEST_STEPS / steps)):  # A small cohort is gone through again, with new samples.
                batches = self._objective.batches(self._order(), self._targets, steps)
                upcoming = self._sampling(batches[0], patches, reader)
                for batch, following in zip_longest(batches, batches[1:]):
                    samples = upcoming()
                    features = model.standardised(torch.stack([sample.features for sample in samples]))
                    if self._settings.mean_mixing:
                        features = torch.stack(list(map(self._mixed, features, batch.tolist())))
                    if following is not None:
                        upcoming = self._sampling(following, patches, reader)
                    yield model.batch_loss(features, list(map(model.coords_of, samples)), self._targets[batch])

    def _sampling(self, batch: np.ndarray, patches: int, reader: Executor) -> Callable[[], list[FeatureBag]]:
        """Draw the rows now, so that a seed gives the same ones wherever the bags are. A disk is read meanwhile."""
        drawn = [(index, self._bags.draw_rows(index, patches, self._rng)) for index in batch.tolist()]

        def take() -> list[FeatureBag]:
            return list(starmap(self._bags.sample, drawn))

        return take if all(map(self._bags.is_in_memory, batch.tolist())) else reader.submit(take).result

    def _of_graphs(self, model: "Nagcn") -> Iterator[torch.Tensor]:
        order, rng = self._order(), self._rng
        # Batches of even size: one of a single slide would break the batch norm.
        steps = min(math.ceil(len(order) / model.settings.batch_slides), len(order) // 2)
        for batch in self._objective.batches(order, self._targets, steps):
            slots = int(rng.integers(*_RANDOM_SLOTS, endpoint=True)) if model.settings.sampling == "random" else None
            graphs = [(index, model.training_graph(self._bags, index, slots, rng)) for index in batch.tolist()]
            outputs = model.outputs_of(
                [graph._replace(nodes=self._mixed(graph.nodes, index)) for index, graph in graphs]
            )
            yield self._objective.loss(outputs, self._targets[batch])

    def _of_patches(self, model: "SameLabel") -> Iterator[torch.Tensor]:
        share = min(1.0, _PATCHES_PER_EPOCH / sum(self._sizes))
        drawn = [bag.features[torch.from_numpy(self._rng.random(len(bag)) < share)] for bag in self._bags]
        patches, targets = torch.cat(drawn), self._targets.repeat(list(map(len, drawn)))
        for batch in torch.from_numpy(self._rng.permutation(len(patches))).split(_PATCHES_AT_ONCE):
            yield self._objective.loss(model.patch_logits(model.standardised(patches[batch])), targets[batch.numpy()])

    def _mixed(self, features: torch.Tensor, index: int) -> torch.Tensor:
        """Shift a bag part of the way to another slide of its class, so that a slide's overall look is no cue."""
        if not (mixing := self._settings.mean_mixing):
            return features
        model, other = self._model, self._rng.choice(np.flatnonzero(self._targets == self._targets[index]))
        way = (model.bag_means[other] - model.bag_means[index]).to(model.device) / model.spread
        return features + self._rng.uniform(0, mixing) * way

    @cached_property
    def _sizes(self) -> list[int]:
        return [self._bags.size_of(index) for index in range(len(self._bags))]


def patches_to_sample(recipe: ModelRecipe, bag_sizes: Sequence[int]) -> int | None:
    """Return None where whole bags are taken. In detection a sample could miss a small focus."""
    if recipe.training.recipe != "batched":
        return None
    usual = int(np.clip(np.median(bag_sizes) * row_of(recipe).sampled_share, _FEWEST_SAMPLED, _MOST_SAMPLED))
    return recipe.training.sampled_patches or (None if recipe.task == "detection" else usual)


def draw_epoch(targets: Floats, rng: np.random.Generator, *, evenly: bool) -> list[int]:
    """Return the bags of one epoch: shuffled, or drawn with replacement so that classes are even."""
    if not evenly:
        return [int(index) for index in rng.permutation(len(targets))]
    weights = 1 / np.bincount(labels := targets.astype(int))[labels]
    return [int(index) for index in rng.choice(len(labels), len(labels), p=weights / weights.sum())]
