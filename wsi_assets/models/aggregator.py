"""What every model offers."""

from pkgutil import resolve_name

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn.functional import cross_entropy

from wsi_assets.models.catalog import MODELS
from wsi_assets.recipes import ModelRecipe

HIDDEN = 512


class Aggregator(nn.Module):
    """Subclasses build their layers in `__init__` and give `forward`: a bag [patches, width] to logits."""

    def __init__(self, width: int, recipe: ModelRecipe) -> None:
        super().__init__()
        self.width = width
        self.recipe = recipe

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def drop(self, values: torch.Tensor, *, times: int = 1) -> torch.Tensor:
        """Apply the recipe's dropout while training. On a CPU this takes half the time of PyTorch's own."""
        kept = (1 - self.recipe.training.dropout) ** times
        return values * torch.rand_like(values).lt_(kept).div_(kept) if self.training and kept < 1 else values

    def loss(self, bag: torch.Tensor, label: int) -> torch.Tensor:
        """Return what one training step minimises."""
        return bag_loss(self(bag), label)

    @torch.inference_mode()
    def predict(self, bag: torch.Tensor) -> torch.Tensor:
        """Return the logits, on the CPU. The model must be in eval mode."""
        logits: torch.Tensor = self(bag.to(self.device))
        return logits.cpu()

    def probabilities(self, bag: torch.Tensor) -> NDArray[np.float64]:
        return self.predict(bag).double().softmax(dim=0).numpy()


def bag_loss(logits: torch.Tensor, label: int) -> torch.Tensor:
    return cross_entropy(logits, torch.tensor(label, device=logits.device))


def xavier_linear(inputs: int, outputs: int, *, copies: int = 1) -> nn.Linear:
    """Return `copies` Xavier-normal layers stacked into one, which costs a single multiplication."""
    layer = nn.Linear(inputs, outputs * copies)
    nn.init.normal_(layer.weight, std=(2 / (inputs + outputs)) ** 0.5)
    nn.init.zeros_(layer.bias)
    return layer


def build_model(width: int, recipe: ModelRecipe) -> Aggregator:
    network: type[Aggregator] = resolve_name(MODELS[recipe.model].network)
    return network(width, recipe)


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
