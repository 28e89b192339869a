"""NAGCN: a graph network whose nodes line up across slides by visual word (Guan et al., 2022)."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.cluster.vq import kmeans2
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, pad
from torch.utils.checkpoint import checkpoint

from wsi_assets.bags.feature_bag import BagSet
from wsi_assets.errors import StudyError
from wsi_assets.models.aggregator import Aggregator, Evidence
from wsi_assets.recipes import ModelRecipe, NagcnSettings

_BATCH = 10_000
_FEWEST_WORDS, _MOST_WORDS = 4, 100
_POOLED_WIDTH = 16
_VALUES_PER_PASS = 8 << 20


class PatchSample(NamedTuple):
    features: Tensor
    origins: NDArray[np.int64]
    """Each row's bag, and its row in that bag."""


def words_for(bag_sizes: Sequence[int]) -> int:
    """Return the root of the median bag size, which is the paper's 100 words for its bags of 10,000."""
    return min(max(round(math.sqrt(np.median(bag_sizes))), _FEWEST_WORDS), _MOST_WORDS)


def degrees_vary(settings: NagcnSettings, words: int, bag_sizes: Sequence[int]) -> bool:
    """Sums over neighbours suit full sub-bags. Where most are part empty, they measure little but a bag's size."""
    return settings.sampling == "random" or bool(np.median(bag_sizes) < words * settings.slots)


def sample_patches(
    read: Callable[[int], Tensor],
    bag_sizes: Sequence[int],
    rng: np.random.Generator,
    *,
    max_bytes: int = 512 << 20,
) -> PatchSample:
    """Take the same share of every bag, holding one bag at a time."""
    rows, origins = [], []
    for index in range(len(bag_sizes)):
        bag = read(index)
        share = min(1.0, max_bytes / (sum(bag_sizes) * bag[0].nbytes))
        chosen = rng.permutation(len(bag))[: math.ceil(share * len(bag))]
        rows.append(bag[torch.from_numpy(chosen)])
        origins.append(np.stack([np.full(len(chosen), index), chosen], axis=1))
    return PatchSample(torch.cat(rows), np.concatenate(origins))


def fit_codebook(patches: Tensor, words: int, *, seed: int) -> Tensor:
    from sklearn.cluster import MiniBatchKMeans  # Slow to import, and scoring does not need it.

    if len(patches) < words:
        raise StudyError(
            f"{words} words need as many training patches, and the fold has {len(patches)}. Lower nagcn.words."
        )
    clusters = MiniBatchKMeans(words, batch_size=_BATCH, n_init=3, random_state=seed).fit(patches.numpy())
    return torch.from_numpy(clusters.cluster_centers_).float()


def nearest_words(bag: Tensor, codebook: Tensor) -> Tensor:
    centre = codebook.mean(dim=0)  # Distances by matrix product lose digits far from the origin.
    return torch.cdist(bag - centre, codebook - centre).argmin(dim=1)


class WordGraph(NamedTuple):
    """Only real nodes are kept, and the adjacency is never built: inner edges follow from `sub_bags`."""

    nodes: Tensor
    sub_bags: Tensor
    """Each node's word. In a batch, slide s has the sub-bags from s x words on."""
    senders: Tensor
    """The outer edges: the nodes that node 0 receives from, then those of node 1, and so on."""
    outer_degrees: Tensor

    def propagate(self, values: Tensor, *, averaged: bool) -> Tensor:
        """Return A @ values. With `averaged`, each row of A sums to 1."""
        sizes = self.sub_bags.bincount()
        inner = values.new_zeros(len(sizes), values.shape[1]).index_add_(0, self.sub_bags, values)
        outer = embedding_bag(self.senders, values, self.outer_degrees.cumsum(0) - self.outer_degrees, mode="sum")
        total = inner.index_select(0, self.sub_bags) + outer
        return total / (sizes[self.sub_bags] + self.outer_degrees)[:, None] if averaged else total


def sample_nodes(bag: Tensor, words: Tensor, slots: int, rng: np.random.Generator) -> Tensor:
    """Return the rows that become nodes, in word order: all of a small sub-bag, else one of each local cluster."""
    features, words_of = bag.cpu().numpy(), words.cpu().numpy()
    rows = []
    for word in np.unique(words_of):
        members = np.flatnonzero(words_of == word)
        if len(members) > slots:
            members = rng.permutation(members)
            with warnings.catch_warnings(action="ignore"):  # Duplicates leave clusters empty, and so fewer nodes.
                _, clusters = kmeans2(features[members], slots, iter=5, minit="++", rng=rng, check_finite=False)
            members = np.sort(members[np.unique(clusters, return_index=True)[1]])
        rows.append(members)
    return torch.from_numpy(np.concatenate(rows))


def connect(nodes: Tensor, words: Tensor, neighbours: int) -> tuple[Tensor, Tensor]:
    """Give each node its nearest nodes of other words, ties to the lower index. Return senders and degrees."""
    centred = (nodes - nodes.mean(dim=0)).double()
    distances = torch.cdist(centred, centred).masked_fill_(words[:, None] == words, torch.inf)
    nearest, senders = (part[:, :neighbours] for part in distances.sort(dim=1, stable=True))
    return senders[nearest.isfinite()], nearest.isfinite().sum(dim=1)


