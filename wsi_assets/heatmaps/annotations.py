"""Read drawn regions from ASAP XML and QuPath GeoJSON, as data only."""

import json
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely
from defusedxml import ElementTree
from numpy.typing import NDArray
from scipy.interpolate import CubicHermiteSpline
from shapely.affinity import translate
from shapely.errors import ShapelyError
from shapely.geometry import shape
from shapely.geometry.base import BaseGeometry

from wsi_assets.errors import StudyError
from wsi_assets.slides.slide import Box

_MAX_BYTES = 200 << 20
_CUT_OUTS = {"_2", "exclusion", "ignore*"}
_POINTS_PER_CURVE = 8


class Region(NamedTuple):
    group: str | None
    shape: BaseGeometry
    """In level-0 pixels."""


def read_annotations(path: Path, bounds: Box) -> list[Region]:
    """Return the shapes that have an area. QuPath counts from the corner of `bounds`, and ASAP from the canvas's."""
    if path.stat().st_size > _MAX_BYTES:
        raise StudyError(f"{path} is over the limit of {_MAX_BYTES >> 20} MB. Export annotations without detections.")
    try:
        drawn = list(_asap(path) if path.suffix.lower() == ".xml" else _qupath(path, bounds))
    except (SyntaxError, ValueError, LookupError, TypeError, AttributeError, RecursionError, ShapelyError) as error:
        raise StudyError(f"{path} is neither ASAP XML nor QuPath GeoJSON ({error!r:.200}). Export it again.") from None
    repaired = (
        Region(group, shapely.make_valid(outline, method="structure", keep_collapsed=False)) for group, outline in drawn
    )
    return [region for region in repaired if region.shape.area > 0]


def marked_pixels(
    regions: Iterable[Region], xs: NDArray[np.float64], ys: NDArray[np.float64], *, passed_over: Collection[str] = ()
) -> NDArray[np.bool_]:
    """Mark the points inside any region, less those in a cut-out. Groups in `passed_over`, case-folded, do nothing."""
    marked = np.zeros((len(ys), len(xs)), bool)
    named = [((group or "").casefold(), outline) for group, outline in regions]
    for group, outline in sorted(named, key=lambda region: region[0] in _CUT_OUTS):
        if group not in passed_over:
            left, top, right, bottom = outline.bounds
            rows, columns = slice(*np.searchsorted(ys, (top, bottom))), slice(*np.searchsorted(xs, (left, right)))
            shapely.prepare(outline)
            marked[rows, columns][shapely.contains_xy(outline, xs[columns], ys[rows, None])] = group not in _CUT_OUTS
    return marked


def _asap(path: Path) -> Iterator[Region]:
    root = ElementTree.fromstring(path.read_bytes())
    if root.tag != "ASAP_Annotations":
        raise ValueError(f"it begins with <{root.tag}>")
    for annotation in root.iter("Annotation"):
        ordered = sorted(annotation.iter("Coordinate"), key=lambda point: int(point.attrib["Order"]))
        points = np.array([[float(point.attrib[axis].replace(",", ".")) for axis in "XY"] for point in ordered])
        kind, group = annotation.get("Type", "Polygon"), annotation.get("PartOfGroup")
        if kind in {"Polygon", "Spline", "Rectangle"} and len(points) > 2:
            yield Region(
                None if group == "None" else group, shapely.Polygon(_curve(points) if kind == "Spline" else points)
            )


def _curve(points: np.ndarray) -> np.ndarray:
    """Follow a closed Catmull-Rom spline through the points."""
    slopes = (np.roll(points, -1, axis=0) - np.roll(points, 1, axis=0)) / 2
    closed = np.arange(len(points) + 1)
    spline = CubicHermiteSpline(closed, points[closed % len(points)], slopes[closed % len(points)])
    return np.asarray(spline(np.arange(0, len(points), 1 / _POINTS_PER_CURVE)))


def _qupath(path: Path, bounds: Box) -> Iterator[Region]:
    content = json.loads(path.read_bytes())
    for feature in content if isinstance(content, list) else content.get("features", [content]):
        properties = feature.get("properties") or {}
        if properties.get("objectType", properties.get("object_type", "annotation")) == "annotation":
            group = (properties.get("classification") or {}).get("name")
            yield Region(group, translate(shape(feature["geometry"]), bounds.x, bounds.y))
