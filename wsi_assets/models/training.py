"""Train an aggregator, and keep the epoch that validates best or the mean of the later epochs."""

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

_AVERAGED_SHARE = 2 / 3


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
    """Leave `model` in eval mode with the weights that are kept."""
    settings = model.recipe.training
    model.prepare(bags, val)
    optimiser = torch.optim.Adam(
        model.parameters(),
        weight_decay=settings.weight_decay,
        decoupled_weight_decay=settings.recipe == "tuned",
        fused=True,
    )
    epochs: list[Epoch] = []
    best_loss, kept_epoch = math.inf, 0
    kept_weights: dict[str, torch.Tensor] = {}
    first_averaged = int(settings.max_epochs * (1 - _AVERAGED_SHARE))
    for number in range(settings.max_epochs):
        optimiser.param_groups[0]["lr"] = learning_rate(settings, number)
        epoch = Epoch(number, _train_epoch(model, bags, optimiser, rng), *_validate(model.eval(), val))
        if not math.isfinite(epoch.train_loss + (epoch.val_loss or 0)):
            raise WsiAssetsError(f"The loss is not finite in epoch {number}. Lower training.learning_rate.")
        epochs.append(epoch)
        on_epoch(epoch)
        if settings.average_weights and number > first_averaged:
            kept_epoch = number
            for name, value in model.state_dict().items():
                if value.is_floating_point():
                    kept_weights[name].lerp_(value, 1 / (number - first_averaged + 1))
        elif (
            epoch.val_loss is None
            or settings.average_weights
            or not settings.early_stopping
            or epoch.val_loss <= best_loss
        ):
            best_loss, kept_epoch, kept_weights = epoch.val_loss or 0, number, deepcopy(model.state_dict())
        elif number - kept_epoch >= settings.patience and number > settings.min_epochs:
            break
    model.load_state_dict(kept_weights)
    return History(epochs, kept_epoch)


def learning_rate(settings: Training, epoch: int) -> float:
    progress = epoch / settings.max_epochs
    factors = {
        "constant": 1.0,
        "steps": 0.1 ** ((progress >= 0.3) + (progress >= 0.7)),
        "cosine": 0.55 + 0.45 * math.cos(math.pi * progress),
    }
    return float(settings.learning_rate * factors[settings.schedule])


def _train_epoch(model: Aggregator, bags: BagSet, optimiser: torch.optim.Optimizer, rng: np.random.Generator) -> float:
    losses = []
    for loss in model.train().epoch_losses(bags, rng):
        if loss.requires_grad:
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).mean().item()


def _validate(model: Aggregator, bags: BagSet) -> tuple[float | None, float | None]:
    if len(bags) == 0:
        return None, None
    logits, labels = model.predict_all(bags), torch.tensor(bags.labels)
    return cross_entropy(logits, labels).item(), (logits.argmax(dim=1) == labels).double().mean().item()
