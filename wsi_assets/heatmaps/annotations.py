"""Drawn regions: read from XML and GeoJSON as data only, turned into pixels, and written for QuPath."""

import gzip
import io
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import contourpy
import numpy as np
import shapely
from defusedxml import ElementTree
from numpy.typing import NDArray
from scipy.interpolate import CubicHermiteSpline
from shapely.affinity import translate
from shapely.errors import ShapelyError
from shapely.geometry import mapping, shape
from shapely.geometry.base import BaseGeometry

from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.heatmaps.drawn_classes import TMA_CORE, UNCLASSIFIED, ClassChoice
from wsi_assets.heatmaps.painting import Canvas
from wsi_assets.scoring import NOTICE
from wsi_assets.slides.mask import TISSUE, TissueMask
from wsi_assets.slides.patches import PatchBag
from wsi_assets.slides.slide import Box

_POINTS_PER_CURVE = 8
_CORES = {"tmaCore", "tma_core", "TMACoreObject"}
_DETECTIONS = {"detection", "cell", "tile", "PathDetectionObject", "PathCellObject", "PathTileObject"}
_ROOTS = {"root", "PathRootObject"}
_POLYGONS, _RECTANGLES, _ELLIPSES = {"0", "Polygon"}, {"1", "Rectangle"}, {"2", "Ellipse"}
_RESULTS = "3"
"""The type of an ImageScope layer that an algorithm made, which repeats the regions that it was run on."""
_UNNAMED = re.compile(r"(layer|annotation)?[ _]*\d*", re.IGNORECASE)
_ANGLES = np.linspace(0, 2 * np.pi, 180, endpoint=False)
_NO_AREA = shapely.Polygon()
_MAX_BYTES = 200 << 20
_BEFORE_TEXT = b"\xef\xbb\xbf\xff\xfe\0 \t\r\n"
"""Byte order marks and white space, in UTF-8 and UTF-16."""
_OF_UNPACKING = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
_OF_PARSING = (SyntaxError, ValueError, LookupError, TypeError, AttributeError, OverflowError, ShapelyError)
_NUDGE_PX = 1e-6
"""Drawn corners are whole pixels, so points often lie on an edge. Of two opposite edges, one must take them."""
Feature = dict[str, Any]
_BAND_ROWS = 512
_Corner = tuple[int, int]
_CANVAS: _Corner = (0, 0)
_OF_GEOJSON = {"features", "geometry", "coordinates", "root"}
_OF_QUPATH, _OF_TRIDENT = {"objectType", "object_type", "isLocked"}, "tissue_id"
"""Keys that show which tool wrote a file."""
_OF_ANOTHER_TOOL = "Its drawn regions are neither GeoJSON nor the XML of ASAP or ImageScope. Convert them to GeoJSON."
_CLEARLY_MORE, _PROBES = 0.2, 512


class Region(NamedTuple):
    group: str | None
    shape: BaseGeometry
    """In level-0 pixels. It is empty for a point, a line or a detection."""


def _points(vertices: Iterable[Any]) -> np.ndarray:
    return np.asarray_chkfinite([[float(one.attrib[axis].replace(",", ".")) for axis in "XY"] for one in vertices])


def _asap_shapes(root: Any) -> Iterator[Region]:
    parents = {group.get("Name"): group.get("PartOfGroup") for group in root.iter("Group")}
    for annotation in root.iter("Annotation"):
        points = _points(sorted(annotation.iter("Coordinate"), key=lambda point: int(point.attrib["Order"])))
        kind, name = annotation.get("Type", "Polygon"), _class_of_group(annotation.get("PartOfGroup"), parents)
        is_area = kind in {"Polygon", "Spline", "Rectangle"} and len(points) > 2
        yield Region(name, shapely.Polygon(_curve(points) if kind == "Spline" else points) if is_area else _NO_AREA)


def _class_of_group(group: str | None, parents: Mapping[str | None, str | None]) -> str | None:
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


