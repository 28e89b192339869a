"""Plain pictures as a slide: photographs, or a folder of patches that were cut elsewhere."""

import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from wsi_assets.doubts import Doubt
from wsi_assets.errors import some_of
from wsi_assets.slides.arrays import ArrayPyramid, OmeImage
from wsi_assets.slides.colour import profile_doubts, to_srgb
from wsi_assets.slides.files import TIFF_SUFFIXES
from wsi_assets.slides.mask import TISSUE, TissueMask
from wsi_assets.slides.slide import Box, Pixels, Scale, Slide, decoding, from_tiles, unreadable, unsupported
from wsi_assets.slides.tiffs import file_scale

_SRH_OFFSET = 5000


def photographs(paths: Sequence[Path]) -> list[ArrayPyramid]:
    """They have a resolution only if all of them state the same one."""
    # In other formats, the dpi describes a print and not the specimen.
    scales = [file_scale(path) if path.suffix.lower() in TIFF_SUFFIXES else (Scale(), {}) for path in paths]
    scale, doubts = scales[0][0], {kind: text for _, own in scales for kind, text in own.items()}
    sides = [own.x_mpp or 0 for own, _ in scales]
    if not math.isclose(min(sides), max(sides), rel_tol=0.01):
        stated = some_of(sorted({f"{side:g}" if side else "none" for side in sides}))
        scale, doubts[Doubt.TWO_RESOLUTIONS] = Scale(), f"Its images state different µm/px ({stated})."
    pictures = []
    for pixels, profile in map(_load_rgb, paths):
        pictures.append(ArrayPyramid([pixels], "YXS", OmeImage(scale=scale)))
        pictures[-1].doubts, pictures[-1].icc_profile = doubts, profile
    return pictures


class PatchFolder(Slide):
    """Its files fill a square of cells, row by row."""

    def __init__(self, paths: Sequence[Path], *, colour_profile: bool = False) -> None:
        self._paths, self._colour_profile = paths, colour_profile
        self._across = math.ceil(math.sqrt(len(paths)))
        first, profile = load_patch(paths[0])
        self.side_px = len(first)
        bounds = Box(0, 0, self._across * self.side_px, math.ceil(len(paths) / self._across) * self.side_px)
        super().__init__(bounds, [1.0], Scale())
        if colour_profile:  # One tool cut them all, so the first speaks for the rest.
            self.doubts = profile_doubts(profile)

    def mask(self, source_mpp: float) -> TissueMask:
        """Return one mask pixel per cell, which is tissue wherever there is a file."""
        cells = np.arange(self._across * self.bounds.height // self.side_px).reshape(-1, self._across)
        labels = np.where(cells < len(self._paths), TISSUE, 0).astype(np.uint8)
        return TissueMask(labels, self.bounds, self.fields, source_mpp)

    def read(self, x: int, y: int, *, level: int, width_px: int, height_px: int) -> Pixels:
        return from_tiles(np.full((height_px, width_px, 3), 255, np.uint8), x, y, (self.side_px,) * 2, self._cell)

    def _cell(self, row: int, column: int) -> NDArray[Any] | None:
        index = row * self._across + column
        if not (0 <= column < self._across and 0 <= index < len(self._paths)):
            return None
        pixels, profile = load_patch(self._paths[index])
        pixels = to_srgb(pixels, profile if self._colour_profile else None)
        return cv2.resize(pixels, (self.side_px,) * 2, interpolation=cv2.INTER_AREA)


def load_patch(path: Path) -> tuple[Pixels, bytes | None]:
    """Read an ordinary image, or the two 16-bit channels of stimulated Raman histology as the HiDisc paper does."""
    if path.suffix.lower() not in {".tif", ".tiff"}:
        return _load_rgb(path)
    with decoding(path.name):
        stored = tifffile.imread(path)
    if stored.dtype != np.uint16 or stored.ndim != 3 or 2 not in (stored.shape[0], stored.shape[2]):
        return _load_rgb(path)
    first, second = np.moveaxis(stored, stored.shape.index(2), 0).astype(float)
    channels = np.stack([second - first + _SRH_OFFSET, first, second], axis=-1) / 65536
    return np.asarray(np.round(255 * channels.clip(0, 1)), np.uint8), None


def _load_rgb(path: Path) -> tuple[Pixels, bytes | None]:
    """Return its pixels, and its ICC profile."""
    with decoding("The image"):
        try:
            with warnings.catch_warnings(action="ignore"), Image.open(path) as stored:
                image, profile = ImageOps.exif_transpose(stored), stored.info.get("icc_profile")
        except Image.DecompressionBombError as error:
            limit = 2 * (Image.MAX_IMAGE_PIXELS or 0) / 1e6
            reason = f"A plain image may have {limit:.0f} million pixels. Save it as a tiled, pyramidal TIFF."
            raise unsupported(reason) from error
        except UnidentifiedImageError as error:
            raise unreadable("It is neither a slide that OpenSlide knows nor a plain image.") from error
    if image.mode.startswith("I;16"):  # Pillow would clip these to white rather than scale them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB")), profile
