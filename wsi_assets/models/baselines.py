"""What an aggregator has to beat: no image at all, the mean feature, and the CLAM paper's MIL, mMIL and SL."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from wsi_assets.bags.feature_bag import BagSet
from wsi_assets.evaluation.weighted import Floats
from wsi_assets.models.aggregator import Aggregator, Evidence, xavier_linear
from wsi_assets.objectives.covariate_head import fit_linear
from wsi_assets.recipes import ModelRecipe

_INVERSE_PENALTIES, _WITHOUT_VALIDATION = (0.001, 0.01, 0.1, 1.0, 10.0), 0.1
_OUTCOME_PENALTIES = (3000.0, 1000.0, 300.0, 100.0, 30.0, 3.0)
"""Outcomes are noisier than subtypes. Without validation, the penalty is the number of features."""


class Blind(Aggregator):
    def __init__(self, width: int, recipe: ModelRecipe) -> None:
        super().__init__(width, recipe)
        self.nothing = torch.nn.Parameter(torch.zeros(self.objective.outputs))

    def forward(self, features: Tensor, coords: Tensor | None = None) -> Tensor:
        return self.nothing.detach().clone()


class MeanPool(Aggregator):
    def __init__(self, width: int, recipe: ModelRecipe) -> None:
        super().__init__(width, recipe)
        self.classifier = nn.Linear(width, self.objective.outputs)

    def forward(self, features: Tensor, coords: Tensor | None = None) -> Tensor:
        return torch.as_tensor(self.classifier(features.mean(dim=0)))

    def evidence(self, features: Tensor, coords: Tensor | None = None) -> Evidence:
        return self.patch_predictions(self.classifier(features))

    def prepare(self, bags: BagSet, val: BagSet) -> None:
        """Solve it outright, with the penalty that validates best."""
        super().prepare(bags, val)
        means, val_means = (
            np.array([self.standardised(bag.features).mean(dim=0).tolist() for bag in part]) for part in (bags, val)
        )
        objective, can_choose = self.objective, self.objective.can_choose_by(val.targets)
        targets = objective.for_loss(bags.targets, bags.targets)
        copies = np.ones(len(bags), int) if bags.weights is None else np.rint(bags.weights / bags.weights.min())
        means, targets = (own.repeat(copies.astype(int), axis=0) for own in (means, targets))  # Any loss takes these.
        if self.recipe.outcome:
            penalties = _OUTCOME_PENALTIES if can_choose else [self.width]
            fits = [fit_linear(objective, means, targets, penalty=penalty * copies.mean()) for penalty in penalties]
        else:
            inverse_penalties = _INVERSE_PENALTIES if can_choose else [_WITHOUT_VALIDATION]
            fits = [self._logistic(means, targets, inverse / copies.mean()) for inverse in inverse_penalties]
        if can_choose:
            held_out = objective.for_loss(val.targets, bags.targets)
            fits.sort(key=lambda fit: objective.loss(torch.from_numpy(val_means @ fit[0] + fit[1]), held_out).item())
        weights, bias = map(torch.from_numpy, fits[0])
        self.classifier.load_state_dict({"weight": weights.T, "bias": bias})

    def _logistic(self, means: Floats, labels: Floats, inverse_penalty: float) -> tuple[Floats, Floats]:
        from sklearn.linear_model import LogisticRegression  # Slow to import, and scoring does not need it.

        class_weight = "balanced" if self.recipe.training.weighted_sampling else None
        fit = LogisticRegression(C=inverse_penalty, class_weight=class_weight, max_iter=2000).fit(means, labels)
        absent = self.objective.outputs - len(fit.coef_)  # Of two classes, it gives the second's weights alone.
        return np.pad(fit.coef_.T, [(0, 0), (absent, 0)]), np.pad(fit.intercept_, (absent, 0))


class PatchClassifier(Aggregator):
    """`mil`, `mmil` and `sl` classify each patch, and differ in how the slide follows from those."""

    def __init__(self, width: int, recipe: ModelRecipe) -> None:
        super().__init__(width, recipe)
        self.embedding = xavier_linear(width, recipe.training.hidden_width)
        self.classifier = xavier_linear(recipe.training.hidden_width, len(recipe.classes))

    def patch_logits(self, patches: Tensor) -> Tensor:
        return torch.as_tensor(self.classifier(self.drop(self.embedding(patches).relu_())))

    def forward(self, features: Tensor, coords: Tensor | None = None) -> Tensor:
        logits = self.patch_logits(features)
        if self.recipe.model == "mil":  # Its most positive patch.
            return logits[logits.detach().diff().argmax()]
        if self.recipe.model == "mmil":  # Its most confident patch.
            return logits[logits.detach().log_softmax(dim=1).amax(dim=1).argmax()]
        return logits.log_softmax(dim=1).logsumexp(dim=0) - math.log(len(features))  # Its patches' mean probability.

    def evidence(self, features: Tensor, coords: Tensor | None = None) -> Evidence:
        return Evidence("probability", self.patch_logits(features).softmax(dim=1).T)
