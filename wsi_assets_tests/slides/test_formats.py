import numpy as np
import pytest
import tifffile
from PIL import Image

from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.slides.files import scans_in
from wsi_assets.slides.opening import open_slide
from wsi_assets.slides.patches import PatchBag
from wsi_assets_tests.support.damage import ruin_tile
from wsi_assets_tests.support.studies import StudyFolder

Y, X = np.mgrid[:600, :900]
RGB = np.stack([X // 4, Y // 3, (X + Y) // 6], axis=-1).astype(np.uint8)
GREY = RGB[..., [0, 0, 0]]


def whole(path):
    with open_slide(path) as slide:
        return slide.read(0, 0, level=0, width_px=slide.bounds.width, height_px=slide.bounds.height)


def write_ome(path, pixels, axes, **stated):
    with tifffile.TiffWriter(path, ome=True) as tiff:
        options = {"tile": (128, 128), "compression": "zlib", "photometric": "rgb" if "S" in axes else "minisblack"}
        size = {f"PhysicalSize{axis}{unit}": value for axis in "XY" for unit, value in (("", 250), ("Unit", "nm"))}
        tiff.write(RGB[:40, :40], photometric="rgb", metadata={"Name": "label"})
        tiff.write(pixels, subifds=1, metadata={"axes": axes, **size, **stated}, **options)
        tiff.write(
            pixels[tuple(slice(None, None, 3 if axis in "XY" else 1) for axis in axes)], subfiletype=1, **options
        )
    return path


@pytest.mark.parametrize(
    ("stored", "axes", "stated", "expected"),
    [
        (RGB, "YXS", {}, RGB),
        (RGB.transpose(2, 0, 1), "CYX", {}, RGB),
        (np.stack([RGB * 0, RGB, RGB * 0]), "ZYXS", {}, RGB),
        (RGB.astype(np.uint16) << 4, "YXS", {"SignificantBits": 12}, RGB),
        (GREY[..., 0].astype(np.uint16) << 8, "YX", {}, GREY),
    ],
    ids=["rgb", "planes", "focus stack", "12 bits", "grey 16 bits"],
)
def test_an_ome_tiff_gives_its_pixels_pyramid_and_resolution(tmp_path, stored, axes, stated, expected):
    np.testing.assert_array_equal(whole(path := write_ome(tmp_path / "a.ome.tif", stored, axes, **stated)), expected)
    with open_slide(path) as slide:
        assert (slide.stated_mpp, slide.downsamples) == (0.25, (1, 3))
        corner = slide.read(-30, 570, level=1, width_px=20, height_px=20)
    np.testing.assert_array_equal(corner[:10, 10:], expected[570::3, :30:3])
    assert corner[10:].min() == corner[:, :10].min() == 255


def test_a_multiplexed_or_damaged_ome_tiff_gets_its_status(tmp_path):
    write_ome(tmp_path / "plex.ome.tif", np.zeros((5, 300, 300), np.uint16), "CYX")
    tifffile.imwrite(tmp_path / "cut.ome.tif", RGB, tile=(128, 128), compression="zlib")
    ruin_tile(tmp_path / "cut.ome.tif", 3)
    for name, status in (("plex", Status.UNSUPPORTED), ("cut", Status.UNREADABLE)):
        with pytest.raises(UnusableSlideError) as refusal:
            whole(tmp_path / f"{name}.ome.tif")
        assert refusal.value.status == status


@pytest.mark.parametrize("shrinks", [(1,), (1, 3), (1, 2.5, 7)])
def test_any_pyramid_gives_the_same_patch(tmp_path, shrinks):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        for shrink in shrinks:
            level = Image.fromarray(RGB).resize((round(900 / shrink), round(600 / shrink)), Image.Resampling.BOX)
            tiff.write(np.asarray(level), tile=(64, 64), subfiletype=int(shrink > 1), metadata=None)
    with open_slide(tmp_path / "a.tif") as slide:
        patch = PatchBag(np.array([[200, 100]]), 400, 0.25).read(slide, 0, size_px=100)
    np.testing.assert_allclose(patch.astype(int), RGB[102:502:4, 202:602:4], atol=2)


def test_photographs_as_cameras_save_them(tmp_path):
    (turned := Image.Exif())[0x0112] = 6
    Image.fromarray(np.rot90(RGB)).save(tmp_path / "turned.png", exif=turned)
    Image.fromarray(GREY[..., 0]).save(tmp_path / "grey.png")
    Image.fromarray(GREY[..., 0].astype(np.uint16) * 257).save(tmp_path / "grey16.png")
    tifffile.imwrite(tmp_path / "rgb16.tif", RGB.astype(np.uint16) * 257)
    Image.fromarray(np.dstack([RGB, (X < 450).astype(np.uint8) * 255])).save(tmp_path / "alpha.png")
    cut = np.where(X[..., None] < 450, RGB, 255)
    for name, expected in {
        "turned.png": RGB,
        "grey.png": GREY,
        "grey16.png": GREY,
        "rgb16.tif": RGB,
        "alpha.png": cut,
    }.items():
        np.testing.assert_array_equal(whole(tmp_path / name), expected, err_msg=name)


def test_a_plain_image_past_the_limit_is_refused_from_its_header(tmp_path):
    Image.new("1", (14_000, 14_000)).save(tmp_path / "huge.png")
    with pytest.raises(UnusableSlideError, match="179 million pixels"):
        whole(tmp_path / "huge.png")


@pytest.mark.real_data
def test_one_cohort_of_every_real_file(tmp_path, data):
    expected = {
        "CMU-1-Small-Region": "ok",
        "OS-1-detail": "ok",
        "tcga-cr-7395-01a-01-ts1": "no_resolution",
        "panimg_valid_tiff": "no_resolution",
        "dicom-camelyon-jpeg": "unsupported",
        "test3-TRITC 2 (560)": "unsupported",
        "Mirax2-Fluorescence-1": "unreadable",
    }
    study = StudyFolder(tmp_path)
    (study / "labels.csv").write_text("slide_id\n" + "\n".join(expected))
    (study / "study.toml").write_text(
        f"[cohorts.all]\nlabels = 'labels.csv'\ncolumns.case_id = 'slide_id'\n"
        f"slides = '{data}/slides'\npreset = 'bwh_biopsy'"
    )
    study("run")
    assert dict(study.sql("SELECT slide_id, status FROM slides")) == expected
    assert study.value("SELECT source_mpp FROM slides WHERE slide_id = 'OS-1-detail'") == pytest.approx(
        0.2271, abs=1e-4
    )


def test_rarer_extensions_are_found_and_read_or_refused(tmp_path):
    tifffile.imwrite(tmp_path / "a.ptif", RGB, tile=(128, 128))
    Image.fromarray(RGB).save(tmp_path / "b.jfif", quality=95)
    Image.fromarray(RGB).save(tmp_path / "c.webp", lossless=True)
    (tmp_path / "d.ims").touch()
    *readable, imaris = scans_in(tmp_path, photos=False)
    np.testing.assert_allclose(np.array([whole(path) for path in readable], int), [RGB] * 3, atol=8)
    with pytest.raises(UnusableSlideError, match="bioformats2raw"):
        whole(imaris)