def _imagescope_shapes(root: Any) -> Iterator[Region]:
    """HALO writes these too. Negative regions are cut from their own layer, or else from every layer."""
    for layer in (layer for layer in root.iter("Annotation") if layer.get("Type") != _RESULTS):
        drawn = [(one, _imagescope_area(one)) for one in layer.iter("Region")]
        holes = [area for region, area in drawn if region.get("NegativeROA") == "1"]
        kept = [(region, area) for region, area in drawn if region.get("NegativeROA") != "1"]
        for region, area in kept:
            names = (layer.get("Name"), region.get("Text"), *(one.get("Value") for one in region.iter("Attribute")))
            name = next((name.strip() for name in names if name and not _UNNAMED.fullmatch(name.strip())), None)
            # A region that lies within a negative one is an island in that hole.
            cuts = [hole for hole in holes if hole.intersects(area) and not hole.contains_properly(area)]
            yield Region(name, area.difference(shapely.union_all(cuts)) if cuts else area)
        yield from (Region("exclusion", hole) for hole in holes if not any(hole.intersects(area) for _, area in kept))


def _imagescope_area(region: Any) -> BaseGeometry:
    """Arrows, rulers and counters have none."""
    points, kind = _points(region.iterfind("Vertices/*")), region.get("Type", "0")
    if kind in _ELLIPSES and len(points) == 2:  # They are corners of its bounding box.
        points = points.mean(axis=0) + np.ptp(points, axis=0) / 2 * np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])
    elif kind in _RECTANGLES and len(points) == 2:
        return shapely.MultiPoint(points).envelope
    is_area = kind in _POLYGONS | _RECTANGLES | _ELLIPSES and len(points) > 2
    return _repaired(shapely.Polygon(points)) if is_area else _NO_AREA


def _qupath_shapes(node: Any) -> Iterator[Region]:
    """Yield each object, however deep in the hierarchy."""
    if isinstance(node, list):
        for member in node:
            yield from _qupath_shapes(member)
    elif "features" in node or "root" in node:
        yield from _qupath_shapes(node.get("features", node.get("root")))
    elif "coordinates" in node or "geometries" in node:
        yield Region(None, shape(node))
    else:
        properties = node.get("properties") or {}
        kind = properties.get("objectType") or properties.get("object_type") or node.get("id")  # 0.2 has it as the id.
        name = _class_of(properties.get("classification"))
        if kind in _CORES:
            if not properties.get("isMissing"):
                yield Region(name or TMA_CORE, shape(node["geometry"]))
        elif kind not in _ROOTS:
            yield Region(name, _NO_AREA if kind in _DETECTIONS or not node["geometry"] else shape(node["geometry"]))
        yield from _qupath_shapes(properties.get("childObjects") or properties.get("children") or [])


def _class_of(classification: Any) -> str | None:
    if isinstance(classification, str):
        # A round trip through GeoPandas or GDAL leaves the object as JSON text.
        is_json = classification.lstrip().startswith("{")
        return _class_of(json.loads(classification)) if is_json else classification.strip() or None
    if not classification:
        return None
    if isinstance(classification, list):
        return ": ".join(classification)
    names = classification.get("names") or [_class_of(classification.get("parentClass")), classification.get("name")]
    return ": ".join(filter(None, names)) or None


def read_annotations(path: Path, bounds: Box, tissue: Callable[[], TissueMask] | None = None) -> list[Region]:
    """Some tools count from the corner of `bounds`, and some from the canvas's. Content tells them apart, not names.

    `tissue` is asked only about a file that does not say which it does.
    """
    with path.open("rb") as file:
        packed = _within_limit(file.read(_MAX_BYTES + 1))
    try:  # The disk is done with, so an OSError here is damage.
        content = _within_limit(_unpacked(packed))
        parse = _from_xml if content.lstrip(_BEFORE_TEXT).startswith(b"<") else _from_json
        drawn, origins = parse(content, bounds)
        corners = sorted(origins, reverse=True)
        readings = [[Region(name, _repaired(area, *corner)) for name, area in drawn] for corner in corners]
    except (*_OF_UNPACKING, *_OF_PARSING) as error:
        raise UnusableSlideError(Status.UNREADABLE, "Its file of drawn regions is damaged. Export it again.") from error
    return _that_fits(readings, bounds, tissue) if len(readings) > 1 else readings[0]


def _from_xml(content: bytes, bounds: Box) -> tuple[list[Region], set[_Corner]]:
    root = ElementTree.fromstring(content)
    if root.tag == "ASAP_Annotations":
        return list(_asap_shapes(root)), {_CANVAS}
    if root.tag != "Annotations" or root.find("Annotation/Regions") is None:
        raise UnusableSlideError(Status.UNSUPPORTED, _OF_ANOTHER_TOOL)
    return list(_imagescope_shapes(root)), {_CANVAS, bounds[:2]}


