"""Read drawn regions from ASAP XML and QuPath GeoJSON, as data only."""

import gzip
import io
import lzma
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely
from shapely.affinity import translate
from shapely.errors import ShapelyError
from shapely.geometry.base import BaseGeometry

from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.heatmaps.asap import asap_shapes
from wsi_assets.heatmaps.qupath import qupath_shapes
from wsi_assets.slides.slide import Box

_MAX_BYTES = 200 << 20
_BEFORE_TEXT = b"\xef\xbb\xbf\xff\xfe\0 \t\r\n"
"""Byte order marks and white space, in UTF-8 and UTF-16."""
_OF_UNPACKING = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
_OF_PARSING = (SyntaxError, ValueError, LookupError, TypeError, AttributeError, OverflowError, ShapelyError)


class Region(NamedTuple):
    group: str | None
    shape: BaseGeometry
    """In level-0 pixels. It is empty for a point, a line or a detection."""


def read_annotations(path: Path, bounds: Box) -> list[Region]:
    """QuPath counts from the corner of `bounds`, and ASAP from the canvas's. Content tells them apart, not names."""
    with path.open("rb") as file:
        packed = _within_limit(file.read(_MAX_BYTES + 1))
    try:  # The disk is done with, so an OSError here is damage.
        content = _within_limit(_unpacked(packed))
        if content.lstrip(_BEFORE_TEXT).startswith(b"<"):
            return [Region(group, _repaired(shape, 0, 0)) for group, shape in asap_shapes(content)]
        return [Region(group, _repaired(shape, bounds.x, bounds.y)) for group, shape in qupath_shapes(content)]
    except (*_OF_UNPACKING, *_OF_PARSING) as error:
        reason = "Its file of drawn regions is damaged, or is neither ASAP XML nor QuPath GeoJSON. Export it again."
        raise UnusableSlideError(Status.UNREADABLE, reason) from error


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


def _repaired(shape: BaseGeometry, x: int, y: int) -> BaseGeometry:
    if shape.is_empty:
        return shape
    if not np.isfinite(shapely.get_coordinates(shape)).all():
        raise ValueError("a coordinate is not a number")
    valid = shapely.make_valid(translate(shape, x, y), method="structure", keep_collapsed=False)
    return valid if valid.area > 0 else shapely.Polygon()
