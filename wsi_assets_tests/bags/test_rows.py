import h5py
import numpy as np
import pytest
import torch

from wsi_assets.bags.feature_bag import RowReader
from wsi_assets.bags.files import read_bag
from wsi_assets.errors import UnusableSlideError

FEATURES = torch.arange(1500.0).view(300, 5)
ROWS = np.array([299, 0, 150, 7, 7, 64, 65, 200])


def hdf5(*, userblock_size=0, **options):
    def write(path):
        with h5py.File(path := path.with_suffix(".h5"), "w", userblock_size=userblock_size) as file:
            file.create_dataset("features", data=FEATURES.numpy(), **options)
        return path

    return write


def appended(path):
    """As CLAM writes: a batch of features, then its coordinates, and so on."""
    with h5py.File(path := path.with_suffix(".h5"), "w") as file:
        for name in ("features", "coords"):
            file.create_dataset(name, (0, 5), "f4", chunks=(1, 5), maxshape=(None, 5))
        for batch in FEATURES.split(64):
            for name, rows in (("features", batch), ("coords", -batch)):
                file[name].resize(len(file[name]) + len(rows), axis=0)
                file[name][-len(rows) :] = rows
                file.flush()
    return path


def tensors(content):
    def write(path):
        torch.save(content, path := path.with_suffix(".pt"))
        return path

    return write


PLAIN = {
    "whole": hdf5(),
    "float16": hdf5(dtype="f2"),
    "chunks of rows": hdf5(chunks=(7, 5), dtype="f8"),
    "appended": appended,
    "tensor": tensors(FEATURES),
    "float16 among others": tensors({"coords": torch.ones(300, 2), "features": FEATURES.half()[None]}),
}
OTHER = {
    "compressed": hdf5(compression="gzip"),
    "chunks of columns": hdf5(chunks=(300, 1)),
    "big-endian": hdf5(dtype=">f4"),
    "after a user block": hdf5(userblock_size=512, chunks=(1, 5)),
    "transposed": tensors(FEATURES.T.contiguous().T),
    "part of a larger tensor": tensors(torch.cat([-FEATURES, FEATURES])[300:]),
    "beside its like": tensors({"before": -FEATURES, "features": FEATURES}),
}


@pytest.mark.parametrize("layout", PLAIN | OTHER)
def test_rows_are_the_bags_own_as_float32_and_plain_ones_need_no_library(tmp_path, monkeypatch, layout):
    reader = RowReader(path := (PLAIN | OTHER)[layout](tmp_path / "bag"), patches=300)
    torch.testing.assert_close(read_bag(path), FEATURES, rtol=0, atol=0)
    if layout in PLAIN:
        monkeypatch.delattr("h5py.File")
        monkeypatch.delattr("torch.load")
    torch.testing.assert_close(reader.read(ROWS), FEATURES[ROWS], rtol=0, atol=0)


def test_rows_that_were_never_written_are_the_fill_value(tmp_path):
    with h5py.File(path := tmp_path / "bag.h5", "w") as file:
        features = file.create_dataset("features", (3, 5), "f4", chunks=(1, 5))
        features[0], features[2] = 1, 2
    assert RowReader(path, patches=3).read(np.arange(3))[:, 0].tolist() == [1, 0, 2]


def test_a_bag_that_is_written_again_is_not_read_at_its_old_places(tmp_path):
    reader = RowReader(hdf5()(tmp_path / "bag"), patches=300)
    appended(tmp_path / "bag")
    with pytest.raises(UnusableSlideError, match="written again"):
        reader.read(ROWS)
