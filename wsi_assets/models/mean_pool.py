"""Logistic regression on a slide's mean feature: the baseline that an aggregator has to beat."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from wsi_assets.models.aggregator import Aggregator, Evidence
from wsi_assets.models.bag_set import BagSet
from wsi_assets.recipes import ModelRecipe

_INVERSE_PENALTIES = (0.001, 0.01, 0.1, 1.0, 10.0)
_WITHOUT_VALIDATION = 0.1


class MeanPool(Aggregator):
    def __init__(self, width: int, recipe: ModelRecipe) -> None:
        super().__init__(width, recipe)
        self.classifier = nn.Linear(width, len(recipe.classes))

    def forward(self, bag: torch.Tensor) -> torch.Tensor:
        return torch.as_tensor(self.classifier(bag.mean(dim=0)))

    def evidence(self, bag: torch.Tensor) -> Evidence:
        return Evidence("probability", self.classifier(bag).softmax(dim=1).T)

    def prepare(self, bags: BagSet, val: BagSet) -> None:
        """Solve it outright, with the penalty that validates best."""
        from sklearn.linear_model import LogisticRegression  # Slow to import, and scoring does not need it.
        from sklearn.metrics import log_loss

        super().prepare(bags, val)
        means, val_means = ([self.standardised(bag).mean(dim=0).tolist() for bag, _ in part] for part in (bags, val))
        class_weight = "balanced" if self.recipe.training.weighted_sampling else None
        fits = [
            LogisticRegression(C=inverse, class_weight=class_weight, max_iter=2000).fit(means, bags.labels)
            for inverse in (_INVERSE_PENALTIES if val_means else [_WITHOUT_VALIDATION])
        ]
        if val_means:
            fits.sort(key=lambda fit: log_loss(val.labels, fit.predict_proba(val_means), labels=fit.classes_))
        for parameter, solved in ((self.classifier.weight, fits[0].coef_), (self.classifier.bias, fits[0].intercept_)):
            # With two classes scikit-learn gives the second's row alone.
            parameter.data.zero_()[-len(solved) :] = torch.from_numpy(solved)

    def epoch_losses(self, bags: BagSet, rng: np.random.Generator) -> Iterator[torch.Tensor]:
        """Give the training loss without a gradient: nothing is left to learn."""
        return (self.loss(self.standardised(bag), label).detach() for bag, label in bags)
