"""DSMIL: one stream finds each class's critical patch, and one pools the patches like it (Li et al., 2021)."""

from collections.abc import Sequence

import torch
from torch import nn

from wsi_assets.evaluation.weighted import Floats
from wsi_assets.models.aggregator import Aggregator, Evidence
from wsi_assets.recipes import ModelRecipe

_QUERY_WIDTH = 128


class Dsmil(Aggregator):
    reads_whole_bag = True

    def __init__(self, width: int, recipe: ModelRecipe) -> None:
        super().__init__(width, recipe)
        hidden, outputs = recipe.training.hidden_width, self.objective.outputs
        self.embedding = nn.Sequential(nn.Linear(width, hidden), nn.ReLU())
        self.patch_classifier = nn.Linear(hidden, outputs)
        self.query = nn.Sequential(nn.Linear(hidden, _QUERY_WIDTH), nn.Tanh())
        self.classifier = nn.Linear(outputs * hidden, outputs)

    def forward_batch(self, features: torch.Tensor, coords: Sequence[torch.Tensor | None]) -> torch.Tensor:
        critical, pooled, _ = self._streams(features)
        return (critical + pooled) / 2

    def loss(self, features: torch.Tensor, coords: Sequence[torch.Tensor | None], targets: Floats) -> torch.Tensor:
        """Each stream must predict on its own."""
        critical, pooled, _ = self._streams(features)
        return (self.objective.loss(critical, targets) + self.objective.loss(pooled, targets)) / 2

    def evidence(self, features: torch.Tensor, coords: torch.Tensor | None = None) -> Evidence:
        attention = self._streams(features[None])[2][0]
        return Evidence("attention", attention if len(attention) == self.maps else attention[0].expand(self.maps, -1))

    def votes(self, features: torch.Tensor, coords: torch.Tensor | None = None) -> Evidence:
        return self.patch_predictions(self.patch_classifier(self.embedding(features)))

    def _streams(self, features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return both streams' outputs, and the raw attention [bags, outputs, patches]."""
        patches = self.drop(self.embedding(features))
        critical, rows = self.patch_classifier(patches).max(dim=1)
        queries = self.query(patches)
        attention = queries.take_along_dim(rows[..., None], dim=1) @ queries.mT / _QUERY_WIDTH**0.5
        return critical, self.classifier((attention.softmax(dim=-1) @ patches).flatten(1)), attention
