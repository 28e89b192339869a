import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wsi_assets.pipeline.scan.sampled_features import sample_until_stable
from wsi_assets.slides.patches import PatchBag, spread_order
from wsi_assets.slides.synthetic import draw_slide, write_pyramid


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


def test_an_inbox_records_that_it_stopped_early_and_scores_in_full_once_told_to(slide_study):
    slide_study.replace("input_px = 64", "input_px = 64\npatch_px = 96")
    slide_study("run"), slide_study("deploy", "exp")
    inbox = slide_study.add_inbox(more="early_stop = true")
    write_pyramid(inbox / "large.tiff", draw_slide("sheets", seed=7, tissue_um=(1500, 1300)), mpp=0.5)
    slide_study("run")
    query = "SELECT stopped_early, encoded_patches, patches, predicted, heatmap IS NOT NULL FROM scores"
    ((stopped, encoded, patches, predicted, drawn),) = slide_study.sql(query)
    assert (stopped, encoded, patches > 600, drawn) == (True, 512, True, True)
    slide_study.replace("early_stop = true", "")
    slide_study("run")
    assert slide_study.sql(query) == [(False, patches, patches, predicted, True)]


def test_detection_is_refused_for_an_experiment_and_for_its_exported_model(bag_study):
    bag_study.replace('cohort = "main"', 'cohort = "main"\ntask = "detection"\npositive = "B"')
    bag_study.add_inbox(more="early_stop = true")
    assert "can miss a small focus" in bag_study("run", code=2).err
    bag_study.replace("early_stop = true", "")
    bag_study("run"), bag_study("deploy", "exp"), bag_study("export", "--experiment", "exp", bag_study / "model")
    bag_study.replace('experiment = "exp"', 'model_folder = "model"\nearly_stop = true')
    assert "can miss a small focus" in bag_study("run", code=2).err
