import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from wsi_assets.slides.colour import Macenko, NoFitError, Reinhard
from wsi_assets.slides.synthetic import draw_slide

# Ruifrok and Johnston's densities.
HAEMATOXYLIN, EOSIN, DAB = (0.65, 0.70, 0.29), (0.07, 0.99, 0.11), (0.27, 0.57, 0.78)
USUAL_REFERENCE = (0.5626, 0.7201, 0.4062), (0.2159, 0.8012, 0.5581)


def amounts_of_stain():
    """A quarter each of glass, of either stain alone, and of both. Each stain's 99th percentile is 1."""
    amounts = np.random.default_rng(0).uniform(0.4, 1, (4, 2500, 2)) * [[[0, 0]], [[1, 0]], [[0, 1]], [[1, 1]]]
    return amounts / np.percentile(amounts[1:], 99, axis=(0, 1))


def dyed(stains, strengths=(1, 1)):
    """By the law of Beer and Lambert."""
    unit = stains / np.linalg.norm(stains, axis=1, keepdims=True)
    return np.round(256 * np.exp(-(amounts_of_stain() * strengths) @ unit) - 1).astype(np.uint8)


def normalise(method, image):
    return method.fitted(image.reshape(-1, 3))(image).astype(int)


@given(st.floats(0.8, 2), st.floats(0.8, 1.6), st.floats(0, 0.2), st.floats(0, 0.3))
def test_macenko_gives_any_dyes_at_any_strength_the_references_colours(first, second, redder, bluer):
    stains = np.array([HAEMATOXYLIN, EOSIN]) + np.array([[redder, 0, 0], [0, 0, bluer]])
    image = dyed(stains, (first, second))
    assert np.abs(normalise(Macenko, image) - dyed(USUAL_REFERENCE, (1.9705, 1.0308))).mean() < 3
    assert (normalise(Macenko, image)[0] == 255).all()


def test_reinhard_gives_the_tissue_the_references_moments_however_much_glass_there_is():
    tissue = dyed([HAEMATOXYLIN, EOSIN], (1.2, 0.8))[3:]
    on_glass = np.concatenate([tissue, np.full((5, 2500, 3), 246, np.uint8)])
    assert (normalise(Reinhard, on_glass)[:1] == normalise(Reinhard, tissue)).all()
    to_cones = np.array([[0.3811, 0.5783, 0.0402], [0.1967, 0.7244, 0.0782], [0.0241, 0.1288, 0.8444]])
    long, medium, short = np.log(to_cones @ (normalise(Reinhard, tissue)[0].T + 1))
    axes = np.array([(long + medium + short) / 3**0.5, (long + medium - 2 * short) / 6**0.5, (long - medium) / 2**0.5])
    # The brightest pixels are cut off at white.
    np.testing.assert_allclose(axes.mean(axis=1), [8.741, -0.124, 0.0445], atol=0.04)
    np.testing.assert_allclose(axes.std(axis=1), [0.614, 0.110, 0.0286], rtol=0.15)


def test_reinhard_leaves_glass_white_beside_tissue_of_nearly_one_colour():
    slide = draw_slide("glands", seed=0, mpp=2)
    assert (normalise(Reinhard, slide)[:10] == 255).all()


@pytest.mark.parametrize(
    ("methods", "image", "why"),
    [
        ([Macenko, Reinhard], np.full((99, 99, 3), 250, np.uint8), "too few of its pixels"),
        ([Macenko, Reinhard], np.zeros((99, 99, 3), np.uint8), "too few of its pixels"),
        ([Macenko, Reinhard], dyed([(1, 1, 1), (1, 1, 1)]), "it is grey"),
        ([Macenko], dyed([EOSIN, EOSIN]), "only one stain"),
        ([Macenko], dyed([HAEMATOXYLIN, DAB]), "not those of haematoxylin and eosin"),
        ([Reinhard], np.full((99, 99, 3), (200, 120, 180), np.uint8), "hardly varies"),
    ],
)
def test_what_cannot_be_fitted_says_why(methods, image, why):
    for method in methods:
        with pytest.raises(NoFitError, match=why):
            normalise(method, image)


@pytest.mark.real_data
@pytest.mark.parametrize("method", [Macenko, Reinhard])
def test_a_real_field_and_its_faded_copy_come_out_alike(data, method):
    field = np.asarray(Image.open(data / "glas/images/train_1.jpg"))
    faded = np.round(256 * ((field + 1.0) / 256) ** 0.6 - 1).astype(np.uint8)
    assert np.abs(field - faded.astype(int)).mean() > 25
    assert np.abs(normalise(method, field) - normalise(method, faded)).mean() < 5
