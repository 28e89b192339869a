"""CLAM: gated attention pooling with instance-level clustering (Lu et al., 2021)."""

from typing import ClassVar

import torch
from torch import nn
from torch.nn.functional import softplus

from wsi_assets.models.aggregator import HIDDEN, Aggregator, bag_loss, xavier_linear
from wsi_assets.recipes import ModelRecipe

_ATTENTION_WIDTH = {"small": 256, "big": 384}
_SVM_MARGIN = 1.0


def instance_loss(scores: torch.Tensor, *, positive: bool, margin: float) -> torch.Tensor:
    """Return each row's smooth SVM loss, for two-class scores [..., 2]. With no margin it is cross-entropy."""
    lead = scores[..., 1] - scores[..., 0]
    return softplus(margin - lead if positive else margin + lead)


class _Clam(Aggregator):
    multi_branch: ClassVar[bool]

    def __init__(self, width: int, recipe: ModelRecipe) -> None:
        super().__init__(width, recipe)
        classes, attention_width = len(recipe.classes), _ATTENTION_WIDTH[recipe.clam.size]
        self.dropout = nn.Dropout(recipe.training.dropout)
        self.embedding = xavier_linear(width, HIDDEN)
        self.gates = xavier_linear(HIDDEN, attention_width, copies=2)
        self.scores = xavier_linear(attention_width, classes if self.multi_branch else 1)
        self.classifier = (
            xavier_linear(HIDDEN, 1, copies=classes) if self.multi_branch else xavier_linear(HIDDEN, classes)
        )
        self.instance_classifiers = xavier_linear(HIDDEN, 2, copies=classes)

    def attend(self, bag: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the patch embeddings [patches, 512] and raw attention scores [branches, patches]."""
        patches = self.dropout(self.embedding(bag).relu_())
        content, gate = self.gates(patches).chunk(2, dim=1)
        return patches, self.scores(self.dropout(content.tanh()) * self.dropout(gate.sigmoid())).T

    def forward(self, bag: torch.Tensor) -> torch.Tensor:
        return self._classify(*self.attend(bag))

    def loss(self, bag: torch.Tensor, label: int) -> torch.Tensor:
        settings = self.recipe.clam
        patches, attention = self.attend(bag)
        slide_loss = bag_loss(self._classify(patches, attention), label)
        # In a small bag the most and least attended patches must not be the same ones.
        count = min(settings.cluster_patches, len(bag) // 2)
        if not settings.clustering or count == 0:
            return slide_loss
        clustering_loss = self._clustering_loss(patches, attention.detach(), label, count)
        return settings.bag_weight * slide_loss + (1 - settings.bag_weight) * clustering_loss

    def _classify(self, patches: torch.Tensor, attention: torch.Tensor) -> torch.Tensor:
        # Class c reads branch c. A single branch is broadcast to every class.
        pooled = attention.softmax(dim=1) @ patches
        return (pooled * self.classifier.weight).sum(dim=1) + self.classifier.bias

    def _clustering_loss(
        self, patches: torch.Tensor, attention: torch.Tensor, label: int, count: int
    ) -> torch.Tensor:
        classes = len(self.recipe.classes)
        margin = _SVM_MARGIN if self.recipe.clam.instance_loss == "svm" else 0.0
        attention = attention.expand(classes, -1)
        most, least = attention.topk(count).indices, attention[label].topk(count, largest=False).indices
        chosen = patches[torch.cat([most, least[None]])]
        scores = self.instance_classifiers(chosen).view(classes + 1, count, classes, 2)

        def mean_loss(selection: int, classifier: int, *, positive: bool) -> torch.Tensor:
            return instance_loss(scores[selection, :, classifier], positive=positive, margin=margin).mean()

        in_class = (mean_loss(label, label, positive=True) + mean_loss(-1, label, positive=False)) / 2
        if not self.recipe.subtyping:
            return in_class
        others = (mean_loss(other, other, positive=False) for other in range(classes) if other != label)
        return sum(others, start=in_class) / classes


class MultiBranchClam(_Clam):
    multi_branch = True


class SingleBranchClam(_Clam):
    multi_branch = False
