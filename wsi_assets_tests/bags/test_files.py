import os

import h5py
import pytest
import torch

from wsi_assets.bags.files import read_checked_bag
from wsi_assets.errors import UnusableSlideError


def test_tensor_and_hdf5_bags_read_alike(tmp_path):
    features = torch.arange(12.0).view(3, 4)
    torch.save(features.half(), tmp_path / "a.pt")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["features"] = features.numpy()
    assert read_checked_bag(tmp_path / "a.pt").equal(features)
    assert read_checked_bag(tmp_path / "a.h5").equal(features)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (torch.empty(0, 4), "empty"),
        (torch.ones(4), "shape"),
        (torch.full((2, 4), torch.nan), "NaN"),
        ({"features": torch.ones(2, 4)}, "dict"),
    ],
)
def test_a_bad_bag_gets_its_reason(tmp_path, content, reason):
    torch.save(content, tmp_path / "a.pt")
    with pytest.raises(UnusableSlideError, match=reason):
        read_checked_bag(tmp_path / "a.pt")


def test_a_pickle_that_carries_code_is_not_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(MakesFolder(), tmp_path / "a.pt")
    with pytest.raises(UnusableSlideError, match="not a plain tensor"):
        read_checked_bag(tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()
