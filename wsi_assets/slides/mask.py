"""A slide's small pictures, tied to level-0 coordinates: its overview, its tissue mask, and a preview of both."""

import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.slides.slide import Box, Pixels, Slide

GLASS, HOLE, TISSUE = 0, 128, 255
_OVERVIEW_MPP = 8.0
_MAX_SIDE_MM = 160
_BLOCK_PX = 2048
_PREVIEW_PX = 1024
_TISSUE_OUTLINE, _HOLE_OUTLINE = (0, 158, 115), (0, 90, 255)
_SMALL_PX, _LINE_PX = 320, 20
Legend = Sequence[tuple[str, Sequence[int]]]
MASK_LEGEND: Legend = [("tissue", _TISSUE_OUTLINE), ("hole, left out", _HOLE_OUTLINE)]


@dataclass(frozen=True)
class Overview:
    """The imaged area of a slide, whose `bounds` its pixels span exactly."""

    pixels: Pixels
    bounds: Box
    fields: tuple[Box, ...]
    source_mpp: float

    @property
    def mpp(self) -> float:
        return float(self.source_mpp * self.bounds.width / self.pixels.shape[1])

    def mask(self, labels: Pixels) -> "TissueMask":
        return TissueMask(labels, self.bounds, self.fields, self.source_mpp)


def read_overview(slide: Slide, source_mpp: float, *, mpp: float = _OVERVIEW_MPP, box: Box | None = None) -> Overview:
    """Shrink block by block, so that a huge slide with no pyramid needs little memory."""
    bounds = box or slide.bounds
    side_mm = max(bounds.width, bounds.height) * source_mpp / 1000
    if side_mm > _MAX_SIDE_MM * len(slide.fields):
        reason = f"At {source_mpp:g} µm/px it would be {side_mm:.0f} mm long. Set the true source_mpp."
        raise UnusableSlideError(Status.NO_RESOLUTION, reason)
    shrink = max(1.0, mpp / source_mpp)
    level = slide.level_for(shrink)
    width, height = max(1, round(bounds.width / shrink)), max(1, round(bounds.height / shrink))
    scale_x, scale_y = bounds.width / width, bounds.height / height
    downsample = slide.downsamples[level]
    step = max(1, int(_BLOCK_PX * downsample / shrink))

    pixels = np.empty((height, width, 3), np.uint8)
    for top in range(0, height, step):
        for left in range(0, width, step):
            block = pixels[top : top + step, left : left + step]
            rows, columns, _ = block.shape
            region = slide.read(
                bounds.x + round(left * scale_x),
                bounds.y + round(top * scale_y),
                level=level,
                width_px=max(1, round(columns * scale_x / downsample)),
                height_px=max(1, round(rows * scale_y / downsample)),
            )
            block[:] = cv2.resize(region, (columns, rows), interpolation=cv2.INTER_AREA)
    return Overview(pixels, bounds, slide.fields, source_mpp)


@dataclass(frozen=True)
class TissueMask:
    """`labels` spans `bounds` exactly, and holds GLASS, HOLE or TISSUE."""

    labels: Pixels
    bounds: Box
    fields: tuple[Box, ...]
    source_mpp: float

    @property
    def scale(self) -> NDArray[np.float64]:
        """Level-0 pixels per mask pixel, along x and y."""
        return np.array([self.bounds.width / self.labels.shape[1], self.bounds.height / self.labels.shape[0]])

    @property
    def tissue_mm2(self) -> float:
        return float(np.count_nonzero(self.labels == TISSUE) * self.scale.prod() * self.source_mpp**2 / 1e6)

    def on_grid(self, xs: NDArray[np.float64], ys: NDArray[np.float64]) -> Pixels:
        """Look up every pair of a level-0 y and x, shaped [ys, xs]. Everything beyond the bounds is glass."""
        columns, rows = (
            np.floor((at - self.bounds[axis]) / self.scale[axis]).astype(int) for axis, at in enumerate((xs, ys))
        )
        found = self.labels.take(rows, axis=0, mode="clip").take(columns, axis=1, mode="clip")
        found[(rows < 0) | (rows >= self.labels.shape[0])] = GLASS
        found[:, (columns < 0) | (columns >= self.labels.shape[1])] = GLASS
        return np.asarray(found)

    def window(self, box: Box) -> tuple[slice, slice]:
        """Return the rows and columns of `labels` that a level-0 box covers."""
        corner = np.subtract(box[:2], self.bounds[:2])
        left, top = np.round(corner / self.scale).astype(int)
        right, bottom = np.round((corner + box[2:]) / self.scale).astype(int)
        return slice(top, max(bottom, top + 1)), slice(left, max(right, left + 1))

    def save(self, path: Path) -> None:
        notes = PngImagePlugin.PngInfo()
        geometry = {"bounds": self.bounds, "fields": self.fields, "source_mpp": self.source_mpp}
        notes.add_text("geometry", json.dumps(geometry))
        Image.fromarray(self.labels).save(path, pnginfo=notes)

    @classmethod
    def load(cls, path: Path) -> Self:
        # Opened without Pillow's size guard, which the mask of a whole-mount slide would trip.
        with PngImagePlugin.PngImageFile(path) as image:
            geometry = json.loads(image.info["geometry"])
            fields = tuple(Box(*field) for field in geometry["fields"])
            return cls(np.asarray(image), Box(*geometry["bounds"]), fields, geometry["source_mpp"])


def save_preview(pixels: Pixels, mask: TissueMask, path: Path) -> None:
    """Outline tissue in green and holes in blue."""
    zoom = _PREVIEW_PX / max(mask.labels.shape)
    size = (max(1, round(mask.labels.shape[1] * zoom)), max(1, round(mask.labels.shape[0] * zoom)))
    picture = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if zoom < 1 else cv2.INTER_CUBIC)
    labels = cv2.resize(mask.labels, size, interpolation=cv2.INTER_NEAREST_EXACT)
    for region, colour in ((labels != GLASS, _TISSUE_OUTLINE), (labels == HOLE, _HOLE_OUTLINE)):
        outlines, _ = cv2.findContours(region.astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        cv2.drawContours(picture, outlines, -1, colour, 4, cv2.LINE_AA)
    Image.fromarray(picture).save(path, quality=85)


def small_with_legend(path: Path, legend: Legend) -> bytes:
    """Return the picture as a WebP of a few kilobytes, with two of the legend's entries in each line below it."""
    with Image.open(path) as picture:
        picture.thumbnail((_SMALL_PX, _SMALL_PX), reducing_gap=1)
        page = Image.new("RGB", (_SMALL_PX, picture.height + 4 + _LINE_PX * ((len(legend) + 1) // 2)), "white")
        page.paste(picture, ((_SMALL_PX - picture.width) // 2, 0))
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(14)
    for position, (meaning, colour) in enumerate(legend):
        left, top = 4 + position % 2 * _SMALL_PX // 2, picture.height + 6 + position // 2 * _LINE_PX
        pen.rectangle((left, top, left + 12, top + 12), fill=tuple(colour))
        pen.text((left + 18, top - 2), meaning, fill="black", font=font)
    content = io.BytesIO()
    page.save(content, "WEBP", quality=60, method=1)
    return content.getvalue()
