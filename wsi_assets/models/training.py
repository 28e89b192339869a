"""Train an aggregator: what each step sees, and which epoch, or which mean of epochs, is kept."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import starmap, zip_longest
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch.optim.adam import adam

from wsi_assets.bags.feature_bag import BagSet, FeatureBag
from wsi_assets.errors import WsiAssetsError
from wsi_assets.evaluation.weighted import Floats
from wsi_assets.models.aggregator import Aggregator
from wsi_assets.models.catalog import WHOLE_BAGS_AT_ONCE, row_of
from wsi_assets.recipes import ModelRecipe, Training

if TYPE_CHECKING:
    from wsi_assets.models.baselines import PatchClassifier
    from wsi_assets.models.nagcn import Nagcn

_FEWEST_SAMPLED, _MOST_SAMPLED, _FEWEST_STEPS = 16, 512, 4
_RANDOM_SLOTS = (5, 25)
_PATCHES_AT_ONCE, _PATCHES_PER_EPOCH = 512, 100_000
_AVERAGED_SHARE, _WARMING_SHARE = 2 / 3, 0.1


@dataclass(frozen=True)
class Epoch:
    epoch: int
    train_loss: float
    val_loss: float | None
    val_accuracy: float | None


@dataclass(frozen=True)
class History:
    epochs: list[Epoch]
    kept_epoch: int


class Adam:
    """PyTorch's own step. Its class imports the compiler, which takes each worker longer than a small fold does."""

    def __init__(self, model: torch.nn.Module, settings: Training) -> None:
        self.learning_rate, is_adamw = settings.learning_rate, settings.recipe != "paper"
        usual = partial(adam, beta1=0.9, beta2=0.999, eps=1e-8, fused=True, amsgrad=False, maximize=False)
        self._adam = partial(usual, weight_decay=settings.weight_decay, decoupled_weight_decay=is_adamw)
        self._state = {
            weight: (torch.zeros_like(weight), torch.zeros_like(weight), torch.zeros((), device=weight.device))
            for weight in model.parameters()
        }

    @torch.no_grad()
    def step(self) -> None:
        """Use up the gradients."""
        used = [(weight, weight.grad, *state) for weight, state in self._state.items() if weight.grad is not None]
        weights, gradients, means, squares, steps = ([row[column] for row in used] for column in range(5))
        self._adam(weights, gradients, means, squares, [], steps, lr=self.learning_rate)
        for weight in weights:
            weight.grad = None


def train(
    model: Aggregator, bags: BagSet, val: BagSet, *, rng: np.random.Generator, on_epoch: Callable[[Epoch], None]
) -> History:
    """Leave `model` in eval mode with the weights that are kept."""
    settings = model.recipe.training
    model.prepare(bags, val)
    batches = _Batches(model, bags, rng)
    keeps_best = settings.early_stopping and not settings.average_weights and model.objective.can_choose_by(val.targets)
    optimiser = Adam(model, settings)
    epochs: list[Epoch] = []
    best_loss, kept_epoch = math.inf, 0
    kept_weights: dict[str, torch.Tensor] = {}
    first_averaged = int(settings.max_epochs * (1 - _AVERAGED_SHARE))
    for number in range(settings.max_epochs):
        optimiser.learning_rate = learning_rate(settings, number)
        train_loss = _train_epoch(model, batches.epoch(), optimiser)
        epoch = Epoch(number, train_loss, *_validate(model.eval(), val, bags.targets))
        if not math.isfinite(epoch.train_loss + (epoch.val_loss or 0)):
            raise WsiAssetsError(f"The loss is not finite in epoch {number}. Lower training.learning_rate.")
        epochs.append(epoch)
        on_epoch(epoch)
        if settings.average_weights and number > first_averaged:
            kept_epoch = number
            for name, value in model.state_dict().items():
                if value.is_floating_point():
                    kept_weights[name].lerp_(value, 1 / (number - first_averaged + 1))
        elif not keeps_best or (epoch.val_loss or 0) <= best_loss:
            best_loss, kept_epoch, kept_weights = epoch.val_loss or 0, number, deepcopy(model.state_dict())
        elif number - kept_epoch >= settings.patience and number > settings.min_epochs:
            break
    model.load_state_dict(kept_weights)
    scale = model.objective.output_scale(bags.targets, lambda: model.scaled(model.predict_all(bags)))
    model.output_scale.copy_(torch.tensor(scale, dtype=torch.float64))
    return History(epochs, kept_epoch)


def learning_rate(settings: Training, epoch: int) -> float:
    progress = epoch / settings.max_epochs
    cosine = math.cos(math.pi * progress)
    factors = {
        "constant": 1.0,
        "steps": 0.1 ** ((progress >= 0.3) + (progress >= 0.7)),
        "cosine": 0.55 + 0.45 * cosine,
        "one_cycle": min((epoch + 1) / (1 + _WARMING_SHARE * settings.max_epochs), 0.5 + 0.5 * cosine),
    }
    return float(settings.learning_rate * factors[settings.schedule])


def _train_epoch(model: Aggregator, losses: Iterator[torch.Tensor], optimiser: Adam) -> float:
    model.train()
    seen = []
    for loss in losses:
        if loss.requires_grad:
            loss.backward()
            optimiser.step()
        seen.append(loss.detach())
    return torch.stack(seen).mean().item()


