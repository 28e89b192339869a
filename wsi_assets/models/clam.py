"""CLAM: gated attention pooling with instance-level clustering (Lu et al., 2021)."""

from typing import ClassVar

import torch
from torch.nn.functional import softplus

from wsi_assets.models.aggregator import HIDDEN, Aggregator, Embedded, Evidence, xavier_linear
from wsi_assets.recipes import ModelRecipe

_ATTENTION_WIDTH = {"small": 256, "big": 384}
_SVM_MARGIN = 1.0


def instance_loss(scores: torch.Tensor, signs: torch.Tensor, *, margin: float) -> torch.Tensor:
    """Return the smooth SVM loss of two-class scores [..., 2]. With no margin it is cross-entropy.

    `signs` is 1 where the target is the second class, and -1 where it is the first.
    """
    return softplus(margin - signs * scores.diff().squeeze(-1))


def _clustering_plan(classes: int, *, subtyping: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the sign and the weight of each term, both shaped [label, selection, classifier].

    Selection c is the patches that branch c attends to most. The last is those the label's branch attends to least.
    """
    signs, weights = -torch.ones(classes, classes + 1, classes), torch.zeros(classes, classes + 1, classes)
    for label in range(classes):
        if subtyping:
            weights[label, :classes] = torch.eye(classes)
        signs[label, label, label] = 1
        weights[label, [label, -1], label] = 0.5
    return signs, weights / (classes if subtyping else 1)


class _Clam(Aggregator):
    most_dropout_masks = 512
    multi_branch: ClassVar[bool]
    term_signs: torch.Tensor
    term_weights: torch.Tensor

    def __init__(self, width: int, recipe: ModelRecipe) -> None:
        super().__init__(width, recipe)
        classes, attention_width = len(recipe.classes), _ATTENTION_WIDTH[recipe.clam.size]
        self.embedding = xavier_linear(width, HIDDEN)
        self.gates = xavier_linear(HIDDEN, attention_width, copies=2)
        self.scores = xavier_linear(attention_width, classes if self.multi_branch else 1)
        self.classifier = (
            xavier_linear(HIDDEN, 1, copies=classes) if self.multi_branch else xavier_linear(HIDDEN, classes)
        )
        self.instance_classifiers = xavier_linear(HIDDEN, 2, copies=classes)
        if recipe.training.recipe == "tuned":  # Start as mean pooling with no opinion, not with a random one.
            torch.nn.init.zeros_(self.scores.weight)
            torch.nn.init.zeros_(self.classifier.weight)
        signs, weights = _clustering_plan(classes, subtyping=recipe.subtyping)
        self.register_buffer("term_signs", signs, persistent=False)
        self.register_buffer("term_weights", weights, persistent=False)

    def attend(self, bag: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the patch embeddings [patches, 512] and raw attention scores [branches, patches]."""
        patches = self.drop(self.embedding(bag).relu_())
        content, gate = self.gates(patches).chunk(2, dim=1)
        # A product survives only if both factors do, so one mask stands for the paper's two.
        return patches, self.scores(self.drop(content.tanh() * gate.sigmoid(), times=2)).T

    def forward(self, bag: torch.Tensor) -> torch.Tensor:
        return self._classify(*self.attend(bag))

    def evidence(self, bag: torch.Tensor) -> Evidence:
        return Evidence("attention", self.attend(bag)[1].expand(len(self.recipe.classes), -1))

    def votes(self, bag: torch.Tensor) -> Evidence:
        return Evidence("probability", self.classifier(self.embedding(bag).relu_()).softmax(dim=1).T)

    @torch.inference_mode()
    def embed(self, bag: torch.Tensor) -> Embedded:
        """A patch is called by its surest instance classifier. In detection only the positive class's counts."""
        classes = self.recipe.classes
        patches, attention = self.attend(self.standardised(bag))
        branch = attention.expand(len(classes), -1)[self._classify(patches, attention).argmax()]
        leads = self.instance_classifiers(patches).view(len(bag), len(classes), 2).diff()[..., 0]
        if self.recipe.subtyping:
            calls = [classes[best] if lead >= 0 else "agnostic" for lead, best in zip(*leads.max(dim=1), strict=True)]
        else:
            calls = [classes[lead >= 0] for lead in leads[:, -1].tolist()]
        clustered = self.recipe.clam.clustering and self.recipe.model != "abmil"
        return Embedded(
            (branch.softmax(dim=0) @ patches).cpu(), patches.cpu(), [call if clustered else None for call in calls]
        )

    def loss(self, bag: torch.Tensor, label: int) -> torch.Tensor:
        settings = self.recipe.clam
        patches, attention = self.attend(bag)
        slide_loss = self.bag_loss(self._classify(patches, attention), label)
        # In a small bag the most and least attended patches must not be the same ones.
        count = min(settings.cluster_patches, len(bag) // 2)
        if not settings.clustering or count == 0:
            return slide_loss
        return self._clustering_loss(patches, attention.detach(), label, count).lerp(slide_loss, settings.bag_weight)

    def _classify(self, patches: torch.Tensor, attention: torch.Tensor) -> torch.Tensor:
        # Class c reads branch c. A single branch is broadcast to every class.
        pooled = attention.softmax(dim=1) @ patches
        return (pooled * self.classifier.weight).sum(dim=1) + self.classifier.bias

    def _clustering_loss(self, patches: torch.Tensor, attention: torch.Tensor, label: int, count: int) -> torch.Tensor:
        classes = len(self.recipe.classes)
        margin = _SVM_MARGIN if self.recipe.clam.instance_loss == "svm" else 0.0
        attention = attention.expand(classes, -1)
        chosen = torch.cat([attention, -attention[label, None]]).topk(count).indices
        scores = self.instance_classifiers(patches.index_select(0, chosen.T.flatten()))
        terms = instance_loss(scores.view(count, classes + 1, classes, 2), self.term_signs[label], margin=margin)
        return (terms * self.term_weights[label]).sum() / count


class MultiBranchClam(_Clam):
    multi_branch = True


class SingleBranchClam(_Clam):
    multi_branch = False


class AttentionMil(SingleBranchClam):
    """Gated attention alone (Ilse et al., 2018)."""

    loss = Aggregator.loss
