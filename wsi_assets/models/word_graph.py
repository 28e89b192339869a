"""A slide as NAGCN's graph: a few patches of each visual word, joined within and between words."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.cluster.vq import kmeans2
from torch.nn.functional import embedding_bag


class WordGraph(NamedTuple):
    """Only real nodes are kept, and the adjacency is never built: inner edges follow from `sub_bags`."""

    nodes: torch.Tensor
    sub_bags: torch.Tensor
    """Each node's word. In a batch, slide s has the sub-bags from s x words on."""
    senders: torch.Tensor
    """The outer edges: the nodes that node 0 receives from, then those of node 1, and so on."""
    outer_degrees: torch.Tensor

    def propagate(self, values: torch.Tensor, *, averaged: bool) -> torch.Tensor:
        """Return A @ values. With `averaged`, each row of A sums to 1."""
        sizes = self.sub_bags.bincount()
        inner = values.new_zeros(len(sizes), values.shape[1]).index_add_(0, self.sub_bags, values)
        outer = embedding_bag(self.senders, values, self.outer_degrees.cumsum(0) - self.outer_degrees, mode="sum")
        total = inner.index_select(0, self.sub_bags) + outer
        return total / (sizes[self.sub_bags] + self.outer_degrees)[:, None] if averaged else total


def sample_nodes(bag: torch.Tensor, words: torch.Tensor, slots: int, rng: np.random.Generator) -> torch.Tensor:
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


def connect(nodes: torch.Tensor, words: torch.Tensor, neighbours: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Give each node its nearest nodes of other words, ties to the lower index. Return senders and degrees."""
    centred = (nodes - nodes.mean(dim=0)).double()
    distances = torch.cdist(centred, centred).masked_fill_(words[:, None] == words, torch.inf)
    nearest, senders = (part[:, :neighbours] for part in distances.sort(dim=1, stable=True))
    return senders[nearest.isfinite()], nearest.isfinite().sum(dim=1)


def batch_graphs(graphs: Sequence[WordGraph], words: int) -> WordGraph:
    starts = np.cumsum([0, *(len(graph.nodes) for graph in graphs)]).tolist()
    return WordGraph(
        torch.cat([graph.nodes for graph in graphs]),
        torch.cat([graph.sub_bags + index * words for index, graph in enumerate(graphs)]),
        torch.cat([graph.senders + start for graph, start in zip(graphs, starts, strict=False)]),
        torch.cat([graph.outer_degrees for graph in graphs]),
    )
