"""DICOM that OpenSlide cannot read: focus stacks, grey scans and rarer encodings."""

import shutil

import cv2
import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import uid

from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.slides.opening import open_slide
from wsi_assets_tests.slides.test_ome import status_of
from wsi_assets_tests.support.containers import dataset, read_fields, rewrite_dicom, shrunk, specimen, write_dicom

SHARP = specimen()[100:500, 100:700]
BLURRED = cv2.blur(SHARP, (15, 15))
STACK = [BLURRED, SHARP, BLURRED]
GREY = SHARP[..., 1]


@pytest.fixture
def level(tmp_path):
    write_dicom(tmp_path, {0.5: SHARP})
    return tmp_path / "level0.dcm"


def assert_sharp(folder, atol=0):
    assert np.abs(read_fields(folder)[0] - SHARP.astype(int)).mean() <= atol
    with open_slide(folder) as slide:
        assert (slide.stated_mpp, list(slide.doubts)) == (0.5, ["one_plane_of_several"])


def test_the_middle_plane_of_a_stack_is_read_at_every_level(tmp_path):
    write_dicom(tmp_path, {0.5: SHARP, 2: shrunk(SHARP, 4)})
    jpeg = {"syntax": uid.JPEGBaseline8Bit, "PhotometricInterpretation": "YBR_FULL_422"}
    rewrite_dicom(tmp_path / "level0.dcm", STACK, encode=imagecodecs.jpeg8_encode, **jpeg)
    rewrite_dicom(tmp_path / "level1.dcm", [shrunk(plane, 4) for plane in STACK])
    assert_sharp(tmp_path, atol=3)
    np.testing.assert_array_equal(read_fields(tmp_path, level=1), [shrunk(SHARP, 4)])


def test_planes_in_files_of_their_own_are_put_in_order(level):
    for name, plane, depth in (("a", BLURRED, 0), ("b", BLURRED, 8), ("c", SHARP, 4)):
        origin = [dataset(ZOffsetInSlideCoordinateSystem=depth)]
        own = shutil.copy(level, level.with_stem(name))
        rewrite_dicom(own, [plane], SOPInstanceUID=uid.generate_uid(), TotalPixelMatrixOriginSequence=origin)
    level.unlink()
    assert_sharp(level.parent)


def test_frames_that_state_their_own_places_are_put_in_order(level):
    places = [
        dataset(
            RowPositionInTotalImagePixelMatrix=row,
            ColumnPositionInTotalImagePixelMatrix=column,
            ZOffsetInSlideCoordinateSystem=depth + column / 100,  # The focus follows the tissue.
        )
        for depth in (1, 0, 2)
        for row in (1, 257)
        for column in (1, 257, 513)
    ]
    groups = [dataset(PlanePositionSlideSequence=[place]) for place in places]
    sparse = {"DimensionOrganizationType": "TILED_SPARSE", "PerFrameFunctionalGroupsSequence": groups}
    rewrite_dicom(level, [SHARP, BLURRED, BLURRED], **sparse)
    assert_sharp(level.parent)


@pytest.mark.parametrize(
    ("stored", "stated"),
    [
        (GREY, {}),
        (255 - GREY, {"PhotometricInterpretation": "MONOCHROME1"}),
        (GREY.astype(np.uint16) << 4, {"BitsAllocated": 16, "BitsStored": 12, "HighBit": 11}),
        (
            GREY,
            {"syntax": uid.JPEG2000Lossless, "encode": lambda one: imagecodecs.jpeg2k_encode(one, codecformat="j2k")},
        ),
    ],
    ids=["black_is_0", "white_is_0", "12_bits", "jpeg_2000"],
)
def test_a_grey_scan_is_read(level, stored, stated):
    rewrite_dicom(level, [stored], **{"SamplesPerPixel": 1, "PhotometricInterpretation": "MONOCHROME2"} | stated)
    np.testing.assert_array_equal(read_fields(level), [SHARP[..., [1, 1, 1]]])


def test_run_length_encoding_is_read(level):
    tags = pydicom.dcmread(level)
    tags.compress(uid.RLELossless)
    tags.save_as(level)
    np.testing.assert_array_equal(read_fields(level), [SHARP])


def test_what_is_sound_is_unsupported_and_what_is_cut_short_is_unreadable(level):
    rewrite_dicom(level, STACK)
    whole = level.read_bytes()
    level.write_bytes(whole[:-5000])
    assert status_of(level) == Status.UNREADABLE
    for stated in ({"NumberOfOpticalPaths": 3}, {"syntax": uid.MPEG4HP41, "encode": bytes}):
        level.write_bytes(whole)
        rewrite_dicom(level, STACK, **stated)
        assert status_of(level) == Status.UNSUPPORTED
    level.write_bytes(whole)
    rewrite_dicom(shutil.copy(level, level.with_stem("other")), STACK, SOPInstanceUID=uid.generate_uid())
    with pytest.raises(UnusableSlideError, match="not focal planes"):
        open_slide(level)
