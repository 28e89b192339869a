import json

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from wsi_assets.errors import UnusableSlideError
from wsi_assets.heatmaps import annotations as geojson
from wsi_assets.heatmaps.annotations import DrawnRegions, read_annotations
from wsi_assets.heatmaps.drawn_classes import ClassChoice
from wsi_assets.heatmaps.painting import Canvas
from wsi_assets.slides.slide import Box

BOUNDS = Box(5000, 7000, 330, 250)
SQUARE = {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [[[0, 0], [9, 0], [9, 9], [0, 9], [0, 0]]]}}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("annotations")

    def read(text, suffix):
        (folder / f"a{suffix}").write_text(text)
        return read_annotations(folder / f"a{suffix}", BOUNDS)

    return read


def asap(*shapes):
    body = "".join(
        f'<Annotation Type="Polygon" PartOfGroup="{group}"><Coordinates>'
        + "".join(
            f'<Coordinate Order="{order}" X="{x}" Y="{y}"/>' for order, (x, y) in reversed(list(enumerate(points)))
        )
        + "</Coordinates></Annotation>"
        for group, points in shapes
    )
    return f"<ASAP_Annotations><Annotations>{body}</Annotations></ASAP_Annotations>"


@given(st.integers(0, 999), st.floats(0.1, 0.9))
def test_regions_come_back_to_the_same_pixels_on_a_slide_with_offsets(read, seed, share):
    canvas, inside = Canvas(Box(5030, 7010, 200, 150), 23, 17), np.random.default_rng(seed).random((17, 23)) < share
    features = list(geojson.regions(inside, canvas, BOUNDS, name="High", rgb=(1, 2, 3)))
    assert np.max(features[0]["geometry"]["coordinates"][0]) <= 231  # QuPath counts from the scanned area.
    drawn = DrawnRegions(read(json.dumps(features), ".geojson"), ClassChoice())
    assert np.array_equal(drawn.pixels(*canvas.centres()), inside)


@pytest.mark.parametrize("content", [SQUARE, [SQUARE], {"type": "FeatureCollection", "features": [SQUARE]}])
def test_each_form_of_geojson(read, content):
    assert read(json.dumps(content), ".geojson")[0].shape.bounds == (5000, 7000, 5009, 7009)


def test_asap_decimal_commas_crossed_outlines_and_cut_outs(read):
    cut_out, tumour = ("_2", [(2, 2), (4, 2), (4, 4), (2, 4)]), ("_0", [(0, 0), ("10,0", 0), (10, 10), (0, 10)])
    regions = read(asap(cut_out, tumour, ("benign", [(10, 10), (20, 20), (20, 10), (10, 20)])), ".xml")
    assert regions[2].shape.area == 50
    centres = np.arange(20) + 0.5
    assert DrawnRegions(regions, ClassChoice(passed_over={"benign"})).pixels(centres, centres).sum() == 96


@pytest.mark.parametrize(
    ("text", "suffix"),
    [
        ('<!DOCTYPE a [<!ENTITY b "c"><!ENTITY d "&b;&b;">]><ASAP_Annotations>&d;</ASAP_Annotations>', ".xml"),
        ("<Annotations/>", ".xml"),
        ("<ASAP_Annotations>", ".xml"),
        ("{", ".geojson"),
        ('{"a": 1}', ".geojson"),
    ],
)
def test_other_files_are_refused(read, text, suffix):
    with pytest.raises(UnusableSlideError, match=r"is damaged|neither GeoJSON nor the XML"):
        read(text, suffix)


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("name", "count"), [("CMU-1_segmentation.xml", 4), ("patient_004_node_4.xml", 3), ("qupath05.geojson", None)]
)
def test_real_annotations_load(data, name, count):
    path = data / "annotations" / name
    regions = read_annotations(path, Box(0, 0, 1, 1))
    assert len(regions) == (count or len(json.loads(path.read_text())["features"]))
    assert all(region.shape.is_valid and region.shape.area > 100 for region in regions)


def test_a_tall_ring_is_one_polygon_with_one_hole():
    inside = np.zeros((1500, 30), bool)
    inside[5:1400, 5:25] = True
    inside[300:1100, 10:20] = False
    box = Box(0, 0, 30, 1500)
    (feature,) = geojson.regions(inside, Canvas(box, 30, 1500), box, name="ring", rgb=(0, 0, 0))
    ring = shapely.geometry.shape(feature["geometry"])
    assert (len(ring.interiors), ring.area) == (1, pytest.approx(inside.sum(), rel=1e-3))
