import shutil

import numpy as np
import psutil
import pydicom
import pytest
import tifffile
import zarr

from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.slides.opening import open_slide
from wsi_assets_tests.support.containers import (
    read_fields,
    shrunk,
    specimen,
    write_dicom,
    write_ome_tiff,
    write_ome_zarr,
    write_tiff,
)

FIRST, SECOND = specimen(1), specimen(2, tissue_um=(500, 200))


def as_ome_tiff(folder, scenes):
    return write_ome_tiff(folder / "a.ome.tif", [(pixels, 0.5, "") for pixels in scenes])


def as_dicom(folder, scenes):
    for number, pixels in enumerate(scenes):
        write_dicom(folder, {0.5: pixels, 2: shrunk(pixels, 4)}, name=f"{number}_{{}}.dcm")
    return folder


def as_plain_tiff(folder, scenes):
    for pixels in scenes:
        levels = [pixels, shrunk(pixels, 4)]
        write_tiff(folder / "a.tif", levels, append=True, resolution=(20_000, 20_000), resolutionunit="CENTIMETER")
    return folder / "a.tif"


def as_ome_zarr(folder, scenes):
    zarr.open_group(folder / "a.zarr", mode="w", zarr_format=2).attrs["bioformats2raw.layout"] = 3
    for number, pixels in enumerate(scenes):
        write_ome_zarr(folder / f"a.zarr/{number}", pixels)
    return folder / "a.zarr"


def doubts_of(path):
    with open_slide(path) as slide:
        return slide.doubts


@pytest.mark.parametrize("write", [as_ome_tiff, as_dicom, as_plain_tiff, as_ome_zarr])
@pytest.mark.parametrize("second", [SECOND, specimen(3)], ids=["other size", "same size"])
def test_scenes_lie_side_by_side(tmp_path, write, second):
    path = write(tmp_path, [FIRST, second])
    for level, times in enumerate((1, 4)):
        for seen, scene in zip(read_fields(path, level=level), (FIRST, second), strict=True):
            np.testing.assert_array_equal(seen, shrunk(scene, times))
    with open_slide(path) as slide:
        assert (slide.stated_mpp, set(slide.doubts)) == (0.5, {"several_scenes"})
        row = slide.read(-10, -10, level=0, width_px=slide.bounds.width + 10, height_px=100)
    np.testing.assert_array_equal(row[10:, -second.shape[1] :], second[:90])
    assert row[:10].min() == row[:, 1050:1570].min() == 255


@pytest.mark.parametrize("write", [as_ome_tiff, as_dicom, as_plain_tiff])
@pytest.mark.parametrize("scenes", [[FIRST], [FIRST, SECOND]], ids=["one", "two"])
def test_closing_a_slide_closes_every_file_of_it(tmp_path, write, scenes):
    with open_slide(write(tmp_path, scenes)) as slide:
        slide.read(0, 0, level=0, width_px=slide.bounds.width, height_px=8)
    assert [file.path for file in psutil.Process().open_files() if file.path.startswith(str(tmp_path))] == []


def test_a_scene_at_another_magnification_is_resampled(tmp_path):
    finer = specimen(2, mpp=0.25, tissue_um=(100, 80))
    path = write_ome_tiff(tmp_path / "a.ome.tif", [(FIRST, 0.5, "20x"), (finer, 0.25, "40x")])
    np.testing.assert_array_equal(read_fields(path)[1], shrunk(finer, 2))


@pytest.mark.parametrize(
    ("other", "doubts"),
    [
        ((SECOND[:300], None, "label image"), set()),
        ((SECOND[:300], 0.5, "a.svs - macro"), set()),
        ((shrunk(FIRST, 2), 0.5, "a.svs #2"), set()),
        ((shrunk(FIRST, 2), 1.0, "a.svs #2"), set()),
        ((SECOND, 8.0, "b"), {"images_left_out"}),
        ((SECOND, None, "b"), {"images_left_out"}),
        ((np.vstack([SECOND, SECOND]), 0.5, "overview"), {"images_left_out"}),
    ],
    ids=["label", "macro", "level with level 0's size", "level", "coarse", "no resolution", "larger overview"],
)
def test_what_is_no_scene_stays_out_of_the_bag(tmp_path, other, doubts):
    path = write_ome_tiff(tmp_path / "a.ome.tif", [other, (FIRST, 0.5, "a")])
    np.testing.assert_array_equal(read_fields(path), [FIRST])
    assert set(doubts_of(path)) == doubts


