import pytest
import tifffile

from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.slides.opening import open_slide
from wsi_assets.slides.resolution import GivenMpp, at_odds_with_cohort
from wsi_assets_tests.support.containers import shrunk, specimen, write_dicom, write_ome_tiff, write_tiff

PIXELS = specimen()[:300, :300]


@pytest.fixture
def tiff(tmp_path):
    def opened(*, dpi=None, mpp=None, **options):
        if dpi or mpp:
            options |= {"resolution": dpi or (25_400 / mpp,) * 2, "resolutionunit": "INCH"}
        with open_slide(write_tiff(tmp_path / "a.tif", [PIXELS], **options)) as slide:
            return slide

    return opened


@pytest.mark.parametrize("dpi", [(72, 96), (72, 72), (600, 600), (1200, 1200), (600, 1200)])
def test_a_printers_dpi_gives_way_to_the_study(tiff, dpi):
    slide = tiff(dpi=dpi)
    for given in (GivenMpp(fallback=0.5), GivenMpp(override=0.5)):
        assert given.for_slide(slide) == given.resolve(slide.stated_mpp) == 0.5
        assert set(given.doubts(slide)) == {"resolution_ignored"}
    with pytest.raises(UnusableSlideError, match="The file claims") as refusal:
        GivenMpp().for_slide(slide)
    assert refusal.value.status == Status.NO_RESOLUTION


def test_only_a_slides_own_row_can_call_oblong_pixels_square(tiff):
    slide = tiff(dpi=(50_800, 101_600))
    with pytest.raises(UnusableSlideError, match=r"not square: 0\.5 by 0\.25") as refusal:
        GivenMpp(fallback=0.5).for_slide(slide)
    assert refusal.value.status == Status.UNSUPPORTED
    assert GivenMpp(override=0.5).for_slide(slide) == 0.5


@pytest.mark.parametrize(
    "stated",
    [
        {"description": "Motic V1.0.0\n300x300|AppMag = 20|MPP = 0.500000"},
        {"description": "Scanner|MPP=0,5", "dpi": (96, 96)},
        {"description": '{"mpp": 0.5}'},
        {"description": "ImageJ=1.54\nunit=micron\n", "resolution": (2, 2), "resolutionunit": "NONE"},
    ],
)
def test_a_resolution_in_the_description_is_read(tiff, stated):
    slide = tiff(**stated)
    assert (slide.stated_mpp, slide.doubts, GivenMpp().doubts(slide)) == (0.5, {}, {})


def test_tags_that_contradict_the_description_are_a_doubt(tiff):
    assert set(tiff(mpp=0.25, description="Scanner|MPP = 0.5").doubts) == {"two_resolutions"}


@pytest.mark.parametrize(
    ("stated", "given", "expected"),
    [
        ({"mpp": 0.0503}, GivenMpp(), {"resolution_too_fine"}),
        ({"mpp": 0.0503}, GivenMpp(fallback=0.5), {"resolution_too_fine", "resolution_against_study"}),
        ({"mpp": 0.0503}, GivenMpp(override=0.503), {"resolution_overridden"}),
        ({"mpp": 0.25}, GivenMpp(fallback=0.5), set()),
        ({"description": "Aperio\n|AppMag = 40|MPP = 0.5"}, GivenMpp(), {"resolution_against_objective"}),
        ({"description": "Aperio\n|AppMag = 20|MPP = 0.25"}, GivenMpp(), {"resolution_against_objective"}),
        ({"description": "Aperio\n|AppMag = 40"}, GivenMpp(fallback=0.5), {"resolution_against_objective"}),
        ({"description": "Aperio\n|AppMag = 40|MPP = 0.2527"}, GivenMpp(), set()),
        ({"description": "Magnification: 20", "mpp": 0.22}, GivenMpp(), set()),
    ],
)
def test_a_resolution_is_checked_against_all_else_that_is_known(tiff, stated, given, expected):
    assert set(given.doubts(tiff(**stated))) == expected


def test_a_printers_dpi_is_known_again_after_conversion(tmp_path):
    with open_slide(write_ome_tiff(tmp_path / "a.ome.tif", [(PIXELS, 42.3333, "a")])) as slide:
        assert GivenMpp(fallback=0.5).for_slide(slide) == 0.5


def test_a_cohort_may_mix_20x_and_40x_but_not_a_tenfold_slip():
    cohort = {"a": 0.25, "b": 0.23, "c": 0.5, "d": 0.25, "e": 0.46}
    assert at_odds_with_cohort(cohort) == at_odds_with_cohort({}) == {}
    assert set(at_odds_with_cohort(cohort | {"fine": 0.0503, "coarse": 2.5})) == {"fine", "coarse"}
    assert set(at_odds_with_cohort({"a": 0.5, "b": 0.05})) == {"a", "b"}


def per_cm(mpp):
    return {"resolution": (1e4 / mpp,) * 2, "resolutionunit": "CENTIMETER"}


@pytest.mark.parametrize(
    ("options", "mpp"),
    [
        (per_cm(0.5), 0.5),
        (per_cm(0.5) | {"ome": True}, 0.5),
        ({"imagej": True, "resolution": (2, 2), "metadata": {"unit": "um"}}, 0.5),
        ({"description": "MPP = 0.5", "metadata": None}, 0.5),
        ({}, 1),
        *(({"resolution": (dpi, dpi), "resolutionunit": "INCH"}, 1) for dpi in (72, 300, 720, 1000, 3200)),
    ],
)
def test_an_untiled_tiffs_resolution_counts_unless_it_is_a_prints(tmp_path, options, mpp):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, **options)
    with open_slide(tmp_path / "a.tif") as slide:
        given = GivenMpp(fallback=1)
        assert (given.for_slide(slide), slide.doubts, given.doubts(slide)) == (mpp, {}, {})


@pytest.mark.parametrize(("second", "mpp", "doubts"), [(0.5, 0.5, set()), (0.25, None, {"two_resolutions"})])
def test_photographs_state_a_resolution_only_together(tmp_path, second, mpp, doubts):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, **per_cm(0.5))
    tifffile.imwrite(tmp_path / "b.tif", PIXELS, **per_cm(second))
    with open_slide(tmp_path) as slide:
        assert (slide.stated_mpp, set(slide.doubts)) == (mpp, doubts)


@pytest.mark.parametrize(("other", "doubts"), [(0.5, set()), (0.25, {"two_resolutions"})])
def test_any_two_resolutions_in_a_file_are_compared(tmp_path, other, doubts):
    write_dicom(tmp_path / "dicom", {0.5: specimen(), 4 * other: shrunk(specimen(), 4)})
    tifffile.imwrite(tmp_path / "strips.tif", PIXELS, description=f"MPP = {other}", metadata=None, **per_cm(0.5))
    write_ome_tiff(tmp_path / "a.ome.tif", [(PIXELS, 0.5, "a")], **per_cm(other))
    write_tiff(tmp_path / "a.svs", [PIXELS], description="Aperio\n|MPP = 0.5", **per_cm(other))
    for path in tmp_path.iterdir():
        with open_slide(path) as slide:
            assert (slide.stated_mpp, set(slide.doubts)) == (0.5, doubts), path.name
