"""Parse ASAP's XML."""

from collections.abc import Iterator, Mapping

import numpy as np
import shapely
from defusedxml import ElementTree
from scipy.interpolate import CubicHermiteSpline
from shapely.geometry.base import BaseGeometry

_POINTS_PER_CURVE = 8


def asap_shapes(content: bytes) -> Iterator[tuple[str | None, BaseGeometry]]:
    """Yield each annotation's class and shape. Dots and measurements have an empty one."""
    root = ElementTree.fromstring(content)
    if root.tag != "ASAP_Annotations":
        raise ValueError(f"it begins with <{root.tag}>")
    parents = {group.get("Name"): group.get("PartOfGroup") for group in root.iter("Group")}
    for annotation in root.iter("Annotation"):
        ordered = sorted(annotation.iter("Coordinate"), key=lambda point: int(point.attrib["Order"]))
        points = np.array([[float(point.attrib[axis].replace(",", ".")) for axis in "XY"] for point in ordered])
        kind, name = annotation.get("Type", "Polygon"), _class_of(annotation.get("PartOfGroup"), parents)
        if kind in {"Polygon", "Spline", "Rectangle"} and len(points) > 2:
            yield name, shapely.Polygon(_curve(points) if kind == "Spline" else points)
        else:
            yield name, shapely.Polygon()


def _class_of(group: str | None, parents: Mapping[str | None, str | None]) -> str | None:
    """A group within a group is named as QuPath names a derived class."""
    names: list[str] = []
    while group and group != "None" and group not in names:
        names.insert(0, group)
        group = parents.get(group)
    return ": ".join(names) or None


def _curve(points: np.ndarray) -> np.ndarray:
    """Follow a closed Catmull-Rom spline through the points."""
    slopes = (np.roll(points, -1, axis=0) - np.roll(points, 1, axis=0)) / 2
    closed = np.arange(len(points) + 1)
    spline = CubicHermiteSpline(closed, points[closed % len(points)], slopes[closed % len(points)])
    return np.asarray(spline(np.arange(0, len(points), 1 / _POINTS_PER_CURVE)))
