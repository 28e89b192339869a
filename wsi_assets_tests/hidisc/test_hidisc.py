import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from wsi_assets.encoders.catalog import EncoderSpec
from wsi_assets.encoders.network import PatchNetwork
from wsi_assets.encoders.weights import untrained
from wsi_assets.hidisc.training import (
    DamagedSlideError,
    PatchReader,
    Sampler,
    SlideEntry,
    learning_rate,
    level_losses,
    pretrain,
)
from wsi_assets.pipeline.shared.feature_views import PatchBank, knn_metrics
from wsi_assets.recipes import HiDiscSettings
from wsi_assets.slides.opening import open_slide
from wsi_assets.slides.patches import PatchBag
from wsi_assets.slides.synthetic import draw_slide, write_pyramid
from wsi_assets_tests.support.damage import ruin_tile


def loss_from_the_paper(z, ids):
    z = z / np.linalg.norm(z, axis=1, keepdims=True)
    terms = []
    for i in range(len(z)):
        everyone = sum(math.exp(z[i] @ z[a] / 0.07) for a in range(len(z)) if a != i)
        if positives := [p for p in range(len(z)) if p != i and ids[p] == ids[i]]:
            terms.append(-np.mean([math.log(math.exp(z[i] @ z[p] / 0.07) / everyone) for p in positives]))
    return np.mean(terms) if terms else 0


@given(st.lists(st.integers(0, 11), min_size=2, max_size=16))
def test_the_loss_follows_the_papers_equation(patches):
    z = np.random.default_rng(0).normal(size=(len(patches), 8))
    ancestors = np.array([patches, np.floor_divide(patches, 2), np.floor_divide(patches, 4)])
    found = level_losses(torch.from_numpy(z), torch.from_numpy(ancestors), temperature=0.07)
    assert found.tolist() == pytest.approx([loss_from_the_paper(z, ids) for ids in ancestors], abs=1e-4)


def test_identical_embeddings_give_the_check_value():
    ancestors = torch.stack([torch.arange(80) // size for size in (2, 4, 8)])
    assert level_losses(torch.ones(80, 4), ancestors, temperature=0.07).tolist() == pytest.approx([4.369448] * 3)


@given(st.lists(st.lists(st.integers(1, 5), min_size=1, max_size=3), min_size=3, max_size=12))
def test_an_epoch_visits_each_patient_once_and_repeats_only_what_is_scarce(patients):
    slides = [SlideEntry(f"p{number}", size) for number, sizes in enumerate(patients) for size in sizes]
    sampler = Sampler(slides, HiDiscSettings(batch_images=32))
    picks = [pick for step in range(math.ceil(len(patients) / 4)) for pick in sampler.batch(step)]
    assert Counter(pick.patient for pick in picks) == dict.fromkeys(range(len(patients)), 4)
    for number, sizes in enumerate(patients):
        assert len({pick.slide for pick in picks if pick.patient == number}) == min(2, len(sizes))
    for first, second in zip(picks[::2], picks[1::2], strict=True):
        assert slides[first.slide].patient == f"p{first.patient}"
        assert (first.patch != second.patch) == (slides[first.slide].patches > 1)


def test_balancing_repeats_the_smaller_group():
    slides = [SlideEntry(f"p{number}", 9, "rare" if number < 2 else "common") for number in range(10)]
    picks = Sampler(slides, HiDiscSettings(variant="patch", batch_images=32)).batch(0)
    assert Counter(slides[pick.slide].group for pick in picks) == {"rare": 8, "common": 8}


@pytest.mark.parametrize("variant", ["patch", "slide", "patient"])
def test_a_few_patients_fill_the_batch_with_different_patches(variant):
    slides = [SlideEntry(f"p{number % 4}", 10_000) for number in range(12)]
    picks = Sampler(slides, HiDiscSettings(variant=variant, batch_images=128)).batch(0)
    assert len(set(picks)) == 64
    assert Counter(pick.patient for pick in picks) == dict.fromkeys(range(4), 16)


def test_the_schedule_warms_up_then_follows_a_cosine():
    rates = [learning_rate(HiDiscSettings(iterations=1000), step) for step in (0, 50, 100, 550, 1000)]
    assert rates == pytest.approx([0, 5e-4, 1e-3, 5e-4, 0])


def test_training_learns_and_a_resumed_run_ends_with_the_same_weights(tmp_path):
    settings = HiDiscSettings(iterations=24, batch_images=32, augmentation="weak", learning_rate=3e-3)
    pixels = [draw_slide(("glands", "sheets")[seed % 2], seed=seed, mpp=4) for seed in range(4)]
    steps = []

    def trained(checkpoint, stop_at=None):
        def on_step(step):
            steps.append(step)
            if step == stop_at:
                raise KeyboardInterrupt

        torch.manual_seed(0)
        network = PatchNetwork(untrained(EncoderSpec(architecture="test_resnet", input_px=32)), None)
        sampler = Sampler([SlideEntry(str(number), 4) for number in range(4)], settings)

        def read(slide, patch):
            return pixels[slide][80:112, 50 + 32 * patch : 82 + 32 * patch]

        curve = pretrain(network, sampler, read, settings, checkpoint=checkpoint, checkpoint_seconds=0, on_step=on_step)
        return network.state_dict(), np.sum(curve, axis=1)

    whole, curve = trained(tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        trained(tmp_path / "broken", stop_at=9)
    resumed, _ = trained(tmp_path / "broken")
    assert steps == 2 * list(range(24))
    assert all(whole[name].equal(resumed[name]) for name in whole)
    assert curve[-4:].mean() < 0.9 * curve[:4].mean()


def test_a_damaged_patch_is_skipped_and_a_damaged_slide_ends_the_tries(tmp_path):
    write_pyramid(tmp_path / "a.tiff", draw_slide("glands", seed=0), mpp=0.5)
    ruin_tile(tmp_path / "a.tiff", 0)
    bags = [PatchBag(np.array(coords), 256, 0.5) for coords in ([[0, 0], [512, 512]], [[0, 0]])]
    reader = PatchReader(lambda _: open_slide(tmp_path / "a.tiff"), bags, size_px=256, budget_bytes=1 << 20)
    assert np.array_equal(reader.read(0, 0), reader.read(0, 1))
    with pytest.raises(DamagedSlideError):
        reader.read(1, 0)


def test_knn_votes_by_similarity_with_no_further_softmax():
    bank = PatchBank(torch.tensor([[2.0, 0], [0.6, 0.8], [0, 5]]), torch.tensor([0, 1, 1]), classes=2)
    weights = np.exp(np.array([1, 0.6, 0]) / 0.07)
    assert bank.votes(torch.tensor([[3.0, 0]]))[0, 0] == pytest.approx(weights[0] / weights.sum())
    metrics = knn_metrics(np.array([0, 0, 2]), np.array([[0.7, 0.2, 0.1], [0.3, 0.6, 0.1], [0.5, 0.3, 0.2]]))
    assert [metrics[name] for name in ("accuracy", "top2_accuracy", "balanced_accuracy")] == [1 / 3, 2 / 3, 0.25]
