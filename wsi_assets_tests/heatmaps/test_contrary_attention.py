import pytest
import torch

from wsi_assets.heatmaps.scoring import FoldGroup, choose_scorer
from wsi_assets.models.aggregator import build_model
from wsi_assets.recipes import ModelRecipe

BAG = torch.linspace(0, 1, 20)[:, None]
"""The larger a patch's one feature, the more it speaks for the second class."""


def attending_to_large_features(subtyping):
    model = build_model(1, ModelRecipe(model="clam_sb", classes=("a", "b"), subtyping=subtyping)).eval()
    for layer in (model.embedding, model.gates, model.scores, model.classifier):
        layer.weight.data.fill_(0.02)
    model.classifier.weight.data[0] *= -1
    return [FoldGroup([model], BAG)]


@pytest.mark.parametrize(
    ("shown", "show", "subtyping", "kind", "top_patch"),
    [
        (1, "auto", True, "attention", 19),
        (0, "auto", True, "probability", 0),
        (0, "attention", True, "attention", 19),
        (1, "probability", True, "probability", 19),
        (0, "auto", False, "attention", 19),
    ],
)
def test_attention_gives_way_only_where_it_points_away_from_the_class(shown, show, subtyping, kind, top_patch):
    scorer, contrary = choose_scorer(attending_to_large_features(subtyping), shown, show)
    assert (scorer.kind, scorer.patches.argmax(), contrary) == (kind, top_patch, top_patch == 0)