def _from_json(content: bytes, bounds: Box) -> tuple[list[Region], set[_Corner]]:
    keys: set[str] = set()

    def noted(node: Feature) -> Feature:
        keys.update(node)
        return node

    parsed = json.loads(content, object_hook=noted)
    if keys and keys.isdisjoint(_OF_GEOJSON):
        raise UnusableSlideError(Status.UNSUPPORTED, _OF_ANOTHER_TOOL)
    corners = {bounds[:2]} if keys & _OF_QUPATH else {_CANVAS} if _OF_TRIDENT in keys else {_CANVAS, bounds[:2]}
    return list(_qupath_shapes(parsed)), corners


def _that_fits(readings: list[list[Region]], bounds: Box, tissue: Callable[[], TissueMask] | None) -> list[Region]:
    """Choose between two placings by the scanned area, or else by the tissue."""
    areas = [shapely.union_all([region.shape for region in reading]) for reading in readings]
    if areas[0].is_empty:
        return readings[0]
    shares = [_scanned(bounds).intersection(area).area / area.area for area in areas]
    if tissue and abs(shares[0] - shares[1]) < _CLEARLY_MORE:
        mask = tissue()
        shares = [_share_on_tissue(area, mask) for area in areas]
    if abs(shares[0] - shares[1]) < _CLEARLY_MORE and max(shares) > 0:
        reason = (
            "Its drawn regions may count from the corner of the canvas or from that of the scanned area, and fit "
            "either. Import them into QuPath, see that they lie where they should, and export them from there."
        )
        raise UnusableSlideError(Status.UNSUPPORTED, reason)
    return readings[np.argmax(shares)]


def _scanned(bounds: Box) -> shapely.Polygon:
    return shapely.box(bounds.x, bounds.y, bounds.x + bounds.width, bounds.y + bounds.height)


def _share_on_tissue(area: BaseGeometry, mask: TissueMask) -> float:
    left, top, right, bottom = area.bounds
    xs, ys = np.linspace(left, right, _PROBES), np.linspace(top, bottom, _PROBES)
    shapely.prepare(area)
    covered = mask.on_grid(xs, ys)[shapely.intersects_xy(area, xs, ys[:, None])]
    return float(np.count_nonzero(covered == TISSUE) / max(1, covered.size))


def _unpacked(content: bytes) -> bytes:
    if content.startswith(b"\x1f\x8b"):
        with gzip.open(io.BytesIO(content)) as stream:
            return stream.read(_MAX_BYTES + 1)
    if content.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            (name,) = (name for name in archive.namelist() if not (name.startswith("__MACOSX") or name.endswith("/")))
            with archive.open(name) as member:
                return member.read(_MAX_BYTES + 1)
    return content


def _within_limit(content: bytes) -> bytes:
    if len(content) > _MAX_BYTES:
        reason = f"Its file of drawn regions is over the limit of {_MAX_BYTES >> 20} MB. Export it without detections."
        raise UnusableSlideError(Status.UNSUPPORTED, reason)
    return content


def _repaired(area: BaseGeometry, x: int = 0, y: int = 0) -> BaseGeometry:
    np.asarray_chkfinite(shapely.get_coordinates(area))
    valid = shapely.make_valid(translate(area, x, y), method="structure", keep_collapsed=False)
    return valid if valid.area > 0 else _NO_AREA


