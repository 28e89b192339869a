"""The ranges are those of HiDisc's strong chain."""

import pytest
import torch

from wsi_assets.hidisc.augmentation import add_noise, augment, crop, erase, jitter_colour, tilt
from wsi_assets.recipes import HiDiscSettings

SIDE, VIEWS = 64, 300


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def rulers():
    """Red is a pixel's x and green its y, as shares of the side."""
    places = (torch.arange(SIDE) + 0.5) / SIDE
    return torch.stack([*torch.meshgrid(places, places, indexing="xy"), torch.ones(SIDE, SIDE)]).repeat(VIEWS, 1, 1, 1)


def extent(values):
    return [values.min().item(), values.max().item()]


@pytest.mark.parametrize(("kind", "only_flipped"), [("weak", True), ("strong", False), ("histology", False)])
def test_views_differ_and_stay_images(kind, only_flipped):
    image = torch.rand(3, 32, 32)
    views = augment(image.expand(40, -1, -1, -1), HiDiscSettings(augmentation=kind, colour_jitter=1))
    assert -1e-6 <= views.min() < views.max() <= 1 + 1e-6
    assert (len(views.unique(dim=0)) == 4) == only_flipped


def test_a_crop_lies_within_its_image_and_takes_8_to_100_percent():
    views = crop(rulers())
    width, height = (views[:, :2, -2, -2] - views[:, :2, 1, 1]).T * SIDE / (SIDE - 3)
    assert extent(width * height) == pytest.approx([0.08, 1], abs=0.04)
    assert extent(width / height) == pytest.approx([3 / 4, 4 / 3], abs=0.04)
    assert (views[:, 0, 0, 2:-2].diff() > 0).all()


def test_a_tilt_turns_ten_degrees_and_shifts_further_down_than_across():
    views = tilt(rulers())
    across, down = (views[:, :2, 32, 48] - views[:, :2, 32, 16]).T
    assert extent(down.atan2(across).rad2deg()) == pytest.approx([-10, 10], abs=1.5)
    assert (views[:, :2, 32, 32] - 0.5).abs().amax(dim=0).tolist() == pytest.approx([0.1, 0.3], abs=0.03)
    assert views[:, 2].unique().tolist() == [0, 1]


def test_erasing_blanks_2_to_33_percent():
    assert extent(1 - erase(rulers())[:, 2].mean(dim=(1, 2))) == pytest.approx([0.02, 0.33], abs=0.02)


def test_each_image_gets_its_own_noise():
    spreads = add_noise(torch.full((VIEWS, 3, SIDE, SIDE), 0.5)).std(dim=(1, 2, 3))
    assert extent(spreads) == pytest.approx([0.01, 0.1], abs=0.003)


def test_jitter_keeps_grey_grey_and_changes_a_stain():
    greys = jitter_colour(torch.full((VIEWS, 3, 2, 2), 0.5), strength=0.4)
    assert greys.std(dim=1).max() < 1e-5
    assert extent(greys) == pytest.approx([0.3, 0.7], abs=0.01)
    eosin = torch.tensor([0.6, 0.3, 0.5]).view(1, 3, 1, 1).repeat(VIEWS, 1, 2, 2)
    torch.testing.assert_close(jitter_colour(eosin, strength=0), eosin)
    assert set(jitter_colour(eosin, strength=0.8)[..., 0, 0].argmax(dim=1).tolist()) == {0, 2}


def test_histology_views_lie_all_eight_ways_and_a_fifth_are_grey():
    views = augment(rulers(), HiDiscSettings(augmentation="histology", colour_jitter=0))
    grey = views.std(dim=1).amax(dim=(1, 2)) < 1e-5
    assert grey.double().mean() == pytest.approx(0.2, abs=0.06)
    across, down = (views[~grey, :2, *far] - views[~grey, :2, 1, 1] for far in ((1, -2), (-2, 1)))
    assert len(torch.cat([across, down], dim=1).round().unique(dim=0)) == 8
