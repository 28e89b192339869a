"""Train an aggregator one bag at a time, and keep the epoch that validates best."""

import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from wsi_assets.errors import WsiAssetsError
from wsi_assets.models.aggregator import Aggregator
from wsi_assets.models.bag_set import BagSet
from wsi_assets.recipes import Training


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


def train(
    model: Aggregator, bags: BagSet, val: BagSet, *, rng: np.random.Generator, on_epoch: Callable[[Epoch], None]
) -> History:
    """Leave `model` in eval mode with the weights of the kept epoch."""
    settings = model.recipe.training
    optimiser = torch.optim.Adam(
        model.parameters(), lr=settings.learning_rate, weight_decay=settings.weight_decay, fused=True
    )
    epochs: list[Epoch] = []
    best_loss, kept_epoch, kept_weights = math.inf, 0, {}
    for number in range(settings.max_epochs):
        model.train()
        total = torch.zeros((), device=model.device)
        for bag, label in bags.visit(draw_epoch(bags.labels, settings, rng)):
            optimiser.zero_grad()
            loss = model.loss(bag.to(model.device), label)
            loss.backward()
            optimiser.step()
            total += loss.detach()
        epoch = Epoch(number, total.item() / len(bags), *_validate(model.eval(), val))
        if not math.isfinite(epoch.train_loss + (epoch.val_loss or 0)):
            raise WsiAssetsError(f"The loss is not finite in epoch {number}. Lower training.learning_rate.")
        epochs.append(epoch)
        on_epoch(epoch)
        if epoch.val_loss is None or not settings.early_stopping or epoch.val_loss <= best_loss:
            best_loss, kept_epoch, kept_weights = epoch.val_loss or 0, number, deepcopy(model.state_dict())
        elif number - kept_epoch >= settings.patience and number > settings.min_epochs:
            break
    model.load_state_dict(kept_weights)
    return History(epochs, kept_epoch)


def draw_epoch(labels: list[int], settings: Training, rng: np.random.Generator) -> list[int]:
    """Return the bags of one epoch: shuffled, or drawn with replacement so that classes are even."""
    if not settings.weighted_sampling:
        return [int(index) for index in rng.permutation(len(labels))]
    weights = 1 / np.bincount(labels)[labels]
    return [int(index) for index in rng.choice(len(labels), len(labels), p=weights / weights.sum())]


def _validate(model: Aggregator, bags: BagSet) -> tuple[float | None, float | None]:
    if len(bags) == 0:
        return None, None
    logits, labels = torch.stack([model.predict(bag) for bag, _ in bags]), torch.tensor(bags.labels)
    return cross_entropy(logits, labels).item(), (logits.argmax(dim=1) == labels).double().mean().item()
