"""What every model offers."""

from collections.abc import Iterator
from pkgutil import resolve_name
from typing import ClassVar, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn.functional import cross_entropy

from wsi_assets.models.bag_set import BagSet
from wsi_assets.models.catalog import MODELS
from wsi_assets.recipes import ModelRecipe, Training

HIDDEN = 512


class Evidence(NamedTuple):
    """What a model can say of each patch."""

    kind: Literal["attention", "probability", "word"]
    values: torch.Tensor
    """Shaped [classes, patches]. Attention is raw, before its softmax."""


class Embedded(NamedTuple):
    """A slide and its patches in the model's own space, and the class that it gives each patch, if any."""

    slide: torch.Tensor
    patches: torch.Tensor
    calls: list[str | None]


class Aggregator(nn.Module):
    """A subclass builds its layers in `__init__`, and gives `forward` and `evidence`. The rest has defaults.

    `forward` turns a bag [patches, width] into logits. It, `loss` and `evidence` take bags from `standardised`.
    """

    centre: torch.Tensor
    spread: torch.Tensor
    most_dropout_masks: ClassVar[int | None] = None
    """A CPU draws slowly, so a larger bag's rows may share this many fresh masks."""

    def __init__(self, width: int, recipe: ModelRecipe) -> None:
        super().__init__()
        self.width = width
        self.recipe = recipe
        self.register_buffer("centre", torch.zeros(width), persistent=recipe.training.standardise)
        self.register_buffer("spread", torch.ones(width), persistent=recipe.training.standardise)

    @property
    def device(self) -> torch.device:
        return self.centre.device

    def evidence(self, bag: torch.Tensor) -> Evidence:
        raise NotImplementedError

    def votes(self, bag: torch.Tensor) -> Evidence:
        """A model with attention also says what it would call each patch on its own."""
        return self.evidence(bag)

    def loss(self, bag: torch.Tensor, label: int) -> torch.Tensor:
        return self.bag_loss(self(bag), label)

    def prepare(self, bags: BagSet, val: BagSet) -> None:
        """Learn what needs no gradient, before the first epoch."""
        if self.recipe.training.standardise or self.recipe.training.mean_mixing:
            moments = torch.stack([torch.stack(torch.var_mean(bag, dim=0, correction=0)) for bag, _ in bags])
            within, self._bag_means = moments.unbind(dim=1)
        if self.recipe.training.standardise:
            means = self._bag_means
            spread = (within.mean(dim=0) + means.var(dim=0, correction=0)).sqrt()
            self.centre.copy_(means.mean(dim=0))
            # A feature that is nearly constant in training must not be blown up in a later slide.
            self.spread.copy_(spread.clamp(min=0.1 * spread.mean().item() + 1e-12))

    def epoch_losses(self, bags: BagSet, rng: np.random.Generator) -> Iterator[torch.Tensor]:
        """Yield one loss per optimiser step."""
        order = draw_epoch(bags.labels, self.recipe.training, rng)
        for index, (bag, label) in zip(order, bags.visit(order), strict=True):
            yield self.loss(self.mixed(self.standardised(bag), index, bags.labels, rng), label)

    def mixed(self, bag: torch.Tensor, index: int, labels: list[int], rng: np.random.Generator) -> torch.Tensor:
        """Shift a bag part of the way to another slide of its class, so that a slide's overall look is no cue."""
        if not (mixing := self.recipe.training.mean_mixing):
            return bag
        other = rng.choice(np.flatnonzero(np.equal(labels, labels[index])))
        way = (self._bag_means[other] - self._bag_means[index]).to(self.device) / self.spread
        return bag + rng.uniform(0, mixing) * way

    def standardised(self, bag: torch.Tensor) -> torch.Tensor:
        bag = bag.to(self.device)
        return (bag - self.centre).div_(self.spread) if self.recipe.training.standardise else bag

    def drop(self, values: torch.Tensor, *, times: int = 1) -> torch.Tensor:
        """Apply the recipe's dropout while training."""
        kept = (1 - self.recipe.training.dropout) ** times
        if not self.training or kept == 1:
            return values
        masks = torch.rand_like(values[: self.most_dropout_masks]).lt_(kept).div_(kept)
        if len(masks) < len(values):
            masks = masks.index_select(0, torch.randint(len(masks), (len(values),), device=self.device))
        return values * masks

    def bag_loss(self, logits: torch.Tensor, label: int) -> torch.Tensor:
        return cross_entropy(logits, torch.tensor(label, device=logits.device))

    @torch.inference_mode()
    def predict(self, bag: torch.Tensor) -> torch.Tensor:
        """Return the logits, on the CPU. The model must be in eval mode."""
        return torch.as_tensor(self(self.standardised(bag))).cpu()

    def predict_all(self, bags: BagSet) -> torch.Tensor:
        return torch.stack([self.predict(bag) for bag, _ in bags])

    def probabilities(self, bag: torch.Tensor) -> NDArray[np.float64]:
        return self.predict(bag).double().softmax(dim=0).numpy()

    @torch.inference_mode()
    def explain(self, bag: torch.Tensor, *, votes: bool = False) -> Evidence:
        kind, values = (self.votes if votes else self.evidence)(self.standardised(bag))
        return Evidence(kind, values.cpu())

    def embed(self, bag: torch.Tensor) -> Embedded:
        kind, values = self.explain(bag)
        calls = [self.recipe.classes[best] if kind == "probability" else None for best in values.argmax(dim=0).tolist()]
        return Embedded(bag.mean(dim=0), bag, calls)


def draw_epoch(labels: list[int], settings: Training, rng: np.random.Generator) -> list[int]:
    """Return the bags of one epoch: shuffled, or drawn with replacement so that classes are even."""
    if not settings.weighted_sampling:
        return [int(index) for index in rng.permutation(len(labels))]
    weights = 1 / np.bincount(labels)[labels]
    return [int(index) for index in rng.choice(len(labels), len(labels), p=weights / weights.sum())]


def xavier_linear(inputs: int, outputs: int, *, copies: int = 1) -> nn.Linear:
    """Return `copies` Xavier-normal layers stacked into one, which costs a single multiplication."""
    layer = nn.Linear(inputs, outputs * copies)
    nn.init.normal_(layer.weight, std=(2 / (inputs + outputs)) ** 0.5)
    nn.init.zeros_(layer.bias)
    return layer


def build_model(width: int, recipe: ModelRecipe) -> Aggregator:
    network: type[Aggregator] = resolve_name(f"{__package__}.{MODELS[recipe.model].network}")
    return network(width, recipe)


def best_device(turn: int = 0) -> torch.device:
    """Work that runs side by side takes the GPUs in turn."""
    return torch.device("cuda", turn % torch.cuda.device_count()) if torch.cuda.is_available() else torch.device("cpu")
