"""Scanners' own formats: what is sound is read or unsupported, and is never called damaged."""

import json
import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
import zarr

from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.operations.opening import open_live_study
from wsi_assets.pipeline.slide import tissue_mask
from wsi_assets.slides import files
from wsi_assets.slides.files import SLIDE_SUFFIXES, index_by_name
from wsi_assets.slides.opening import open_slide
from wsi_assets_tests.slides.test_ome import status_of
from wsi_assets_tests.support.containers import read_fields, shrunk, specimen, write_ome_zarr, write_tiff
from wsi_assets_tests.support.mirax import write_mrxs
from wsi_assets_tests.support.studies import StudyFolder

PIXELS = specimen()[100:612, 100:612]
JXR_RGB, JXR_BGR = bytes.fromhex("3d77768dc90d"), bytes.fromhex("3d77768dc90c")  # How their GUIDs end.


def test_fluorescence_is_known_by_its_metadata_however_bright_it_is(tmp_path):
    write_mrxs(tmp_path / "a.mrxs", PIXELS, light="FLUORESCENCE")
    write_tiff(tmp_path / "a.svs", [PIXELS], description="Aperio Image Library\n512x512|MPP = 0.5|Dye = DAPI")
    for name in ("a.mrxs", "a.svs"):
        with pytest.raises(UnusableSlideError, match="fluorescence") as refusal:
            open_slide(tmp_path / name)
        assert refusal.value.status == Status.UNSUPPORTED


def test_the_data_folder_of_an_mrxs_is_the_slide_without_that_file(tmp_path):
    write_mrxs(file := tmp_path / "a.1.mrxs", PIXELS)
    assert index_by_name(tmp_path, SLIDE_SUFFIXES) == {"a.1": [file]}
    expected = read_fields(file)
    file.unlink()
    (folder,) = index_by_name(tmp_path, SLIDE_SUFFIXES)["a.1"]
    np.testing.assert_array_equal(read_fields(folder), expected)
    (folder / "Data0000.dat").unlink()
    assert status_of(folder) == Status.UNREADABLE


def write_bif(path, direction):
    joints = "".join(
        f'<TileJointInfo FlagJoined="1" Confidence="100" Direction="{way}" Tile1="{one}" Tile2="{other}" '
        'OverlapX="0" OverlapY="0"/>'
        for way, one, other in ((direction, 1, 2), (direction, 4, 3), ("UP", 1, 4), ("UP", 2, 3))
    )
    stitching = (
        '<EncodeInfo Ver="2"><SlideStitchInfo><ImageInfo AOIScanned="1" Width="256" Height="256" NumRows="2" '
        f'NumCols="2" Pos-X="0" Pos-Y="0">{joints}</ImageInfo></SlideStitchInfo>'
        '<AoiOrigin><AOI0 OriginX="0" OriginY="0"/></AoiOrigin></EncodeInfo>'
    )
    scanner = '<Metadata><iScan Magnification="20" ScanRes="0.5" ScannerModel="VENTANA DP 200"/></Metadata>'
    with tifffile.TiffWriter(path) as tiff:
        for pixels, name, xmp in ((PIXELS[:64], "Label_Image", scanner), (PIXELS, "level=0 mag=20", stitching)):
            tile = (256, 256) if pixels is PIXELS else None
            tiff.write(pixels, tile=tile, description=name, metadata=None, extratags=[(700, "B", 0, xmp.encode())])
    return path


def test_a_ventana_scan_is_read_or_else_unsupported_with_advice(tmp_path):
    np.testing.assert_array_equal(read_fields(write_bif(tmp_path / "right.bif", "RIGHT")), [PIXELS])
    for direction in ("LEFT", "DOWN"):
        with pytest.raises(UnusableSlideError, match=f"{direction}.*bioformats2raw") as refusal:
            open_slide(write_bif(tmp_path / "other.bif", direction))
        assert refusal.value.status == Status.UNSUPPORTED


def test_a_ventana_scan_with_empty_tiles_is_not_called_damaged(tmp_path):
    with tifffile.TiffFile(path := write_bif(tmp_path / "a.bif", "RIGHT"), mode="r+") as tiff:
        for tag in (tiff.pages[1].tags[name] for name in ("TileOffsets", "TileByteCounts")):
            tag.overwrite((0, *tag.value[1:]))
    assert status_of(path) == Status.UNSUPPORTED


def test_a_tiff_that_openslide_does_not_know_is_damaged_only_if_it_is_cut_short(tmp_path):
    tifffile.imwrite(path := tmp_path / "strips.scn", PIXELS)
    assert status_of(path) == Status.UNSUPPORTED
    path.write_bytes(path.read_bytes()[:-1000])
    assert status_of(path) == Status.UNREADABLE


@pytest.mark.parametrize("output", ["physical", {"name": "physical"}])
def test_ome_zarr_0_6_is_read_and_a_later_version_is_unsupported(tmp_path, output):
    group = zarr.open_group(path := write_ome_zarr(tmp_path / "a.zarr", PIXELS, version="0.5", mpp=0.25))
    multiscale = group.attrs["ome"]["multiscales"][0]
    stage = {"name": "stage", "axes": [{"name": name, "type": "space", "unit": "millimeter"} for name in "cyx"]}
    multiscale["coordinateSystems"] = [stage, {"name": "physical", "axes": multiscale.pop("axes")}]
    multiscale["coordinateTransformations"] = [{"type": "scale", "scale": [1, 1e-3, 1e-3], "output": "stage"}]
    for level in multiscale["datasets"]:
        steps = [*level["coordinateTransformations"], {"type": "translation", "translation": [0, 1, 1]}]
        level["coordinateTransformations"] = [{"type": "sequence", "transformations": steps, "output": output}]
    group.attrs["ome"] = {"version": "0.6", "multiscales": [multiscale]}
    np.testing.assert_array_equal(read_fields(path), [PIXELS])
    with open_slide(path) as slide:
        assert (slide.stated_mpp, slide.downsamples, slide.doubts) == (0.25, (1, 4), {})
    group.attrs["ome"] = {"version": "1.0", "images": []}
    assert status_of(path) == Status.UNSUPPORTED