def _validate(model: Aggregator, val: BagSet, training: Floats) -> tuple[float | None, float | None]:
    """The validation bags are one batch, and so one risk set."""
    if len(val) == 0:
        return None, None
    objective, outputs = model.objective, model.predict_all(val)
    loss = objective.loss(outputs, objective.for_loss(val.targets, training)).item()
    if not objective.classes:
        return loss, None
    return loss, float(np.mean(objective.decode(model.scaled(outputs)).argmax(axis=1) == val.targets))


class _Batches:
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
                return self._of_patches(cast("PatchClassifier", self._model))
            case "graphs":
                return self._of_graphs(cast("Nagcn", self._model))
        if self._settings.recipe != "batched":
            return self._of_single_bags(self._order())
        sampled = patches_to_sample(self._model.recipe, self._sizes)
        return self._of_samples(sampled) if sampled else self._of_whole_bags()

    def _order(self) -> list[int]:
        return draw_epoch(self._targets, self._rng, evenly=self._settings.weighted_sampling, weights=self._bags.weights)

    def _of_single_bags(self, order: list[int]) -> Iterator[torch.Tensor]:
        model = self._model
        for index, bag in zip(order, self._bags.visit(order), strict=True):
            features = self._mixed(model.standardised(bag.features), index)
            yield model.loss(features[None], [model.usable_coords(bag.coords_um)], self._targets[index, None])

    def _of_whole_bags(self) -> Iterator[torch.Tensor]:
        order = self._order()
        losses = self._of_single_bags(order)
        for batch in np.array_split(order, math.ceil(len(order) / WHOLE_BAGS_AT_ONCE)):
            yield torch.stack([next(losses) for _ in batch]).mean()

    def _of_samples(self, patches: int) -> Iterator[torch.Tensor]:
        model, steps = self._model, math.ceil(len(self._bags) / self._settings.batch_bags)
        with ThreadPoolExecutor(1) as reader:
            for _ in range(passes_in_an_epoch(model.recipe, self._sizes)):
                batches = self._objective.batches(self._order(), self._targets, steps)
                upcoming = self._sampling(batches[0], patches, reader)
                for batch, following in zip_longest(batches, batches[1:]):
                    samples = upcoming()
                    features = model.standardised(torch.stack([sample.features for sample in samples]))
                    if self._settings.mean_mixing:
                        features = torch.stack(list(map(self._mixed, features, batch.tolist())))
                    if following is not None:
                        upcoming = self._sampling(following, patches, reader)
                    coords = [model.usable_coords(sample.coords_um) for sample in samples]
                    yield model.loss(features, coords, self._targets[batch])

    def _sampling(self, batch: np.ndarray, patches: int, reader: Executor) -> Callable[[], list[FeatureBag]]:
        """Draw the rows now, so that a seed gives the same ones wherever the bags are. A disk is read meanwhile."""
        drawn = [(index, self._bags.draw_rows(index, patches, self._rng)) for index in batch.tolist()]

        def take() -> list[FeatureBag]:
            return list(starmap(self._bags.sample, drawn))

        return take if self._bags.holds(batch.tolist()) else reader.submit(take).result

    def _of_graphs(self, model: "Nagcn") -> Iterator[torch.Tensor]:
        order, rng = self._order(), self._rng
        # Batches of even size: one of a single slide would break the batch norm.
        steps = min(math.ceil(len(order) / model.settings.batch_slides), len(order) // 2)
        for batch in self._objective.batches(order, self._targets, steps):
            slots = int(rng.integers(*_RANDOM_SLOTS, endpoint=True)) if model.settings.sampling == "random" else None
            graphs = [(index, model.training_graph(self._bags, index, slots, rng)) for index in batch.tolist()]
            mixed = [graph._replace(nodes=self._mixed(graph.nodes, index)) for index, graph in graphs]
            yield self._objective.loss(model.outputs_of(mixed), self._targets[batch])

    def _of_patches(self, model: "PatchClassifier") -> Iterator[torch.Tensor]:
        weights = np.ones(len(self._bags)) if self._bags.weights is None else self._bags.weights
        shares = weights * min(1 / weights.max(), _PATCHES_PER_EPOCH / (weights @ self._sizes))
        by_bag = zip(self._bags, shares, strict=True)
        drawn = [bag.features[torch.from_numpy(self._rng.random(len(bag)) < share)] for bag, share in by_bag]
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


def passes_in_an_epoch(recipe: ModelRecipe, bag_sizes: Sequence[int]) -> int:
    """A small cohort is gone through again, with new samples."""
    if row_of(recipe).batching in {"solved", "patches", "graphs"} or not patches_to_sample(recipe, bag_sizes):
        return 1
    return math.ceil(_FEWEST_STEPS / math.ceil(len(bag_sizes) / recipe.training.batch_bags))


def draw_epoch(targets: Floats, rng: np.random.Generator, *, evenly: bool, weights: Floats | None = None) -> list[int]:
    """Return the bags of one epoch: shuffled, or drawn with replacement by weight or so that classes are even."""
    count = len(targets)
    if evenly:
        weights = evened(np.ones(count) if weights is None else weights, targets)
    drawn = rng.permutation(count) if weights is None else rng.choice(count, count, p=weights / weights.sum())
    return [int(index) for index in drawn]


def evened(weights: Floats, labels: Floats) -> Floats:
    """Scale the weights so that those of each class sum to 1."""
    classes = labels.astype(int)
    return np.asarray(weights / np.bincount(classes, weights)[classes])
