"""Parse QuPath's GeoJSON, as versions 0.2 and later write it."""

import json
from collections.abc import Iterator
from typing import Any

import shapely
from shapely.geometry import shape
from shapely.geometry.base import BaseGeometry

from wsi_assets.heatmaps.drawn_classes import TMA_CORE

_CORES = {"tmaCore", "tma_core", "TMACoreObject"}
_DETECTIONS = {"detection", "cell", "tile", "PathDetectionObject", "PathCellObject", "PathTileObject"}
_ROOTS = {"root", "PathRootObject"}
_NO_AREA = shapely.Polygon()


def qupath_shapes(content: bytes) -> Iterator[tuple[str | None, BaseGeometry]]:
    """Yield each object's class and shape, however deep in the hierarchy. A detection has an empty one."""
    return _within(json.loads(content))


def _within(node: Any) -> Iterator[tuple[str | None, BaseGeometry]]:
    if isinstance(node, list):
        for member in node:
            yield from _within(member)
    elif "features" in node or "root" in node:
        yield from _within(node.get("features", node.get("root")))
    elif "coordinates" in node or "geometries" in node:
        yield None, shape(node)
    else:
        yield from _of_feature(node)


def _of_feature(feature: Any) -> Iterator[tuple[str | None, BaseGeometry]]:
    properties = feature.get("properties") or {}
    kind = properties.get("objectType") or properties.get("object_type") or feature.get("id")  # 0.2 has it as the id.
    name = _class_of(properties.get("classification"))
    if kind in _DETECTIONS:
        yield name, _NO_AREA
    elif kind in _CORES:
        if not properties.get("isMissing"):
            yield name or TMA_CORE, shape(feature["geometry"])
    elif kind not in _ROOTS:
        yield name, shape(feature["geometry"]) if feature["geometry"] else _NO_AREA
    yield from _within(properties.get("childObjects") or properties.get("children") or [])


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
