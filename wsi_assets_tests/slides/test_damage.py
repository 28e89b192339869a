import errno
import json

import numpy as np
import pytest

from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.slides import opening
from wsi_assets_tests.support.containers import read_fields, specimen, write_ome_zarr, write_tiff

PIXELS = specimen()[:300, :300]


@pytest.mark.parametrize("omero", [None, [], {"channels": None}, {"channels": [None, 3, "a"]}])
def test_malformed_display_settings_are_passed_over(tmp_path, omero):
    np.testing.assert_array_equal(read_fields(write_ome_zarr(tmp_path / "a.zarr", PIXELS, omero=omero)), [PIXELS])


@pytest.mark.parametrize("multiscales", [None, [], [None], [3], [{"axes": [None], "datasets": [None]}]])
def test_malformed_levels_are_unreadable(tmp_path, multiscales):
    path = write_ome_zarr(tmp_path / "a.zarr", PIXELS)
    (path / ".zattrs").write_text(json.dumps({"multiscales": multiscales}))
    with pytest.raises(UnusableSlideError) as refusal:
        opening.open_slide(path)
    assert refusal.value.status == Status.UNREADABLE


@pytest.mark.parametrize(
    ("error", "raised"),
    [(ZeroDivisionError(), UnusableSlideError), (OSError(errno.EIO, "disk"), OSError), (MemoryError(), MemoryError)],
)
def test_only_the_files_own_faults_become_a_status(tmp_path, monkeypatch, error, raised):
    def fail(_):
        raise error

    monkeypatch.setattr(opening, "OpenSlideFile", fail)
    with pytest.raises(raised):
        opening.open_slide(write_tiff(tmp_path / "a.tif", [PIXELS]))
