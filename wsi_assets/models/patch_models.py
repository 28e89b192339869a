"""The CLAM paper's baselines, which classify each patch on its own: MIL, mMIL and SL."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from wsi_assets.models.aggregator import HIDDEN, Aggregator, Evidence, xavier_linear
from wsi_assets.models.bag_set import BagSet
from wsi_assets.recipes import ModelRecipe

_SL_BATCH, _SL_PATCHES_PER_EPOCH = 512, 100_000


class _PatchClassifier(Aggregator):
    def __init__(self, width: int, recipe: ModelRecipe) -> None:
        super().__init__(width, recipe)
        self.embedding = xavier_linear(width, HIDDEN)
        self.classifier = xavier_linear(HIDDEN, len(recipe.classes))

    def patch_logits(self, patches: torch.Tensor) -> torch.Tensor:
        return torch.as_tensor(self.classifier(self.drop(self.embedding(patches).relu_())))

    def evidence(self, bag: torch.Tensor) -> Evidence:
        return Evidence("probability", self.patch_logits(bag).softmax(dim=1).T)


class Mil(_PatchClassifier):
    """The slide is its most positive patch."""

    def forward(self, bag: torch.Tensor) -> torch.Tensor:
        logits = self.patch_logits(bag)
        return logits[logits.detach().diff().argmax()]


class MulticlassMil(_PatchClassifier):
    """The slide is its most confident patch."""

    def forward(self, bag: torch.Tensor) -> torch.Tensor:
        logits = self.patch_logits(bag)
        return logits[logits.detach().log_softmax(dim=1).amax(dim=1).argmax()]


class SameLabel(_PatchClassifier):
    """Every patch learns its slide's label, and the slide is the mean of its patches' probabilities."""

    def forward(self, bag: torch.Tensor) -> torch.Tensor:
        return self.patch_logits(bag).log_softmax(dim=1).logsumexp(dim=0) - math.log(len(bag))

    def prepare(self, bags: BagSet, val: BagSet) -> None:
        super().prepare(bags, val)
        self._share = min(1.0, _SL_PATCHES_PER_EPOCH / sum(len(bag) for bag, _ in bags))

    def epoch_losses(self, bags: BagSet, rng: np.random.Generator) -> Iterator[torch.Tensor]:
        drawn = [(bag[torch.from_numpy(rng.random(len(bag)) < self._share)], label) for bag, label in bags]
        patches = torch.cat([bag for bag, _ in drawn])
        labels = torch.cat([torch.full((len(bag),), label) for bag, label in drawn])
        for batch in torch.from_numpy(rng.permutation(len(patches))).split(_SL_BATCH):
            yield cross_entropy(self.patch_logits(self.standardised(patches[batch])), labels[batch].to(self.device))
