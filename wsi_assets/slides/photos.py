"""Plain pictures as a slide: photographs, or a folder of patches that were cut elsewhere."""

import math
import warnings
from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path

import cv2
import numpy as np
import tifffile
from PIL import Image, ImageOps, UnidentifiedImageError

from wsi_assets.doubts import Doubt
from wsi_assets.errors import Status, UnusableSlideError, some_of
from wsi_assets.slides.arrays import ArrayPyramid, OmeImage
from wsi_assets.slides.colour import profile_doubts, to_srgb
from wsi_assets.slides.files import TIFF_SUFFIXES
from wsi_assets.slides.mask import TISSUE, TissueMask
from wsi_assets.slides.slide import Box, Pixels, Scale, Slide, StoredPyramid, decoding
from wsi_assets.slides.tiffs import file_scale

_SRH_OFFSET = 5000


class _Photograph(ArrayPyramid):
    def __init__(self, path: Path, scale: Scale, doubts: dict[str, str]) -> None:
        super().__init__([_load_rgb(path)], "YXS", OmeImage(scale=scale))
        self._path, self.doubts = path, doubts

    def icc_profile(self) -> bytes | None:
        return _profile_of(self._path)


def photographs(paths: Sequence[Path]) -> list[StoredPyramid]:
    """They have a resolution only if all of them state the same one."""
    # In other formats, the dpi describes a print and not the specimen.
    scales = [file_scale(path) if path.suffix.lower() in TIFF_SUFFIXES else (Scale(), {}) for path in paths]
    scale, doubts = scales[0][0], {kind: text for _, own in scales for kind, text in own.items()}
    sides = [own.x_mpp or 0 for own, _ in scales]
    if not math.isclose(min(sides), max(sides), rel_tol=0.01):
        stated = some_of(sorted({f"{side:g}" if side else "none" for side in sides}))
        scale, doubts[Doubt.TWO_RESOLUTIONS] = Scale(), f"Its images state different µm/px ({stated})."
    return [_Photograph(path, scale, doubts) for path in paths]


class PatchFolder(Slide):
    """Its files fill a square of cells, row by row."""

    def __init__(self, paths: Sequence[Path], *, colour_profile: bool = False) -> None:
        self._paths, self._colour_profile = paths, colour_profile
        self._across = math.ceil(math.sqrt(len(paths)))
        self.side_px = len(load_patch(paths[0]))
        bounds = Box(0, 0, self._across * self.side_px, math.ceil(len(paths) / self._across) * self.side_px)
        super().__init__(bounds, [1.0], Scale())
        if colour_profile:  # One tool cut them all, so the first speaks for the rest.
            self.doubts = profile_doubts(_profile_of(paths[0]))

    def mask(self, source_mpp: float) -> TissueMask:
        """Return one mask pixel per cell, which is tissue wherever there is a file."""
        cells = np.arange(self._across * self.bounds.height // self.side_px).reshape(-1, self._across)
        labels = np.where(cells < len(self._paths), TISSUE, 0).astype(np.uint8)
        return TissueMask(labels, self.bounds, self.fields, source_mpp)

    def read(self, x: int, y: int, *, level: int, width_px: int, height_px: int) -> Pixels:
        side = self.side_px
        rows, columns = (range(at // side, (at + size - 1) // side + 1) for at, size in ((y, height_px), (x, width_px)))
        canvas = np.full((len(rows), side, len(columns), side, 3), 255, np.uint8)
        for row, column in product(rows, columns):
            index = row * self._across + column
            if 0 <= column < self._across and 0 <= index < len(self._paths):
                patch = cv2.resize(self._patch(self._paths[index]), (side, side), interpolation=cv2.INTER_AREA)
                canvas[row - rows[0], :, column - columns[0]] = patch
        return canvas.reshape(len(rows) * side, -1, 3)[y % side :, x % side :][:height_px, :width_px]

    def _patch(self, path: Path) -> Pixels:
        return to_srgb(load_patch(path), _profile_of(path) if self._colour_profile else None)


def load_patch(path: Path) -> Pixels:
    """Read an ordinary image, or the two 16-bit channels of stimulated Raman histology as the HiDisc paper does."""
    if path.suffix.lower() not in {".tif", ".tiff"}:
        return _load_rgb(path)
    with decoding(path.name):
        stored = tifffile.imread(path)
    if stored.dtype != np.uint16 or stored.ndim != 3 or 2 not in (stored.shape[0], stored.shape[2]):
        return _load_rgb(path)
    first, second = np.moveaxis(stored, stored.shape.index(2), 0).astype(float)
    channels = np.stack([second - first + _SRH_OFFSET, first, second], axis=-1) / 65536
    return np.asarray(np.round(255 * channels.clip(0, 1)), np.uint8)


def _profile_of(path: Path) -> bytes | None:
    with suppress(UnidentifiedImageError), warnings.catch_warnings(action="ignore"), Image.open(path) as stored:
        return stored.info.get("icc_profile")
    return None


def _load_rgb(path: Path) -> Pixels:
    with decoding("The image"):
        try:
            with warnings.catch_warnings(action="ignore"), Image.open(path) as stored:
                image = ImageOps.exif_transpose(stored)
        except Image.DecompressionBombError as error:
            limit = 2 * (Image.MAX_IMAGE_PIXELS or 0) / 1e6
            reason = f"A plain image may have {limit:.0f} million pixels. Save it as a tiled, pyramidal TIFF."
            raise UnusableSlideError(Status.UNSUPPORTED, reason) from error
        except UnidentifiedImageError as error:
            reason = "It is neither a slide that OpenSlide knows nor a plain image."
            raise UnusableSlideError(Status.UNREADABLE, reason) from error
    if image.mode.startswith("I;16"):  # Pillow would clip these to white rather than scale them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB"))