def test_a_bare_zarr_array_or_an_unknown_codec_is_unsupported(tmp_path):
    zarr.create_array(tmp_path / "bare.zarr", data=PIXELS, zarr_format=2)
    described = write_ome_zarr(tmp_path / "codec.zarr", PIXELS) / "0/.zarray"
    described.write_text(json.dumps(json.loads(described.read_text()) | {"compressor": {"id": "of_tomorrow"}}))
    assert {status_of(tmp_path / name) for name in ("bare.zarr", "codec.zarr")} == {Status.UNSUPPORTED}


def write_czi(path, *blocks):
    """Write each (pixels, options) through Zeiss's own writer."""
    with pytest.importorskip("pylibCZIrw.czi").create_czi(str(path)) as czi:
        for pixels, options in blocks:
            czi.write(np.atleast_3d(pixels)[..., ::-1], **options)
        czi.write_metadata(scale_x=0.5e-6, scale_y=0.5e-6)
    return path


def as_a_scanner_stores_it(path, images):
    """Zeiss's writer has no JPEG XR and no pyramid, so recode each block in place, and stretch it over the first."""
    content, at = bytearray(path.read_bytes()), 0
    listed = content.index(b"ZISRAWDIRECTORY")
    for pixels in images:
        at, listed = content.index(b"ZISRAWSUBBLOCK", at) + 32, content.index(b"DV", listed + 2)
        coded = imagecodecs.jpegxr_encode(np.ascontiguousarray(pixels)).replace(JXR_RGB, JXR_BGR)
        start = at + 256 + struct.unpack_from("<i", content, at)[0]
        content[start : start + len(coded)] = coded
        struct.pack_into("<q", content, at + 8, len(coded))
        for entry in (at + 16, listed):
            struct.pack_into("<i", content, entry + 18, 4)
            for axis, size in zip((b"Y\0\0\0", b"X\0\0\0"), images[0].shape, strict=False):
                struct.pack_into("<i", content, content.index(axis, entry + 32) + 8, size)
    path.write_bytes(content)


def test_a_czi_in_jpeg_xr_gives_its_pixels_pyramid_and_resolution(tmp_path, monkeypatch):
    levels = [PIXELS, shrunk(PIXELS, 2), shrunk(PIXELS, 4)]
    path = write_czi(tmp_path / "a.czi", *((level, {"location": (-9000, 700)}) for level in levels))
    as_a_scanner_stores_it(path, levels)
    for number, level in enumerate(levels):
        np.testing.assert_array_equal(read_fields(path, level=number), [level])
    with open_slide(path) as slide:
        assert (slide.stated_mpp, slide.downsamples, slide.doubts) == (0.5, (1, 2, 4), {})
    monkeypatch.setattr(files, "has_czi_reader", lambda: False)
    with pytest.raises(UnusableSlideError, match="extra 'czi'"):
        open_slide(path)


def test_installing_the_czi_reader_makes_only_its_slides_stale(tmp_path, monkeypatch):
    study = StudyFolder(tmp_path)
    write_tiff(study / "slides/other.tif", [PIXELS])
    write_czi(study / "slides/zeiss.czi", (PIXELS, {}))
    (study / "labels.csv").write_text("case_id,slide_id\na,other\nb,zeiss\n")
    (study / "study.toml").write_text('[cohorts.main]\nlabels = "labels.csv"\nslides = "slides"\n')

    def keys():
        slides = open_live_study(tmp_path).plan.cohort("main").slides
        return {slide.subject: slide.output(tissue_mask.TissueMaskStage.of).artifact.key for slide in slides}

    installed = keys()
    monkeypatch.setattr(tissue_mask, "has_czi_reader", lambda: False)
    assert [name for name, key in keys().items() if key != installed[name]] == ["zeiss"]


def test_the_scenes_of_a_czi_lie_on_white_glass_and_its_middle_plane_is_read(tmp_path):
    planes = [PIXELS // 2, PIXELS, PIXELS // 3]
    blocks = [
        (plane, {"plane": {"Z": depth}, "scene": scene, "location": (600 * scene, 0)})
        for depth, plane in enumerate(planes)
        for scene in (0, 1)
    ]
    expected = np.hstack([PIXELS, np.full((512, 88, 3), 255), PIXELS])
    np.testing.assert_array_equal(read_fields(write_czi(tmp_path / "a.czi", *blocks)), [expected])


def test_a_czi_of_dyes_is_unsupported_and_one_cut_short_is_unreadable(tmp_path):
    dyes = write_czi(tmp_path / "dyes.czi", *((PIXELS[..., at], {"plane": {"C": at}}) for at in range(3)))
    assert status_of(dyes) == Status.UNSUPPORTED
    cut = write_czi(tmp_path / "cut.czi", (PIXELS, {}))
    cut.write_bytes(cut.read_bytes()[:300_000])
    assert status_of(cut) == Status.UNREADABLE
