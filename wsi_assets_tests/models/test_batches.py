import h5py
import numpy as np
import pytest
import torch

from wsi_assets.bags.feature_bag import BagSet, FeatureBag
from wsi_assets.models.aggregator import build_model
from wsi_assets.recipes import ModelRecipe, Training


def write_bag(path, features, shape):
    if path.suffix == ".pt":
        torch.save(features.reshape(shape).half(), path, _use_new_zipfile_serialization=path.stem != "old")
        return path
    with h5py.File(path, "w") as file:
        file["features"] = features.reshape(shape)
        file["coords"] = np.stack([np.arange(len(features)) * 512, np.zeros(len(features), int)], axis=1)
        file["coords"].attrs.update(patch_size_level0=512, level0_magnification=40)
    return path


@pytest.mark.parametrize("name", ["bag.pt", "old.pt", "bag.h5"])
@pytest.mark.parametrize("shape", [(-1, 5), (1, -1, 5), (-1, 5, 1, 1)])
def test_a_sample_from_disk_is_that_from_memory_and_reads_no_whole_bag(tmp_path, monkeypatch, name, shape):
    rows = torch.arange(60.0).view(12, 5)
    files = [[write_bag(tmp_path / name, rows[:7], shape), write_bag(tmp_path / "second.h5", rows[7:], shape)]]
    kept, on_disk = (BagSet(files, np.zeros(1), budget_bytes=budget) for budget in (1 << 20, 0))
    assert kept.size_of(0) == on_disk.size_of(0) == 12
    monkeypatch.delattr(FeatureBag, "read")
    for count in (1, 4, 30):
        first, second = (
            bags.sample(0, bags.draw_rows(0, count, np.random.default_rng(count))) for bags in (kept, on_disk)
        )
        assert len(first) == count
        assert first.features.equal(second.features)
        assert first.slides.tolist() == (first.features[:, 0] >= 35).int().tolist()


def test_a_patients_slides_lie_side_by_side_in_micrometres(tmp_path):
    paths = [write_bag(tmp_path / f"{name}.h5", torch.zeros(3, 5), (-1, 5)) for name in "ab"]
    bag = FeatureBag.read(paths, with_coords=True)
    assert bag.coords_um[:3, 0].tolist() == [0, 128, 256]
    assert bag.coords_um[3:, 0].min() > 1000
    assert (
        FeatureBag.read(
            [paths[0], write_bag(tmp_path / "c.pt", torch.zeros(3, 5), (-1, 5))], with_coords=True
        ).coords_um
        is None
    )


@pytest.mark.parametrize("model", ["clam_mb", "clam_sb", "abmil", "mmil"])
def test_a_batchs_loss_is_the_mean_of_its_bags(model):
    torch.manual_seed(0)
    network = build_model(5, ModelRecipe(model=model, classes=tuple("abc"), training=Training(hidden_width=16))).eval()
    bags, labels = torch.randn(4, 20, 5), np.array([2.0, 0, 1, 2])
    singly = [network.loss(bag[None], [None], label[None]).item() for bag, label in zip(bags, labels, strict=True)]
    assert network.loss(bags, [None] * 4, labels).item() == pytest.approx(np.mean(singly), abs=1e-5)


@pytest.mark.parametrize("patches", [3, 1001])
def test_a_bags_moments_are_exact_far_from_zero(tmp_path, patches):
    features = torch.randn(patches, 5, generator=torch.Generator().manual_seed(0)) + 1e4
    features[:, 0] = 0.1
    bags = BagSet([[write_bag(tmp_path / "a.h5", features, (-1, 5))]], np.zeros(1), budget_bytes=0)
    (variance,), (mean,) = bags.moments
    assert variance.tolist() == pytest.approx(features.double().numpy().var(axis=0), rel=1e-6)
    assert mean.tolist() == pytest.approx(features.double().numpy().mean(axis=0), rel=1e-6)