class DrawnRegions:
    def __init__(self, regions: Sequence[Region], choice: ClassChoice) -> None:
        named = [(group or UNCLASSIFIED, shape) for group, shape in regions]
        areas = [(name, shape) for name, shape in named if not shape.is_empty]
        holes = choice.cut_outs({name for name, _ in named})
        self.counted = [shape for name, shape in areas if name not in holes and choice.counts(name)]
        self.classes = sorted({name for name, _ in areas if choice.wanted or choice.counts(name)} - holes)
        """Where some are wanted, all that there were to choose from. Otherwise those that count."""
        self._cut_outs = [shape for name, shape in areas if name in holes]
        self._skips_shapes = any(shape.is_empty and (name in holes or choice.counts(name)) for name, shape in named)

    def pixels(self, xs: NDArray[np.float64], ys: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Mark the points inside any region that counts, less those in a cut-out."""
        xs, ys = xs + _NUDGE_PX, ys + _NUDGE_PX
        marked = np.zeros((len(ys), len(xs)), bool)
        for shapes, value in ((self.counted, True), (self._cut_outs, False)):
            for region in shapes:
                left, top, right, bottom = region.bounds
                rows, columns = slice(*np.searchsorted(ys, (top, bottom))), slice(*np.searchsorted(xs, (left, right)))
                shapely.prepare(region)
                marked[rows, columns][shapely.contains_xy(region, xs[columns], ys[rows, None])] = value
        return marked

    def doubts(self, bounds: Box) -> Iterator[tuple[str, str]]:
        """Yield a kind of warning and its message, which is the same for every slide."""
        if self._skips_shapes:
            yield "without_area", "Points, lines and detections are left out: only drawn areas count."
        if any(not _scanned(bounds).intersects(shape) for shape in self.counted):
            yield "off_slide", "A drawn region lies off the slide. Was it drawn on another scan, or at another scale?"


def regions(
    inside: NDArray[np.bool_], canvas: Canvas, bounds: Box, *, name: str, rgb: Iterable[int]
) -> Iterator[Feature]:
    """Outlines run between pixel centres, so drawing them again gives the very same pixels."""
    scale = np.array([canvas.box.width / canvas.width, canvas.box.height / canvas.height])
    origin = np.subtract(canvas.box[:2], bounds[:2]) - scale / 2
    properties = {"objectType": "annotation", "classification": {"name": name, "color": list(rgb)}}
    traced = shapely.union_all(list(_traced(np.pad(inside, 1))))
    outlines = traced.simplify(_NUDGE_PX, preserve_topology=False)  # It only drops the points along straight runs.
    for piece in shapely.get_parts(shapely.transform(outlines, lambda points: (points * scale + origin).round(2))):
        yield {"type": "Feature", "geometry": mapping(piece), "properties": properties}


def tissue_outlines(mask: TissueMask) -> Iterator[Feature]:
    whole = Canvas(mask.bounds, mask.labels.shape[1], mask.labels.shape[0])
    return regions(mask.labels == TISSUE, whole, mask.bounds, name="Tissue", rgb=(0, 158, 115))


def scored_tissue(mask: TissueMask, score: Mapping[str, Any]) -> Feature:
    """Return all the tissue as one annotation, which is named after the scan's score and holds its doubts."""
    pieces = list(tissue_outlines(mask))
    doubts = filter(None, (score["warning"], *score["notes"]))
    properties = pieces[0]["properties"] | {
        "name": f"{score['predicted']}{', doubtful' if score['doubtful'] else ''}. {NOTICE}",
        "measurements": {f"p_{name}": probability for name, probability in score["probabilities"].items()},
        "metadata": {"ANNOTATION_DESCRIPTION": " ".join([*doubts, NOTICE])},
    }
    geometry = {"type": "MultiPolygon", "coordinates": [piece["geometry"]["coordinates"] for piece in pieces]}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def tiles(bag: PatchBag, bounds: Box, name: str, values: np.ndarray) -> Iterator[Feature]:
    square = np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]]) * round(bag.side_px)
    for corner, value in zip(bag.coords - bounds[:2], values.tolist(), strict=True):
        properties = {"objectType": "tile", "measurements": {name: round(value, 5)}}
        geometry = {"type": "Polygon", "coordinates": [(corner + square).tolist()]}
        yield {"type": "Feature", "geometry": geometry, "properties": properties}


def write_features(path: Path, features: Iterable[Feature]) -> None:
    listed = ", ".join(map(json.dumps, features))  # As text, a large slide's tiles take a fraction of the memory.
    path.write_text(f'{{"type": "FeatureCollection", "features": [{listed}]}}', encoding="utf-8")


def _traced(inside: NDArray[np.bool_]) -> Iterator[shapely.Polygon]:
    """Trace bands that share a row, since the tracer takes 28 bytes a pixel."""
    for top in range(0, len(inside) - 1, _BAND_ROWS):
        tracer = contourpy.contour_generator(z=inside[top : top + _BAND_ROWS + 1], fill_type="OuterOffset")
        pieces: Any = tracer.filled(0.501, 2)  # Just above a half, so that diagonal neighbours do not share a point.
        for points, offsets in zip(*pieces, strict=True):
            outline, *holes = np.split(np.add(points, (0, top)).round(3), offsets[1:-1])
            yield shapely.Polygon(outline, holes)
