import gzip
import io
import json
import zipfile

import numpy as np
import pytest

from wsi_assets.errors import UnusableSlideError
from wsi_assets.heatmaps import annotations
from wsi_assets.heatmaps.annotations import DrawnRegions
from wsi_assets.heatmaps.drawn_classes import ClassChoice, mixed_slides
from wsi_assets.slides.slide import Box
from wsi_assets_tests.support.annotations import asap, feature, qupath

BOUNDS, CENTRES = Box(0, 0, 40, 40), np.arange(40) + 0.5
SQUARE, ITS_HALF, BESIDE, AROUND = (0, 0, 10, 10), (0, 0, 5, 10), (20, 0, 40, 20), (0, 0, 40, 30)
"""Of 100, 50, 400 and 1,200 pixels."""
TUMOUR = feature(SQUARE, "Tumor")


@pytest.fixture
def mark(tmp_path):
    def mark(content, *wanted, passed_over=()):
        (tmp_path / "drawn").write_bytes(content)
        return DrawnRegions(annotations.read_annotations(tmp_path / "drawn", BOUNDS), ClassChoice(wanted, passed_over))

    return mark


def area(marking):
    return marking.pixels(CENTRES, CENTRES).sum()


def zipped(content):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.geojson", content)
    return packed.getvalue()


@pytest.mark.parametrize(
    ("wanted", "pixels"),
    [((), 1200), (("tumor",), 100), (("Tumor", "Stroma"), 500), (("unclassified",), 1200), (("Tum",), 0)],
)
def test_only_the_chosen_classes_count(mark, wanted, pixels):
    assert area(mark(qupath(TUMOUR, feature(BESIDE, "Stroma"), feature(AROUND)), *wanted)) == pixels


@pytest.mark.parametrize(
    "classification",
    [
        {"names": ["Normal", "Gland"]},
        {"name": "Normal: Gland"},
        {"name": "Gland", "parentClass": {"name": "Normal"}, "colorRGB": -1},
        "Normal: Gland",
        json.dumps({"names": ["Normal", "Gland"]}),
        ["Normal", "Gland"],
    ],
)
def test_each_way_to_save_a_derived_class(mark, classification):
    derived = feature(BESIDE)
    derived["properties"]["classification"] = classification
    choices = ("Tumor", "Normal", "normal:gland", "Normal: Duct")
    assert [area(mark(qupath(TUMOUR, derived), wanted)) for wanted in choices] == [100, 400, 400, 0]


@pytest.mark.parametrize("key", ["childObjects", "children"])
def test_the_hierarchy_is_read_to_any_depth(mark, key):
    tumour = feature(SQUARE, "Tumor", **{key: [feature(ITS_HALF, "Ignore*")]})
    root = {"geometry": None, "properties": {"objectType": "root", key: [feature(AROUND, **{key: [tumour]})]}}
    assert area(mark(json.dumps({"root": root}).encode(), "Tumor")) == 50
    assert area(mark(qupath(root))) == 1150


def test_tma_cores_count_unless_they_are_missing(mark):
    core = feature(SQUARE, objectType="tmaCore", isMissing=False, childObjects=[feature(ITS_HALF, "Tumor")])
    content = qupath(core, feature(BESIDE, objectType="tmaCore", isMissing=True))
    assert [area(mark(content, *wanted)) for wanted in ([], ["TMA core"], ["Tumor"])] == [100, 100, 50]


@pytest.mark.parametrize(
    "other",
    [
        feature(BESIDE, "Tumor", objectType="cell"),
        feature(BESIDE, "Tumor", objectType=None) | {"id": "PathDetectionObject"},
        TUMOUR | {"geometry": {"type": "LineString", "coordinates": [[20, 0], [40, 0], [40, 20]]}},
        TUMOUR | {"geometry": None},
    ],
)
def test_what_is_no_drawn_area_is_left_out_aloud(mark, other):
    marking = mark(qupath(TUMOUR, other))
    assert (area(marking), list(dict(marking.doubts(BOUNDS)))) == (100, ["without_area"])


def test_a_region_off_the_slide_is_a_doubt(mark):
    assert list(dict(mark(qupath(TUMOUR, feature((50, 50, 60, 60)))).doubts(BOUNDS))) == ["off_slide"]
    assert not list(mark(qupath(TUMOUR)).doubts(BOUNDS))


def test_normal_is_cut_out_of_metastases(mark):
    content = asap({"normal": ITS_HALF, "metastases": SQUARE})
    assert area(mark(content)) == area(mark(content, "metastases", passed_over=["normal"])) == 50
    assert mark(content).classes == ["metastases"]
    assert area(mark(asap({"normal": BESIDE, "metastases": SQUARE}), "normal")) == 400
    assert area(mark(asap({"normal": BESIDE, "Tumor": SQUARE}))) == 500


def test_asap_groups_within_groups(mark):
    content = asap({"grade 3": SQUARE, "fat": BESIDE}, [("grade 3", "Tumor"), ("Tumor", "None"), ("fat", "fat")])
    assert [area(mark(content, wanted)) for wanted in ("Tumor", "grade 3", "fat")] == [100, 100, 400]


@pytest.mark.parametrize("content", [qupath(TUMOUR), asap({"Tumor": SQUARE})], ids=["qupath", "asap"])
@pytest.mark.parametrize(
    "saved",
    [gzip.compress, zipped, lambda text: text.decode().encode("utf-16"), lambda text: b"\xef\xbb\xbf" + text],
)
def test_compressed_and_windows_files(mark, content, saved):
    assert area(mark(saved(content))) == 100


def test_bad_files_share_one_reason(mark):
    reasons = set()
    for content in (
        b"",
        b"7",
        b'["features"]',
        b"[" * 100_000,
        gzip.compress(qupath(TUMOUR))[:-20],
        b"\x1f\x8b" + bytes(20),
        zipped(qupath(TUMOUR))[:-20],
        qupath(feature((0, 0, float("inf"), 5))),
        qupath(feature((0, 0, 10**400, 5))),
        qupath(feature(SQUARE, {"names": [1]})),
        qupath(TUMOUR | {"geometry": {"type": "Circle"}}),
    ):
        with pytest.raises(UnusableSlideError) as caught:
            mark(content)
        reasons.add(caught.value.reason)
    assert len(reasons) == 1


def test_the_size_limit_is_of_the_unpacked_file(mark, monkeypatch):
    monkeypatch.setattr(annotations, "_MAX_BYTES", 1000)
    with pytest.raises(UnusableSlideError, match="over the limit"):
        mark(gzip.compress(qupath(TUMOUR) + b" " * 1000))


def test_a_mixture_within_a_slide_or_between_slides():
    assert mixed_slides({"a": ["Tumor"], "b": ["tumor"], "c": ["Stroma"], "d": ["Tumor", "Fat"]}) == ["c", "d"]
    assert not mixed_slides({"a": ["_0", "_1"], "b": ["Tumor"], "c": []})
    assert not mixed_slides({"a": ["LUAD"], "b": ["LUSC"]}, alike=["luad", "lusc"])


def test_points_on_the_edges_do_not_shrink_a_region(mark):
    assert mark(qupath(TUMOUR)).pixels(CENTRES - 0.5, CENTRES - 0.5).sum() == 100
