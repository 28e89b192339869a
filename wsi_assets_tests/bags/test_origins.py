import h5py
import numpy as np
import pytest

from wsi_assets.bags.files import read_bag, read_placement, read_provenance
from wsi_assets.slides.files import finished_bags

CELLS = np.array([[2, 1], [3, 1], [5, 1], [2, 2], [3, 2]])
TRIDENT = {"patch_size": 256, "patch_size_level0": 512, "target_magnification": 20, "name": "a", "overlap": "None"}
STAMP = {"extractor": "uni", "unit": "um", "tile_size_um": 256.0, "tile_size_px": 224, "feat_type": "tile"}


def write(path, name, step, *, on_file=(), on_coords=(), on_features=()):
    with h5py.File(path, "w") as file:
        file.create_dataset(name, data=np.ones((5, 8), np.float16)).attrs.update(on_features)
        file.create_dataset("coords", data=CELLS * step).attrs.update(on_coords)
        file.attrs.update(on_file)
    return path


@pytest.mark.parametrize(
    ("name", "step", "attributes", "side_px", "provenance"),
    [
        ("features", 512, {}, 512, {}),
        (
            "features",
            512,
            {"on_coords": TRIDENT, "on_features": {"encoder": np.bytes_("uni_v1")}},
            512,
            {"tool": "TRIDENT", "encoder": "uni_v1", "patch_px": 256, "magnification": 20},
        ),
        (
            "feats",
            256.0,
            {"on_file": STAMP},
            1024,
            {"tool": "STAMP", "encoder": "uni", "patch_um": 256, "patch_px": 224},
        ),
        ("feats", 224, {}, 1024, {}),
        ("feats", 512, {}, 512, {}),
        ("feats", 224, {"on_coords": {"patch_size_level0": 224}}, 224, {}),
        ("features", 128.0, {"on_file": {"unit": "um"}}, 512, {}),
    ],
    ids=["clam", "trident", "stamp", "oldest stamp", "only named as stamp", "of stamps old step", "says microns"],
)
def test_each_tools_patches_land_on_the_same_cells(tmp_path, name, step, attributes, side_px, provenance):
    placed = read_placement(path := write(tmp_path / "a.h5", name, step, **attributes), source_mpp=0.25)
    assert (placed.side_px, placed.coords.tolist()) == (side_px, (CELLS * side_px).tolist())
    assert read_provenance(path, read_bag(path).shape[1]) == provenance | {"width": 8}


def test_stamps_microns_need_a_resolution_and_its_slide_features_say_so(tmp_path):
    assert read_placement(write(tmp_path / "a.h5", "feats", 256, on_file=STAMP), source_mpp=None) is None
    path = write(tmp_path / "a.h5", "feats", 256, on_file={"feat_type": "slide", "encoder": "titan"})
    assert read_provenance(path, 8) == {"tool": "STAMP", "encoder": "titan", "level": "slide", "width": 8}


def test_a_bag_that_trident_is_writing_is_passed_over(tmp_path):
    (tmp_path / "a.h5.lock").touch()
    assert finished_bags([tmp_path / "a.h5", tmp_path / "b.h5"]) == [tmp_path / "b.h5"]
