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
        assert given.for_slide(slide) == 0.5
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


@pytest.mark.parametrize(
    ("stated", "fallback", "reason", "true_mpp", "doubts"),
    [
        ({"mpp": 0.0503}, None, "slip for 0.503", 0.503, {"resolution_ignored"}),
        ({"mpp": 0.0503}, 0.5, "finer than a 100x", 0.503, {"resolution_ignored"}),
        ({"mpp": 0.12}, 0.5, "source_mpp is 0.5", 0.5, {"resolution_overridden"}),
        ({"mpp": 0.25, "description": "Scanner|MPP = 0.5"}, 0.5, "in its description", 0.5, {"resolution_ignored"}),
        ({"description": "Aperio\n|AppMag = 40|MPP = 0.5"}, 0.5, "40x objective", 0.25, {"resolution_ignored"}),
        ({"description": "Aperio\n|AppMag = 20|MPP = 0.25"}, None, "20x objective", 0.25, set()),
        ({"description": "Aperio\n|AppMag = 40"}, 0.5, "40x objective", 0.5, {"resolution_overridden"}),
    ],
)
def test_a_contradicted_resolution_rules_a_slide_out_until_settled(tiff, stated, fallback, reason, true_mpp, doubts):
    slide = tiff(**stated)
    with pytest.raises(UnusableSlideError, match=f"{reason}.*source_mpp in its row") as refusal:
        GivenMpp(fallback=fallback).for_slide(slide)
    assert refusal.value.status == Status.NO_RESOLUTION
    for settled in (GivenMpp(override=true_mpp), GivenMpp(fallback=true_mpp, settles=True)):
        assert (settled.for_slide(slide), set(settled.doubts(slide))) == (true_mpp, doubts)


@pytest.mark.parametrize(
    ("stated", "fallback", "mpp", "is_confirmed"),
    [
        ({"mpp": 0.25}, 0.5, 0.25, False),
        ({}, 2, 2, True),
        ({"description": "Aperio\n|AppMag = 40|MPP = 0.2527"}, 2, 0.2527, True),
        ({"description": "Magnification: 20", "mpp": 0.22}, None, 0.22, True),
    ],
)
def test_a_fallback_leaves_a_sound_file_alone(tiff, stated, fallback, mpp, is_confirmed):
    slide = tiff(**stated)
    for given in (GivenMpp(fallback=fallback), GivenMpp(fallback=fallback, settles=True)):
        assert given.for_slide(slide) == pytest.approx(mpp)
        assert (given.doubts(slide), given.is_confirmed(slide)) == ({}, is_confirmed)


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
