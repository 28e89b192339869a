"""Write regions and tiles as QuPath reads them: in full-resolution pixels from the scanned area's corner."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import contourpy
import numpy as np
import shapely
from numpy.typing import NDArray

from wsi_assets.heatmaps.painting import Canvas
from wsi_assets.slides.mask import TISSUE, TissueMask
from wsi_assets.slides.patch_bag import PatchBag
from wsi_assets.slides.slide import Box

Feature = dict[str, Any]

_BAND_ROWS = 512


def regions(
    inside: NDArray[np.bool_], canvas: Canvas, bounds: Box, *, name: str, rgb: Iterable[int]
) -> Iterator[Feature]:
    """Outlines run between pixel centres, so drawing them again gives the very same pixels."""
    scale = np.array([canvas.box.width / canvas.width, canvas.box.height / canvas.height])
    origin = np.subtract(canvas.box[:2], bounds[:2]) - scale / 2
    properties = {"objectType": "annotation", "classification": {"name": name, "color": list(rgb)}}
    for piece in shapely.get_parts(shapely.union_all(list(_traced(np.pad(inside, 1))))):
        rings = [_corners(shapely.get_coordinates(ring)) * scale + origin for ring in shapely.get_rings(piece)]
        yield _polygon([ring.round(2).tolist() for ring in rings], properties)


def tissue_outlines(mask: TissueMask) -> Iterator[Feature]:
    whole = Canvas(mask.bounds, mask.labels.shape[1], mask.labels.shape[0])
    return regions(mask.labels == TISSUE, whole, mask.bounds, name="Tissue", rgb=(0, 158, 115))


def tiles(bag: PatchBag, bounds: Box, measurements: Mapping[str, np.ndarray]) -> Iterator[Feature]:
    square = np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]]) * round(bag.side_px)
    for index, corner in enumerate(bag.coords - bounds[:2]):
        measured = {name: round(float(values[index]), 5) for name, values in measurements.items()}
        yield _polygon([(corner + square).tolist()], {"objectType": "tile", "measurements": measured})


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


def _corners(ring: np.ndarray) -> np.ndarray:
    """Drop the points along straight runs."""
    turns = np.abs(np.diff(ring, n=2, axis=0)).sum(axis=1) > 1e-6
    return ring.compress(np.concatenate([[True], turns, [True]]), axis=0)


def _polygon(rings: list[Any], properties: Mapping[str, Any]) -> Feature:
    return {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": rings}, "properties": properties}
