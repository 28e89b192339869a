import os

import h5py
import numpy as np
import pytest
import torch

from wsi_assets.bags.files import read_checked_bag, read_placement, read_provenance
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
        (torch.full((2, 4), torch.nan), "NaN"),
        (torch.ones(2, 3, 4), "shape"),
        ([torch.ones(2, 4)], "list"),
        ({"student": torch.ones(2, 8), "teacher": torch.ones(2, 8)}, "no single matrix"),
        ({"coords": torch.ones(9, 2)}, "no single matrix"),
        (torch.ones(2, 4).to_sparse(), "no single matrix"),
    ],
)
def test_a_bad_bag_gets_its_reason(tmp_path, content, reason):
    torch.save(content, tmp_path / "a.pt")
    with pytest.raises(UnusableSlideError, match=reason):
        read_checked_bag(tmp_path / "a.pt")


@pytest.mark.filterwarnings("error")
def test_values_beyond_float32_are_refused_without_a_warning(tmp_path):
    with pytest.raises(UnusableSlideError, match="infinite"):
        read_checked_bag(save_hdf5(tmp_path / "a.h5", {"features": np.full((3, 8), 1e300)}))


def test_a_pickle_that_carries_code_is_not_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(MakesFolder(), tmp_path / "a.pt")
    with pytest.raises(UnusableSlideError, match="not a plain tensor"):
        read_checked_bag(tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()


FEATURES = torch.arange(18.0).view(3, 6)
COORDS = torch.tensor([[0, 0], [256, 0], [512, 0]])


def save_hdf5(path, arrays, **attributes):
    with h5py.File(path, "w") as file:
        file.update({name: np.asarray(array) for name, array in arrays.items()})
        file.attrs.update(attributes)
    return path


@pytest.mark.parametrize("shape", [(1, 3, 6), (1, 1, 3, 6), (3, 1, 6), (3, 6, 1, 1)])
@pytest.mark.parametrize("name", ["features", "feats", "embeddings", "uni_v2"])
def test_padding_axes_and_the_arrays_name_make_no_difference(tmp_path, shape, name):
    arrays = {"coords": COORDS[None], name: FEATURES.view(shape), "label": torch.tensor(1)}
    torch.save(arrays | {"slide_id": "s1"}, tmp_path / "a.pt")
    assert read_checked_bag(tmp_path / "a.pt").equal(FEATURES)
    assert read_checked_bag(save_hdf5(tmp_path / "a.h5", arrays)).equal(FEATURES)
    for path in (tmp_path / "a.pt", tmp_path / "a.h5"):
        assert read_placement(path, source_mpp=0.25).coords.tolist() == COORDS.tolist()


def test_a_batch_of_one_patch_stays_a_bag(tmp_path):
    torch.save(torch.ones(1, 1, 6), tmp_path / "a.pt")
    assert read_checked_bag(tmp_path / "a.pt").shape == (1, 6)


@pytest.mark.parametrize("arrays", [{"features/uni": FEATURES}, {"features": [b"text"]}, {"features": 1.0}])
def test_an_hdf5_file_of_another_layout_is_a_result(tmp_path, arrays):
    with pytest.raises(UnusableSlideError, match="no array named"):
        read_checked_bag(save_hdf5(tmp_path / "a.h5", arrays))


def test_another_tools_note_of_provenance_is_passed_over(tmp_path):
    path = save_hdf5(tmp_path / "a.h5", {"features": FEATURES}, provenance="made on Tuesday")
    assert read_provenance(path, 6) == {"width": 6}