def _batch_graphs(graphs: Sequence[WordGraph], words: int) -> WordGraph:
    starts = np.cumsum([0, *(len(graph.nodes) for graph in graphs)]).tolist()
    return WordGraph(
        torch.cat([graph.nodes for graph in graphs]),
        torch.cat([graph.sub_bags + index * words for index, graph in enumerate(graphs)]),
        torch.cat([graph.senders + start for graph, start in zip(graphs, starts, strict=False)]),
        torch.cat([graph.outer_degrees for graph in graphs]),
    )


class Nagcn(Aggregator):
    codebook: Tensor

    def __init__(self, width: int, recipe: ModelRecipe) -> None:
        super().__init__(width, recipe)
        self.settings = recipe.nagcn
        self.words = int(self.settings.words or 0)
        self._averaged = bool(self.settings.averaged)
        self.register_buffer("codebook", torch.zeros(self.words, width))
        widths = (width, 2 * width, 4 * width, _POOLED_WIDTH)
        self.layers = nn.ModuleList(map(_graph_layer, widths, widths[1:]))
        hidden = recipe.training.hidden_width
        self.classifier = nn.Sequential(
            nn.Linear(_POOLED_WIDTH * self.words, hidden),
            nn.BatchNorm1d(hidden),
            nn.ReLU(),
            nn.Linear(hidden, 1 if len(recipe.classes) == 2 else self.objective.outputs),
        )
        self._sampled: dict[tuple[int, int], tuple[Tensor, ...]] = {}

    def forward(self, features: Tensor, coords: Tensor | None = None) -> Tensor:
        return self.outputs_of([self.graph(features, self.settings.slots, np.random.default_rng(0))[1]])[0]

    def graph(self, bag: Tensor, slots: int, rng: np.random.Generator) -> tuple[Tensor, WordGraph]:
        """Return the bag's rows that are nodes, and their graph."""
        words = self.words_of(bag)
        rows = sample_nodes(bag, words, slots, rng)
        return rows, WordGraph(bag[rows], words[rows], *connect(bag[rows], words[rows], self.settings.neighbours))

    def words_of(self, bag: Tensor) -> Tensor:
        return nearest_words(bag, self.standardised(self.codebook))

    def evidence(self, features: Tensor, coords: Tensor | None = None) -> Evidence:
        return Evidence("word", self.words_of(features).expand(self.maps, -1))

    def pool(self, graphs: Sequence[WordGraph]) -> Tensor:
        """Return one row per slide: each sub-bag's maximum, in word order. An empty sub-bag is zero."""
        graph = _batch_graphs(graphs, self.words)
        first, second, third = self.layers
        hidden = self.drop(first(graph.propagate(graph.nodes, averaged=self._averaged)).relu_())
        hidden = second(graph.propagate(hidden, averaged=self._averaged)).relu_()
        # A (X W) equals (A X) W, and the last layer is by far the narrowest.
        hidden = graph.propagate(hidden @ third.get_parameter("weight").T, averaged=self._averaged)
        hidden = hidden + third.get_parameter("bias")
        pooled = hidden.new_zeros(len(graphs) * self.words, _POOLED_WIDTH).scatter_reduce(
            0, graph.sub_bags[:, None].expand_as(hidden), hidden, "amax", include_self=False
        )
        sizes = graph.sub_bags.bincount(minlength=len(pooled)).clamp(min=1)[:, None]
        return (pooled if self._averaged else pooled / sizes).view(len(graphs), -1)

    def training_graph(self, bags: BagSet, index: int, slots: int | None, rng: np.random.Generator) -> WordGraph:
        """Without `slots` a bag is sampled once, and from then on only its nodes are held."""
        if slots:
            return self.graph(self.standardised(bags[index].features), slots, rng)[1]
        name = id(bags), index
        if name not in self._sampled:
            rows, graph = self.graph(self.standardised(bags[index].features), self.settings.slots, rng)
            bags.narrow(index, rows)
            self._sampled[name] = graph[1:]
        return WordGraph(self.standardised(bags[index].features), *self._sampled[name])

    @torch.no_grad()
    def predict_all(self, bags: BagSet) -> Tensor:
        graphs = (self.training_graph(bags, index, None, np.random.default_rng(0)) for index in range(len(bags)))
        return torch.cat([self.outputs_of([graph]) for graph in graphs]).cpu()

    def outputs_of(self, graphs: Sequence[WordGraph]) -> Tensor:
        per_pass = max(1, _VALUES_PER_PASS // max(graph.nodes.numel() for graph in graphs))
        if len(graphs) <= per_pass:
            pooled = self.pool(graphs)
        else:  # 64 resections' activations would take 8 GB, so they are recomputed a few slides at a time.
            passes = (graphs[start : start + per_pass] for start in range(0, len(graphs), per_pass))
            pooled = torch.cat([checkpoint(self.pool, some, use_reentrant=False) for some in passes])
        logits = self.classifier(pooled)
        return pad(logits, (self.objective.outputs - logits.shape[1], 0))  # Softmax of (0, x) is the sigmoid.


def _graph_layer(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    for parameter in layer.parameters():
        nn.init.uniform_(parameter, -(outputs**-0.5), outputs**-0.5)
    return layer
