import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from wsi_assets.cohorts.likeness import Sketch, look_alikes, mapped, nearest
from wsi_assets.cohorts.splits import inner_folds, split_patients
from wsi_assets.recipes import Splits


def pairs_among(bags):
    bags = [bag.astype(np.float32) for bag in bags]
    return set(look_alikes(list(map(Sketch.of, bags)), bags.__getitem__))


def cohort(rng, *, slides=40, width=64, patches=30):
    return [rng.normal(size=(patches, width)) + rng.normal(size=width) + 3 * (at % 2) for at in range(slides)]


@pytest.mark.parametrize("width", [64, 300])
def test_a_rescan_is_found_though_its_mean_moves_as_far_as_another_slides(width):
    rng = np.random.default_rng(0)
    bags = cohort(rng, width=width)
    rescan = rng.permutation(bags[3])[:25] + rng.normal(0, 0.3, (25, width)) + rng.normal(size=width)
    of_the_same_tumour = rng.normal(size=(30, width)) + bags[5].mean(axis=0) + rng.normal(0, 0.5, width)
    assert pairs_among([*bags, rescan, of_the_same_tumour]) == {(3, 40)}


def test_bags_of_one_row_are_judged_by_that_row():
    rng = np.random.default_rng(0)
    bags = cohort(rng, patches=1)
    assert pairs_among([*bags, bags[7] + rng.normal(0, 0.05, (1, 64))]) == {(7, 40)}


@pytest.mark.parametrize("width", [2, 4, 8, 64])
@pytest.mark.parametrize("patches", [1, 4, 12])
def test_unrelated_bags_make_no_pair_however_small(width, patches):
    rng = np.random.default_rng(0)
    for slides in (0, 4, 9, 60):
        assert pairs_among(cohort(rng, slides=slides, width=width, patches=patches)) == set()


def test_neighbours_are_exact_in_a_small_cohort_and_copies_are_found_in_a_large_one():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(1500, 32)).astype(np.float32)
    assert np.array_equal(nearest(points[:200])[0], cdist(points[:200], points[:200]).argsort(axis=1)[:, 1:9])
    points[1400:] = points[:100] + rng.normal(0, 0.2, (100, 32))
    others, _ = nearest(points)
    assert others[1400:, 0].tolist() == list(range(100))
    assert all(len(set(row)) == 8 for row in others.tolist())


def test_the_map_parts_two_kinds_of_slide_even_beside_a_wild_one():
    means = np.array([bag.mean(axis=0) for bag in cohort(np.random.default_rng(0))], np.float32)
    means[0] *= 1e6
    places, outliers = mapped(means)
    assert outliers[0]
    assert outliers.mean() <= 0.05
    assert np.linalg.norm(places[2::2].mean(axis=0) - places[1::2].mean(axis=0)) > 5 * places[1::2].std(axis=0).max()


@given(
    st.lists(st.sampled_from(range(60)), min_size=6, max_size=6, unique=True),
    st.sampled_from([Splits(), Splits(scheme="kfold", folds=3)]),
    st.booleans(),
)
def test_patients_who_are_alike_share_their_part_and_no_site_is_divided(chosen, splits, by_site):
    classes = {f"p{at}": "AB"[at % 2] for at in range(60)}
    sites = {f"p{at}": f"site{at // 4}" for at in range(60)} if by_site else {}
    alike = [{f"p{one}", f"p{other}"} for one, other in zip(chosen[::2], chosen[1::2], strict=True)]
    whole = [*alike, *({one for one in sites if sites[one] == site} for site in sites.values())]
    for parts in (*split_patients(classes, splits, groups=sites, alike=alike), inner_folds(classes, sites, alike)):
        assert all(len({parts[patient] for patient in patients}) == 1 for patients in whole)


def test_a_chosen_test_patient_is_never_moved_to_a_look_alike():
    classes = {f"p{at}": "AB"[at % 2] for at in range(20)}
    for parts in split_patients(classes, Splits(), fixed_test={"p0", "p1"}, alike=[{"p0", "p2"}]):
        assert {patient for patient, part in parts.items() if part == "test"} == {"p0", "p1"}
