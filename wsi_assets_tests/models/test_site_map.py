import numpy as np
import pytest
import torch
from scipy.linalg import fractional_matrix_power

from wsi_assets.models.site_map import Shifts, SiteMap, TrainingSlides, fit_site_map, site_shifts, site_weights
from wsi_assets.models.training import draw_epoch
from wsi_assets.objectives.survival import Survival

WIDTH = 12
NONE = Shifts(np.zeros((0, WIDTH)), np.zeros(0))


def slides_of(means, labels, sites):
    names = (list(map(str, own)) for own in (labels, sites, range(len(means))))
    return TrainingSlides(means, *names, np.eye(2)[labels], site_weights(sites))


def one_site(rng):
    return slides_of(rng.normal(3, 1, (8, WIDTH)), np.arange(8) % 2, ["only"] * 8)


def applied(site_map, rows):
    return site_map(torch.from_numpy(rows).float()).numpy()


def test_a_site_is_measured_about_its_classes_and_counts_as_the_root_of_its_size():
    means = np.array([[1.0, 0]] * 4 + [[-2, 0]] * 9 + [[50, 7]] * 4 + [[0, 99]] * 2)
    sites, patients = ["x"] * 4 + ["y"] * 9 + ["z"] * 4 + ["of one patient"] * 2, [*range(17), "one", "one"]
    shifts = site_shifts(means, "A" * 13 + "B" * 4 + "CC", sites, patients)
    # The mean of A is (2 x 1 + 3 x -2) / 5. Site z has a class to itself, so nothing of it is known to be site.
    assert shifts.rows == pytest.approx(np.array([[1.8, 0], [-1.2, 0], [0, 0]]))
    assert shifts.weights == pytest.approx([2, 3, 2])


@pytest.mark.parametrize("seed", range(5))
def test_the_map_is_the_inverse_root_of_the_scatter_and_follows_any_earlier_map(seed):
    rng, site_map = np.random.default_rng(seed), SiteMap(WIDTH)
    spread, rows = rng.uniform(0.5, 4, WIDTH), rng.normal(size=(20, WIDTH))
    expected, linear = rows, np.eye(WIDTH)
    for slides in (one_site(rng), one_site(rng)):
        rescans, centre = rng.normal(size=(3, WIDTH)), applied(site_map, slides.means).mean(axis=0)
        fit_site_map(site_map, slides, NONE, Shifts(rescans, np.ones(3)), spread=spread)
        moved = rescans @ linear / spread
        root = fractional_matrix_power(np.eye(WIDTH) + 100 * moved.T @ moved / 3, -0.5)
        step = root / spread[:, None] * spread
        expected, linear = centre + (expected - centre) @ step, linear @ step
        assert applied(site_map, rows) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("reference_axis", "is_strong"), [(1, True), (0, False)])
def test_a_reference_is_followed_only_as_far_as_it_helps_at_unseen_sites(reference_axis, is_strong):
    """The class lies along axis 0, and in part along axis 1, where the few training sites also differ."""
    rng, sites = np.random.default_rng(0), np.arange(400) % 10
    labels, means = sites % 2, rng.normal(size=(400, WIDTH))
    means[:, 0] += 2 * labels
    if is_strong:
        means[:, 1] += np.array([3, 4, -2, 5, 0, -3, -4, 1, -1, 3])[sites]
    reference = Shifts(np.outer(rng.normal(0, 3, 100), np.eye(WIDTH)[reference_axis]), np.full(100, 5.0))
    fitted = fit_site_map(SiteMap(WIDTH), slides_of(means, labels, sites), reference, NONE, spread=np.ones(WIDTH))
    assert (fitted.strength > 0) == is_strong


def test_classes_are_drawn_evenly_and_their_sites_by_the_root_of_their_size():
    sites, rng = np.repeat(["small", "large", "other class"], [10, 90, 20]), np.random.default_rng(0)
    labels, weights = (sites == "other class").astype(float), site_weights(sites)
    drawn = sites[np.concatenate([draw_epoch(labels, rng, evenly=True, weights=weights) for _ in range(200)])]
    assert [np.mean(drawn == name) for name in ("small", "large")] == pytest.approx([1 / 8, 3 / 8], abs=0.01)


def test_a_linear_model_of_survival_fits_martingale_residuals():
    follow_up = np.array([[1.0, 1], [2, 0], [3, 1], [3, 1], [5, 0]])
    hazard = [1 / 5, 1 / 5, 1 / 5 + 2 / 3, 1 / 5 + 2 / 3, 1 / 5 + 2 / 3]  # Nelson and Aalen's, by hand.
    assert Survival().linear_targets(follow_up)[:, 0] == pytest.approx(follow_up[:, 1] - hazard)
