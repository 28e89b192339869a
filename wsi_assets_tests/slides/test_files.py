import numpy as np
import pytest
import tifffile

from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.slides.files import SLIDE_SUFFIXES, index_by_name, look_up, parts_of, scan_id_of, scans_in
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

PIXELS = specimen()[:400, :600]
LEVELS = {0.5: PIXELS, 2: shrunk(PIXELS, 4)}


def scans(root):
    return {scan_id_of(root, path): path for path in scans_in(root, photos=False)}


@pytest.mark.parametrize(
    "write",
    [
        lambda root: write_ome_tiff(root / "s.1.ome.btf", [(PIXELS, 0.5, "")]),
        lambda root: write_ome_tiff(root / "s.1.ome.tf2", [(PIXELS, 0.5, "")]),
        lambda root: write_ome_tiff(root / "s.1.OME.TF8", [(PIXELS, 0.5, "")]),
        lambda root: write_tiff(root / "s.1.qptiff", [PIXELS]),
        lambda root: write_ome_zarr(root / "s.1.ome.zarr", PIXELS),
        lambda root: write_ome_zarr(root / "s.1", PIXELS, version="0.5"),
        lambda root: write_dicom(root / "s.1", LEVELS, name="IM0000{}"),
        lambda root: write_dicom(root / "s.1", LEVELS, name="1.2.840.{}"),
    ],
    ids=["btf", "tf2", "tf8", "qptiff", "zarr", "zarr with no suffix", "bare dicom", "dicom named by UID"],
)
def test_a_slide_is_found_by_its_name_and_read(tmp_path, write):
    write(tmp_path)
    (tmp_path / "README").write_text("Not a slide. " * 20)
    (path,) = index_by_name(tmp_path, SLIDE_SUFFIXES)["s.1"]
    assert scans(tmp_path) == {"s.1": path}
    np.testing.assert_array_equal(read_fields(path), [PIXELS])


def test_a_dicom_export_is_found_under_its_outer_folder(tmp_path):
    write_dicom(tmp_path / "nested/DICOM/SE0", LEVELS, name="IM{}")
    write_dicom(tmp_path / "labelled", LEVELS)
    (tmp_path / "labelled/label.jpg").touch()
    write_dicom(tmp_path / "twice/twice", LEVELS)
    index = index_by_name(tmp_path, SLIDE_SUFFIXES)
    for name in ("nested", "labelled", "twice"):
        (path,) = index[name]
        np.testing.assert_array_equal(read_fields(path), [PIXELS])


@pytest.mark.parametrize("within", ["", "monday/"])
def test_loose_dicom_files_are_grouped_by_series(tmp_path, within):
    folder = tmp_path / within
    first, second = (write_dicom(folder, LEVELS, name=f"{{}}{letter}.dcm") for letter in "ab")
    write_dicom(folder, {0.5: PIXELS}, name="single.dcm")
    expected = {first: "0a.dcm", second: "0b.dcm", "single": "single.dcm"}
    assert scans(tmp_path) == {within + name: folder / file for name, file in expected.items()}
    assert parts_of(folder / "0a.dcm") == [folder / "0a.dcm", folder / "1a.dcm"]
    np.testing.assert_array_equal(read_fields(folder / "0b.dcm"), [PIXELS])


def test_a_series_keeps_its_id_as_its_files_arrive(tmp_path):
    uid = write_dicom(tmp_path / "scanner", LEVELS | {4: shrunk(PIXELS, 8)})
    (inbox := tmp_path / "inbox").mkdir()
    for arrived, level in enumerate((2, 1, 0), 1):
        (tmp_path / f"scanner/level{level}.dcm").rename(inbox / f"level{level}.dcm")
        ((name, path),) = scans(inbox).items()
        assert (name, len(parts_of(path))) == (uid if arrived > 1 else "level2", arrived)


def test_every_file_of_a_zarr_is_a_part_of_it(tmp_path):
    path = write_ome_zarr(tmp_path / "a.zarr", PIXELS)
    stored = {file for file in path.rglob("*") if file.is_file()}
    (path / ".DS_Store").touch()
    assert set(parts_of(path)) == stored


@pytest.mark.parametrize("suffix", [".vsi", ".isyntax", ".kfb"])
def test_a_known_format_is_unsupported_until_it_is_converted(tmp_path, suffix):
    tifffile.imwrite(original := tmp_path / f"a{suffix}", PIXELS)
    assert index_by_name(tmp_path, SLIDE_SUFFIXES) == {"a": [original]}
    assert scans(tmp_path) == {"a": original}
    with pytest.raises(UnusableSlideError, match=rf"\{suffix}.*(Convert|Export)") as refusal:
        open_slide(original)
    assert refusal.value.status == Status.UNSUPPORTED
    converted = write_ome_zarr(tmp_path / "a.ome.zarr", PIXELS)
    assert index_by_name(tmp_path, SLIDE_SUFFIXES) == {"a": [converted]}
    assert scans(tmp_path) == {"a": converted}


@pytest.mark.parametrize("description", ["", "Aperio Image Library"])
def test_a_compression_that_no_reader_has_is_unsupported_and_not_damage(tmp_path, description):
    path = write_tiff(tmp_path / "a.tif", [PIXELS], description=description)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages.first.tags["Compression"].overwrite(tifffile.COMPRESSION.JBIG2)
    with pytest.raises(UnusableSlideError, match="bioformats2raw") as refusal:
        read_fields(path)
    assert refusal.value.status == Status.UNSUPPORTED


def test_a_short_tcga_barcode_finds_its_only_file(tmp_path):
    names = ["TCGA-AA-0001-01Z-00-DX1.1F2E", "TCGA-AA-0001-01Z-00-DX10.77AB", "TCGA-AA-0002-01Z-00-DX1.C0DE", "Été"]
    for name in names:
        (tmp_path / name[-2:]).mkdir()
        (tmp_path / name[-2:] / f"{name}.svs").touch()
    expected = {
        names[1]: ([names[1]], False),
        "TCGA-AA-0001-01Z-00-DX1": ([names[0]], False),
        "TCGA-AA-0002": ([names[2]], True),
        "TCGA-AA-0002-01": ([names[2]], True),
        "TCGA-AA-0001": ([], True),
        "TCGA-AA-000": ([], False),
        "e\u0301te\u0301": (["Été"], True),
    }
    found = look_up(index_by_name(tmp_path, SLIDE_SUFFIXES), expected)
    assert {name: ([path.stem for path in paths], bool(doubt)) for name, (paths, doubt) in found.items()} == expected
    assert all(name in found["TCGA-AA-0001"].doubt for name in names[:2])
