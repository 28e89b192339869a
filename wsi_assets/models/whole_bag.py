"""Models that read each patch against the others of its bag: DSMIL and two transformers."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, scaled_dot_product_attention

from wsi_assets.evaluation.weighted import Floats
from wsi_assets.models.aggregator import Aggregator, Evidence
from wsi_assets.recipes import ModelRecipe

_HEADS, _QUERY_WIDTH = 8, 128
_TRAINING_PATCHES, _MOST_KEYS = 512, 4096
_LANDMARKS, _INVERSE_STEPS = 256, 6


class Dsmil(Aggregator):
    """One stream finds each class's critical patch, and one pools the patches like it (Li et al., 2021)."""

    reads_whole_bag = True

    def __init__(self, width: int, recipe: ModelRecipe) -> None:
        super().__init__(width, recipe)
        hidden, outputs = recipe.training.hidden_width, self.objective.outputs
        self.embedding = nn.Sequential(nn.Linear(width, hidden), nn.ReLU())
        self.patch_classifier = nn.Linear(hidden, outputs)
        self.query = nn.Sequential(nn.Linear(hidden, _QUERY_WIDTH), nn.Tanh())
        self.classifier = nn.Linear(outputs * hidden, outputs)

    def forward_batch(self, features: Tensor, coords: Sequence[Tensor | None]) -> Tensor:
        critical, pooled, _ = self._streams(features)
        return (critical + pooled) / 2

    def loss(self, features: Tensor, coords: Sequence[Tensor | None], targets: Floats) -> Tensor:
        """Each stream must predict on its own."""
        critical, pooled, _ = self._streams(features)
        return (self.objective.loss(critical, targets) + self.objective.loss(pooled, targets)) / 2

    def evidence(self, features: Tensor, coords: Tensor | None = None) -> Evidence:
        attention = self._streams(features[None])[2][0]
        return Evidence("attention", attention if len(attention) == self.maps else attention[0].expand(self.maps, -1))

    def votes(self, features: Tensor, coords: Tensor | None = None) -> Evidence:
        return self.patch_predictions(self.patch_classifier(self.embedding(features)))

    def _streams(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return both streams' outputs, and the raw attention [bags, outputs, patches]."""
        patches = self.drop(self.embedding(features))
        critical, rows = self.patch_classifier(patches).max(dim=1)
        queries = self.query(patches)
        attention = queries.take_along_dim(rows[..., None], dim=1) @ queries.mT / _QUERY_WIDTH**0.5
        return critical, self.classifier((attention.softmax(dim=-1) @ patches).flatten(1)), attention


class _Attention(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(hidden)
        self.query, self.key, self.value, self.output = (nn.Linear(hidden, hidden) for _ in range(4))

    def of_class_token(self, tokens: Tensor) -> Tensor:
        """Return the log of each patch's attention from one bag's class token, summed over the heads."""
        tokens = self.norm(tokens)
        query, keys = _split_heads(self.query(tokens[:, :1])), _split_heads(self.key(tokens[:, 1:]))
        return torch.as_tensor(query @ keys.mT / query.shape[-1] ** 0.5).log_softmax(dim=-1).logsumexp(dim=1)[0, 0]


class Transformer(Aggregator):
    """A small one with a class token (Wagner et al., 2023)."""

    reads_whole_bag = True

    def __init__(self, width: int, recipe: ModelRecipe) -> None:
        super().__init__(width, recipe)
        hidden = recipe.training.hidden_width
        self.embedding = nn.Sequential(nn.Linear(width, hidden), nn.GELU())
        self.class_token = nn.Parameter(torch.randn(1, 1, hidden) * 0.02)
        self.first, self.second = _Layer(hidden), _Layer(hidden)
        self.classifier = nn.Sequential(nn.LayerNorm(hidden), nn.Linear(hidden, self.objective.outputs))

    def forward_batch(self, features: Tensor, coords: Sequence[Tensor | None]) -> Tensor:
        # The batched recipe gives samples already, and in detection a sample could miss a small focus.
        if self.training and self.recipe.training.recipe != "batched" and self.recipe.task != "detection":
            features = features[:, torch.randperm(features.shape[1])[:_TRAINING_PATCHES]]
        tokens = self._mixed(features)
        return torch.as_tensor(self.classifier(self.second(tokens[:, :1], tokens)[:, 0]))

    def evidence(self, features: Tensor, coords: Tensor | None = None) -> Evidence:
        attention = self.second.of_class_token(self._mixed(features[None]))
        return Evidence("attention", attention.expand(self.maps, -1))

    def _mixed(self, features: Tensor) -> Tensor:
        """In a large bag each patch attends to an even sample, since all pairs of 100,000 would take minutes."""
        patches = self.drop(self.embedding(features))
        tokens = torch.cat([self.class_token.expand(len(patches), -1, -1), patches], dim=1)
        return torch.as_tensor(self.first(tokens, tokens[:, :: 1 + patches.shape[1] // (_MOST_KEYS + 1)]))


class _Layer(_Attention):
    def __init__(self, hidden: int) -> None:
        super().__init__(hidden)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(hidden), nn.Linear(hidden, hidden), nn.GELU(), nn.Linear(hidden, hidden)
        )

    def forward(self, asking: Tensor, answering: Tensor) -> Tensor:
        context = self.norm(answering)
        query, key, value = map(_split_heads, (self.query(self.norm(asking)), self.key(context), self.value(context)))
        tokens = asking + self.output(_join_heads(scaled_dot_product_attention(query, key, value)))
        return torch.as_tensor(tokens + self.feed_forward(tokens))


class TransMil(Aggregator):
    """Shao et al., 2021."""

    reads_coords = reads_whole_bag = True

    def __init__(self, width: int, recipe: ModelRecipe) -> None:
        super().__init__(width, recipe)
        hidden = recipe.training.hidden_width
        self.embedding = nn.Sequential(nn.Linear(width, hidden), nn.ReLU())
        self.class_token = nn.Parameter(torch.randn(1, 1, hidden) * 0.02)
        self.first, self.second = _NystromLayer(hidden), _NystromLayer(hidden)
        self.positions = nn.ModuleList(nn.Conv2d(hidden, hidden, side, groups=hidden) for side in (7, 5, 3))
        self.classifier = nn.Sequential(nn.LayerNorm(hidden), nn.Linear(hidden, self.objective.outputs))

    def forward_batch(self, features: Tensor, coords: Sequence[Tensor | None]) -> Tensor:
        order = torch.stack(list(map(_reading_order, features, coords)))
        tokens = self._mixed(features.take_along_dim(order[..., None], dim=1))
        return torch.as_tensor(self.classifier(self.second(tokens, rows=1)[:, 0]))

    def evidence(self, features: Tensor, coords: Tensor | None = None) -> Evidence:
        order = _reading_order(features, coords)
        attention = self.second.of_class_token(self._mixed(features[None, order])[:, : 1 + len(order)])
        return Evidence("attention", attention[order.argsort()].expand(self.maps, -1))

    def _mixed(self, features: Tensor) -> Tensor:
        """The bag is padded to a square by repeating its first rows."""
        patches, side = self.drop(self.embedding(features)), math.isqrt(features.shape[1] - 1) + 1
        padding = patches[:, : side**2 - patches.shape[1]]
        tokens = self.first(torch.cat([self.class_token.expand(len(patches), -1, -1), patches, padding], dim=1))
        square = tokens[:, 1:].mT.unflatten(2, (side, side))
        # Convolutions add up, so the three run as one.
        layers = [(layer.get_parameter("weight"), layer.get_parameter("bias")) for layer in self.positions]
        kernel = torch.stack([nn.functional.pad(own, [(7 - own.shape[-1]) // 2] * 4) for own, _ in layers]).sum(dim=0)
        bias = torch.stack([own for _, own in layers]).sum(dim=0)
        square = square + nn.functional.conv2d(square, kernel, bias, padding=3, groups=len(kernel))
        return torch.cat([tokens[:, :1], square.flatten(2).mT], dim=1)


class _NystromLayer(_Attention):
    def forward(self, tokens: Tensor, rows: int | None = None) -> Tensor:
        """Return only the first `rows` tokens."""
        normed = self.norm(tokens)
        query, key, value = (_split_heads(layer(normed)) for layer in (self.query, self.key, self.value))
        attended = nystrom_attention(query, key, value, rows=rows)
        return torch.as_tensor(tokens[:, :rows] + self.output(_join_heads(attended)))


def nystrom_attention(query: Tensor, key: Tensor, value: Tensor, *, rows: int | None) -> Tensor:
    """Route attention through landmarks, the means of runs of tokens. With no more tokens than those, it is exact."""
    if query.shape[2] <= _LANDMARKS:
        return scaled_dot_product_attention(query[:, :, :rows], key, value)
    queries, keys = (_landmarks(own) for own in (query, key))
    between = torch.as_tensor(queries @ keys.mT / query.shape[-1] ** 0.5).softmax(dim=-1)
    gathered = _pseudo_inverse(between) @ scaled_dot_product_attention(queries, key, value)
    return scaled_dot_product_attention(query[:, :, :rows], keys, gathered)


def _landmarks(tokens: Tensor) -> Tensor:
    if tokens.is_cpu:
        return adaptive_avg_pool2d(tokens, (_LANDMARKS, tokens.shape[-1]))
    # The same means as a product, since on a GPU that pooling's gradient is not repeatable.
    count, edges = tokens.shape[2], torch.arange(_LANDMARKS + 1, device=tokens.device)[:, None] * tokens.shape[2]
    places = torch.arange(count, device=tokens.device) * _LANDMARKS
    in_run = (places + _LANDMARKS > edges[:-1]) & (places < edges[1:])
    return (in_run / in_run.sum(dim=1, keepdim=True)) @ tokens


def _pseudo_inverse(matrix: Tensor) -> Tensor:
    """Iterate as Xiong et al. (2021) do. The rows sum to one, and stopping early keeps it from blowing up noise."""
    one = torch.eye(matrix.shape[-1], device=matrix.device)
    inverse = matrix.mT / matrix.sum(dim=-2).amax(dim=-1)[..., None, None]
    for _ in range(_INVERSE_STEPS):
        product = matrix @ inverse
        inverse = inverse @ (13 * one - product @ (15 * one - product @ (7 * one - product))) / 4
    return inverse


def _reading_order(features: Tensor, coords: Tensor | None) -> Tensor:
    """Order matters here, so it must not be the file's. Without coordinates, the features themselves fix it."""
    if coords is None:
        return features.sum(dim=1).argsort(stable=True)
    by_x = coords[:, 0].argsort(stable=True)
    return by_x[coords[by_x, 1].argsort(stable=True)]


def _split_heads(tokens: Tensor) -> Tensor:
    """From [bags, tokens, hidden] to [bags, heads, tokens, hidden / heads]."""
    return tokens.view(*tokens.shape[:2], _HEADS, -1).transpose(1, 2)


def _join_heads(tokens: Tensor) -> Tensor:
    return tokens.transpose(1, 2).flatten(2)
