from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from wsi_assets.errors import StudyError
from wsi_assets.models.aggregator import build_model
from wsi_assets.models.nagcn import degrees_vary, fit_codebook, sample_nodes, sample_patches, words_for
from wsi_assets.recipes import ModelRecipe, NagcnSettings


def nagcn(width=6, **settings):
    torch.manual_seed(0)
    recipe = ModelRecipe(model="nagcn", classes=("a", "b"), nagcn=NagcnSettings(**{"words": 5} | settings))
    model = build_model(width, recipe).eval()
    model.codebook.normal_()
    return model


def pooled_from_the_paper(model, nodes):
    """With a dense adjacency, built edge by edge."""
    x, codebook = nodes.double().numpy(), model.codebook.double().numpy()
    words = [np.linalg.norm(codebook - node, axis=1).argmin() for node in x]
    adjacency = np.equal.outer(words, words).astype(float)
    for i in range(len(x)):
        others = [j for j in range(len(x)) if words[j] != words[i]]
        adjacency[i, sorted(others, key=lambda j: np.linalg.norm(x[i] - x[j]))[:5]] = 1
    if averaged := model.settings.averaged:
        adjacency /= adjacency.sum(axis=1, keepdims=True)
    for depth, layer in enumerate(model.layers):
        x = adjacency @ x @ layer.weight.detach().numpy().T + layer.bias.detach().numpy()
        x = np.maximum(x, 0) if depth < 2 else x
    sub_bags = [x[np.equal(words, word)] for word in range(len(codebook))]
    return np.concatenate(
        [own.max(0) / (1 if averaged else len(own)) if len(own) else np.zeros(16) for own in sub_bags]
    )


@given(st.lists(st.integers(1, 40), min_size=1, max_size=3), st.booleans())
def test_a_batch_of_graphs_follows_the_papers_equations(sizes, averaged):
    model = nagcn(averaged=averaged)
    graphs = [model.graph(torch.randn(size, 6), 4, np.random.default_rng(0))[1] for size in sizes]
    for pooled, graph in zip(model.pool(graphs).detach(), graphs, strict=True):
        assert graph.sub_bags.bincount().max() <= 4
        np.testing.assert_allclose(pooled, pooled_from_the_paper(model, graph.nodes), rtol=1e-3, atol=1e-3)


def test_the_parameter_count_equals_the_authors():
    assert sum(parameter.numel() for parameter in nagcn(1024, words=100).parameters()) == 11_378_705


def test_recomputing_large_batches_gives_the_same_gradients():
    model = nagcn()
    graphs = [model.graph(torch.randn(30, 6), 4, np.random.default_rng(0))[1] for _ in range(4)]
    whole = torch.autograd.grad(model.outputs_of(graphs).sum(), model.layers[0].weight)
    with patch("wsi_assets.models.nagcn._VALUES_PER_PASS", 1):
        in_passes = torch.autograd.grad(model.outputs_of(graphs).sum(), model.layers[0].weight)
    torch.testing.assert_close(whole, in_passes, rtol=1e-4, atol=1e-4)


def test_local_clustering_takes_one_patch_of_each_cluster_and_survives_duplicates():
    bag, words = torch.eye(3).repeat_interleave(torch.tensor([20, 2, 1]), dim=0), torch.zeros(23, dtype=torch.long)
    for slots in (3, 10):
        assert bag[sample_nodes(bag, words, slots, np.random.default_rng(0))].equal(torch.eye(3))


def test_a_prediction_repeats():
    model, bag = nagcn(slots=3), torch.randn(200, 6)
    assert np.array_equal(model.prediction(bag), model.prediction(bag))


def test_the_codebook_follows_bag_size_and_its_sample_is_bounded():
    assert (words_for([10_000]), words_for([40_000]), words_for([2, 36, 900])) == (100, 100, 6)
    sample = sample_patches(lambda _: torch.ones(1000, 10), [1000] * 5, np.random.default_rng(0), max_bytes=20_000)
    assert np.bincount(sample.origins[:, 0]).tolist() == [100] * 5
    with pytest.raises(StudyError, match=r"Lower nagcn\.words"):
        fit_codebook(torch.ones(3, 2), 4, seed=0)


def test_only_full_sub_bags_of_a_fixed_size_take_the_papers_sums():
    assert not degrees_vary(NagcnSettings(), 100, [30, 10_000, 12_000])
    assert degrees_vary(NagcnSettings(), 6, [30, 36, 10_000])
    assert degrees_vary(NagcnSettings(sampling="random"), 100, [10_000])
