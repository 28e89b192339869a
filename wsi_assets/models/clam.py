"""CLAM: gated attention with instance-level clustering (Lu et al., 2021), and the checkpoints of its own code."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import softplus

from wsi_assets.errors import StudyError, some_of
from wsi_assets.evaluation.weighted import Floats
from wsi_assets.models.aggregator import Aggregator, Embedded, Evidence, build_model, xavier_linear
from wsi_assets.recipes import ClamSettings, ModelRecipe

_ATTENTION_SHARE = {"small": 0.5, "big": 0.75}
_SVM_MARGIN = 1.0
State = dict[str, Tensor]
_OPEN_GATE = 30.0
"""Its sigmoid is 1 in float32."""
# From CLAM's layers to ours. The number after attention_net depends on whether there was dropout.
_LAYERS = {
    r"attention_net\.0|fc\.0|classifier\.0": "embedding",
    r"attention_net\.[23]\.(attention_a\.0|module\.0|attention_b\.0)": "gates",
    r"attention_net\.[23]\.(attention_c|module\.[23])": "scores",
    r"classifiers(\.\d+)?|classifier(\.[23])?": "classifier",
    r"instance_classifiers\.\d+": "instance_classifiers",
}


def instance_loss(scores: Tensor, signs: Tensor, *, margin: float) -> Tensor:
    """Return the smooth SVM loss of two-class scores [..., 2]. With no margin it is cross-entropy.

    `signs` is 1 where the target is the second class, and -1 where it is the first.
    """
    return softplus(margin - signs * scores.diff().squeeze(-1))


def _clustering_plan(classes: int, *, subtyping: bool) -> tuple[Tensor, Tensor]:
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


class Clam(Aggregator):
    """`clam_sb`, `clam_mb` with a branch for each class, and `abmil`: gated attention alone (Ilse et al., 2018)."""

    most_dropout_masks = 512
    term_signs: Tensor
    term_weights: Tensor

    def __init__(self, width: int, recipe: ModelRecipe) -> None:
        super().__init__(width, recipe)
        classes, outputs, hidden = len(recipe.classes), self.objective.outputs, recipe.training.hidden_width
        attention_width = round(hidden * _ATTENTION_SHARE[recipe.clam.size])
        branches = classes if recipe.model == "clam_mb" and outputs == classes else 1
        self.clusters = recipe.clam.clustering and recipe.model != "abmil"
        self.embedding = xavier_linear(width, hidden)
        self.gates = xavier_linear(hidden, attention_width, copies=2)
        self.scores = xavier_linear(attention_width, branches)
        self.classifier = xavier_linear(hidden, outputs // branches, copies=branches)
        self.instance_classifiers = xavier_linear(hidden, 2, copies=self.maps)
        if recipe.training.recipe != "paper":  # Start as mean pooling with no opinion, not with a random one.
            torch.nn.init.zeros_(self.scores.weight)
            torch.nn.init.zeros_(self.classifier.weight)
        signs, weights = _clustering_plan(classes, subtyping=recipe.subtyping)
        self.register_buffer("term_signs", signs, persistent=False)
        self.register_buffer("term_weights", weights, persistent=False)

    def attend(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the patch embeddings [patches, hidden] and raw attention scores [branches, patches]."""
        patches = self.drop(self.embedding(features).relu_())
        content, gate = self.gates(patches).chunk(2, dim=1)
        # A product survives only if both factors do, so one mask stands for the paper's two.
        return patches, self.scores(self.drop(content.tanh() * gate.sigmoid(), times=2)).T

    def forward(self, features: Tensor, coords: Tensor | None = None) -> Tensor:
        return self._classify(*self.attend(features))

    def evidence(self, features: Tensor, coords: Tensor | None = None) -> Evidence:
        return Evidence("attention", self.attend(features)[1].expand(self.maps, -1))

    def votes(self, features: Tensor, coords: Tensor | None = None) -> Evidence:
        return self.patch_predictions(self.classifier(self.embedding(features).relu_()))

    @torch.inference_mode()
    def embed(self, features: Tensor) -> Embedded:
        """A patch is called by its surest instance classifier. In detection only the positive class's counts."""
        classes = self.recipe.classes
        patches, attention = self.attend(self.standardised(features))
        branch = attention[self._classify(patches, attention).argmax() if len(attention) > 1 else 0]
        leads = self.instance_classifiers(patches).view(len(features), len(classes), 2).diff()[..., 0]
        if self.recipe.subtyping:
            calls = [classes[best] if lead >= 0 else "agnostic" for lead, best in zip(*leads.max(dim=1), strict=True)]
        else:
            calls = [classes[lead >= 0] for lead in leads[:, -1].tolist()]
        return Embedded(
            (branch.softmax(dim=0) @ patches).cpu(), patches.cpu(), [call if self.clusters else None for call in calls]
        )

    def loss(self, features: Tensor, coords: Sequence[Tensor | None], targets: Floats) -> Tensor:
        settings, by_bag = self.recipe.clam, features.shape[:2]
        patches, attention = self.attend(features.flatten(0, 1))
        patches, attention = patches.unflatten(0, by_bag), attention.unflatten(1, by_bag).transpose(0, 1)
        outputs = self._classify(patches.squeeze(0), attention.squeeze(0))  # One bag is then rounded as in `forward`.
        bag_loss = self.objective.loss(outputs.view(len(targets), -1), targets)
        # In a small bag the most and least attended patches must not be the same ones.
        count = min(settings.cluster_patches, patches.shape[-2] // 2)
        if not self.clusters or count == 0:
            return bag_loss
        labels = torch.as_tensor(targets, device=self.device).long()
        return self._clustering_loss(patches, attention.detach(), labels, count).lerp(bag_loss, settings.bag_weight)

    def _classify(self, patches: Tensor, attention: Tensor) -> Tensor:
        # Class c reads branch c. A single branch is broadcast to every output.
        pooled = attention.softmax(dim=-1) @ patches
        return (pooled * self.classifier.weight).sum(dim=-1) + self.classifier.bias

    def _clustering_loss(self, patches: Tensor, attention: Tensor, labels: Tensor, count: int) -> Tensor:
        classes, bags = len(self.recipe.classes), torch.arange(len(labels), device=self.device)
        margin = _SVM_MARGIN if self.recipe.clam.instance_loss == "svm" else 0.0
        attention = attention.expand(-1, classes, -1)
        chosen = torch.cat([attention, -attention[bags, labels, None]], dim=1).topk(count).indices
        rows = (chosen + bags[:, None, None] * attention.shape[2]).permute(2, 0, 1).flatten()
        scores = self.instance_classifiers(patches.flatten(0, -2).index_select(0, rows))
        terms = instance_loss(scores.view(count, -1, classes + 1, classes, 2), self.term_signs[labels], margin=margin)
        return (terms * self.term_weights[labels]).sum() / (count * len(labels))


def read_clam_checkpoint(path: Path, classes: tuple[str, ...], *, subtyping: bool) -> Aggregator:
    """Read what CLAM's own code saves, old or new. Its keys and shapes tell the model."""
    state = _in_our_layout(path, _tensors(path))
    count = len(state["classifier.weight"])
    if count != len(classes):
        raise StudyError(f"{path} has {count} classes, and --classes names {len(classes)}.")
    recipe = ModelRecipe(model="mil" if count == 2 else "mmil", classes=classes, subtyping=subtyping)
    if "scores.weight" in state:
        branches, attention_width = state["scores.weight"].shape
        clam = ClamSettings(size="big" if attention_width == 384 else "small")
        recipe = replace(recipe, model="clam_mb" if branches > 1 else "clam_sb", clam=clam)
        if len(state["gates.weight"]) == attention_width:  # Ungated attention is gated attention with an open gate.
            for name, value in (("gates.weight", 0.0), ("gates.bias", _OPEN_GATE)):
                state[name] = torch.cat([state[name], torch.full_like(state[name], value)])
    model = build_model(state["embedding.weight"].shape[1], recipe)
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise StudyError(f"{path} is not one of CLAM's models: {' '.join(str(error).split())[:300]}") from None
    return model.eval()


def _tensors(path: Path) -> State:
    if not path.is_file():
        raise StudyError(f"{path} does not exist.")
    with path.open("rb") as file:
        try:
            state = torch.load(file, map_location="cpu", weights_only=True)
        except Exception:  # A damaged pickle can raise anything at all.
            raise StudyError(f"{path} is damaged, or holds more than tensors. Nothing else is unpickled.") from None
    if not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
        raise StudyError(f"{path} is not a state dict, such as CLAM's s_0_checkpoint.pt.")
    if not all(value.isfinite().all() for value in state.values()):
        raise StudyError(f"{path} holds NaN or infinite weights: its training diverged.")
    return state


def _in_our_layout(path: Path, stored: State) -> State:
    """Stack what CLAM keeps as one layer per class or per gate."""
    # Training on several GPUs puts "module" before or after the first name.
    named = {re.sub(r"^module\.|^(\w+\.)module\.", r"\1", key): value for key, value in stored.items()}
    stacks: dict[str, list[Tensor]] = {}
    for key in sorted(named, key=lambda key: re.sub(r"\d+", lambda number: number[0].zfill(4), key)):
        layer, _, kind = key.rpartition(".")
        ours = next((name for pattern, name in _LAYERS.items() if re.fullmatch(pattern, layer)), None)
        if ours:
            stacks.setdefault(f"{ours}.{kind}", []).append(named[key].float())
        elif layer != "instance_loss_fn":
            raise StudyError(f"{path} is not one of CLAM's models: it has a layer '{layer or key}'.")
    needed = {"embedding.weight", "classifier.weight", *(["gates.weight"] if "scores.weight" in stacks else [])}
    if absent := sorted(needed - stacks.keys()):
        raise StudyError(f"{path} is not one of CLAM's models: it lacks {some_of(absent)}.")
    return {name: torch.cat(stack) for name, stack in stacks.items()}
