import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import wsi_assets
from wsi_assets.pipeline.scan.scope import sample_until_stable
from wsi_assets.slides.patches import PatchBag, spread_order
from wsi_assets.slides.synthetic import draw_slide, write_pyramid
from wsi_assets_tests.support.studies import write_slide


def grid(across, down):
    return PatchBag(np.argwhere(np.ones((across, down))) * 390 + 77, 390.2, 0.328)


@given(st.integers(30, 150), st.integers(30, 150), st.integers(0, 600))
def test_any_stretch_of_the_order_covers_each_quadrant_evenly(across, down, start):
    order = spread_order(bag := grid(across, down))
    assert sorted(order) == list(range(len(bag)))
    quadrants = (bag.coords[order[start : start + 256]] > bag.coords.mean(axis=0)) @ [1, 2]
    assert np.abs(np.bincount(quadrants) - 64).max() <= 12  # At random, one count in ten would be further off.


@pytest.mark.parametrize(("share", "encoded"), [(0.1, 512), (0.9, 512), (0.5001, 10_000)])
def test_a_clear_majority_stops_early_and_a_tie_does_not(share, encoded):
    bag, asked = grid(100, 100), []
    positive = np.random.default_rng(0).permutation(10_000)[:, None] < share * 10_000

    def encode(indices):
        asked.extend(indices)
        return positive[indices]

    chosen, features = sample_until_stable(bag, encode, lambda some: some.mean() > 0.5)
    assert (len(asked), list(chosen)) == (encoded, sorted(set(asked)))
    assert np.array_equal(features, positive[chosen])


def test_an_inbox_stops_early_and_shares_its_sample_with_a_challenger_of_the_same_features(slide_study):
    inbox = slide_study.add_inbox(more="early_stop = true")
    slide_study.replace('encoder = "tiny"', 'encoder = "tiny"\nmodel = "mean_pool"')
    write_slide(inbox / "a.tiff", seed=60)
    before = slide_study.stored()
    slide_study("run")
    made = slide_study.stages_made_since(before)
    assert [made.count(stage) for stage in ("sampled_features", "features", "scan_score")] == [1, 0, 2]

    slide_study.replace("input_px = 64", "input_px = 64\npatch_px = 48\nmpp = 1.0")
    write_slide(inbox / "b.tiff", seed=61)
    slide_study("run")
    more = "SELECT s.patches > scores.patches FROM scores JOIN shadow_scores AS s USING (scan_id) ORDER BY scan_id"
    assert slide_study.sql(more) == [(False,), (True,)]
    assert slide_study.sql("SELECT scans FROM challengers") == [(1,)]

    slide_study("deploy", "exp")
    for scan in inbox.iterdir():
        scan.unlink()
    write_pyramid(inbox / "large.tiff", draw_slide("sheets", seed=7, mpp=1, tissue_um=(1500, 1300)), mpp=1)
    slide_study("run", "incoming")
    large = "FROM scores WHERE scan_id = 'large'"
    query = f"SELECT stopped_early, encoded_patches, patches, predicted, heatmap IS NOT NULL {large}"
    ((stopped, encoded, patches, predicted, drawn),) = slide_study.sql(query)
    assert (stopped, encoded, patches > 600, drawn) == (True, 512, True, True)
    again = wsi_assets.open_study(slide_study.folder).score(inbox / "large.tiff", experiment="exp", version=2)
    assert again["novelty"].item() == slide_study.value(f"SELECT novelty {large}")
    slide_study.replace("early_stop = true", "")
    slide_study("run", "incoming")
    assert slide_study.sql(query) == [(False, patches, patches, predicted, True)]


def test_detection_is_refused_for_an_experiment_and_for_its_exported_model(bag_study):
    bag_study.replace('cohort = "main"', 'cohort = "main"\ntask = "detection"\npositive = "B"\nmodel = "mean_pool"')
    bag_study.add_inbox(more="early_stop = true")
    assert "can miss a small focus" in bag_study("run", code=2).err
    bag_study.replace("early_stop = true", "")
    bag_study("run"), bag_study("export", "--experiment", "exp", bag_study / "model")
    bag_study.replace('experiment = "exp"', 'model_folder = "model"\nearly_stop = true')
    assert "can miss a small focus" in bag_study("run", code=2).err