def test_focal_planes_in_a_plain_tiff_are_not_scenes(tmp_path):
    path = as_plain_tiff(tmp_path, [FIRST, FIRST - 3])
    np.testing.assert_array_equal(read_fields(path), [FIRST])
    assert "same area" in doubts_of(path)["images_left_out"]


def test_pages_of_photographs_are_all_read(tmp_path):
    for pixels in (FIRST, SECOND):
        tifffile.imwrite(tmp_path / "a.tif", pixels, append=True, metadata=None)
    np.testing.assert_array_equal(read_fields(tmp_path / "a.tif")[1], SECOND)


def test_two_patients_series_are_never_one_bag(tmp_path):
    for patient in "ab":
        write_dicom(tmp_path, {0.5: FIRST}, name=patient, patient=patient)
    with pytest.raises(UnusableSlideError, match="several patients") as refusal:
        open_slide(tmp_path)
    assert refusal.value.status == Status.UNSUPPORTED


def test_dicom_files_that_are_not_read_are_named(tmp_path):
    write_dicom(tmp_path, {0.5: FIRST})
    write_dicom(tmp_path, {20: SECOND}, name="a_label.dcm", kind="LABEL")
    (tmp_path / "cut.dcm").write_bytes((tmp_path / "level0.dcm").read_bytes()[:200])
    np.testing.assert_array_equal(read_fields(tmp_path), [FIRST])
    assert "a_label.dcm, cut.dcm" in doubts_of(tmp_path)["files_left_out"]


@pytest.mark.parametrize("stored", [{}, {"tile": (256, 256), "subfiletype": 1}], ids=["in strips", "as reduced"])
def test_a_scene_stored_like_a_label_or_a_level_is_read(tmp_path, stored):
    path = as_plain_tiff(tmp_path, [FIRST])
    with tifffile.TiffWriter(path, append=True) as tiff:
        tiff.write(SECOND, metadata=None, resolution=(20_000, 20_000), resolutionunit="CENTIMETER", **stored)
    np.testing.assert_array_equal(read_fields(path)[1], SECOND)


def test_a_small_page_in_strips_is_a_label(tmp_path):
    with tifffile.TiffWriter(path := as_plain_tiff(tmp_path, [FIRST]), append=True) as tiff:
        tiff.write(SECOND[:200, :200], metadata=None)
    assert doubts_of(path) == {}


def test_series_after_a_gap_are_read(tmp_path):
    path = as_ome_zarr(tmp_path, [FIRST, SECOND])
    (path / "1").rename(path / "2")
    np.testing.assert_array_equal(read_fields(path)[1], SECOND)
    assert set(doubts_of(path)) == {"several_scenes", "images_absent"}


def test_a_damaged_scene_is_left_out_and_the_others_are_read(tmp_path):
    path = as_ome_zarr(tmp_path, [FIRST, SECOND])
    shutil.rmtree(path / "1/1")
    np.testing.assert_array_equal(read_fields(path), [FIRST])
    assert "damaged" in doubts_of(path)["images_left_out"]


def test_a_second_scene_in_one_dicom_series_is_said_to_be_left_out(tmp_path):
    series = write_dicom(tmp_path, {0.5: FIRST})
    write_dicom(tmp_path, {0.5: SECOND[100:500, 100:700]}, name="other.dcm")
    tags = pydicom.dcmread(tmp_path / "other.dcm")
    tags.SeriesInstanceUID = series
    tags.save_as(tmp_path / "other.dcm")
    assert "600 x 400" in doubts_of(tmp_path)["scene_left_out"]


@pytest.mark.parametrize("content", [b"", bytes(500)], ids=["empty", "zeros"])
def test_a_lost_dicom_level_with_no_extension_is_named(tmp_path, content):
    write_dicom(tmp_path, {0.5: FIRST, 2: shrunk(FIRST, 4)}, name="IM{}")
    (tmp_path / "DONE").touch()
    assert doubts_of(tmp_path) == {}
    (tmp_path / "IM0").write_bytes(content)
    assert "IM0" in doubts_of(tmp_path)["files_left_out"]
