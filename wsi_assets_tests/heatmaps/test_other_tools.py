"""Regions that ImageScope, TRIDENT and other tools drew land where they were drawn."""

import json

import numpy as np
import pytest
import shapely

from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.heatmaps.annotations import read_annotations
from wsi_assets.slides.mask import TISSUE, TissueMask
from wsi_assets.slides.slide import Box
from wsi_assets_tests.support.annotations import feature, qupath

WHOLE, SCANNED = Box(0, 0, 2000, 2000), Box(500, 500, 2000, 2000)
ON_CANVAS, IN_BOUNDS = (800, 800, 1800, 1800), (300, 300, 1300, 1300)


def region(points, *, kind=0, negative=0, text="", vertex="Vertex"):
    if len(points) == 4 and np.ndim(points) == 1:
        points = shapely.box(*points).exterior.coords
    vertices = "".join(f'<{vertex} X="{x}" Y="{y}"/>' for x, y in points)
    return f'<Region Type="{kind}" Text="{text}" NegativeROA="{negative}"><Vertices>{vertices}</Vertices></Region>'


def imagescope(*layers):
    stated = (
        f'<Annotation Name="{name}" Type="4"><Regions>{"".join(own)}</Regions></Annotation>' for name, *own in layers
    )
    return f"<Annotations>{''.join(stated)}</Annotations>".encode()


@pytest.fixture
def read(tmp_path):
    def read(content, bounds=WHOLE, tissue=None):
        (tmp_path / "drawn").write_bytes(content)
        return read_annotations(tmp_path / "drawn", bounds, tissue)

    return read


def test_a_negative_region_is_cut_from_its_own_layer_alone(read):
    hole, island = region((200, 200, 600, 600), negative=1), region((300, 300, 400, 400))
    layers = ("Tumor", region((0, 0, 1000, 1000)), hole, island), ("Necrosis", region((200, 200, 600, 600)))
    areas = [(name, shape.area) for name, shape in read(imagescope(*layers, ("", hole)))]
    assert areas == [("Tumor", 840_000), ("Tumor", 10_000), ("Necrosis", 160_000), ("exclusion", 160_000)]


@pytest.mark.parametrize(
    ("stated", "area"),
    [
        ({"kind": 1}, 80_000),
        ({"kind": 2}, np.pi * 20_000),
        ({"kind": 4}, 0),
        ({"kind": "Ellipse", "vertex": "V"}, np.pi * 20_000),
    ],
    ids=["rectangle", "ellipse", "ruler", "of_halo"],
)
def test_two_corners_make_the_shape_of_their_type(read, stated, area):
    ((name, shape),) = read(imagescope(("Layer 1", region([(500, 100), (100, 300)], text="In situ", **stated))))
    assert (name, shape.area) == ("In situ", pytest.approx(area, rel=1e-3))


def geojson(box, **properties):
    return qupath(feature(box) | {"properties": properties})


def tissue():
    labels = np.zeros((20, 20), np.uint8)
    labels[3:13, 3:13] = TISSUE
    return TissueMask(labels, SCANNED, (SCANNED,), 0.5)


def test_qupath_counts_from_the_scanned_area_and_trident_from_the_canvas(read):
    for content in (qupath(feature(IN_BOUNDS)), geojson(ON_CANVAS, tissue_id=0)):
        assert read(content, SCANNED)[0].shape.bounds == ON_CANVAS


@pytest.mark.parametrize("write", [geojson, lambda box: imagescope(("Tumor", region(box)))])
@pytest.mark.parametrize("box", [ON_CANVAS, IN_BOUNDS])
def test_a_file_that_does_not_say_is_placed_where_it_fits(read, write, box):
    assert read(write(box), SCANNED, tissue)[0].shape.bounds == ON_CANVAS


def test_one_that_fits_both_ways_is_refused(read):
    with pytest.raises(UnusableSlideError, match="corner of the canvas"):
        read(geojson((900, 900, 1200, 1200)), SCANNED, tissue)


@pytest.mark.parametrize("content", [b"<session><image/></session>", json.dumps({"shapes": []}).encode()])
def test_another_tools_format_is_unsupported_and_not_damaged(read, content):
    with pytest.raises(UnusableSlideError, match="Convert") as refusal:
        read(content)
    assert refusal.value.status == Status.UNSUPPORTED
