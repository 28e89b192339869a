"""The XML of Aperio's ImageScope, which HALO writes too: layers of regions, some of them negative."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

_POLYGONS, _RECTANGLES, _ELLIPSES = {"0", "Polygon"}, {"1", "Rectangle"}, {"2", "Ellipse"}
_RESULTS = "3"
"""The type of a layer that an algorithm made, which repeats the regions that it was run on."""
_UNNAMED = re.compile(r"(layer|annotation)?[ _]*\d*", re.IGNORECASE)
_ANGLES = np.linspace(0, 2 * np.pi, 180, endpoint=False)


def imagescope_shapes(root: Any) -> Iterator[tuple[str | None, BaseGeometry]]:
    """Yield each region's class and shape. Negative ones are cut from their own layer, or else from every layer."""
    for layer in root.iter("Annotation"):
        drawn = [] if layer.get("Type") == _RESULTS else [(one, _shape(one)) for one in layer.iter("Region")]
        holes = [shape for region, shape in drawn if region.get("NegativeROA") == "1"]
        regions = [(region, shape) for region, shape in drawn if region.get("NegativeROA") != "1"]
        for region, shape in regions:
            # A region that lies within a negative one is an island in that hole.
            cuts = [hole for hole in holes if hole.intersects(shape) and not hole.contains_properly(shape)]
            yield _class_of(layer, region), shape.difference(shapely.union_all(cuts)) if cuts else shape
        yield from (("exclusion", hole) for hole in holes if not any(hole.intersects(shape) for _, shape in regions))


def _class_of(layer: Any, region: Any) -> str | None:
    attributes = (attribute.get("Value") for attribute in region.iter("Attribute"))
    names = ((name or "").strip() for name in (layer.get("Name"), region.get("Text"), *attributes))
    return next((name for name in names if not _UNNAMED.fullmatch(name)), None)


def _shape(region: Any) -> BaseGeometry:
    """Arrows, rulers and counters have no area."""
    vertices, kind = region.iterfind("Vertices/*"), region.get("Type", "0")
    points = np.array([[float(vertex.attrib[axis].replace(",", ".")) for axis in "XY"] for vertex in vertices])
    if not np.isfinite(points).all():
        raise ValueError("a coordinate is not a number")
    if kind in _ELLIPSES and len(points) == 2:  # They are corners of its bounding box.
        points = points.mean(axis=0) + np.ptp(points, axis=0) / 2 * np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])
    elif kind in _RECTANGLES and len(points) == 2:
        return shapely.MultiPoint(points).envelope
    if kind not in _POLYGONS | _RECTANGLES | _ELLIPSES or len(points) < 3:
        return shapely.Polygon()
    return shapely.make_valid(shapely.Polygon(points), method="structure", keep_collapsed=False)
