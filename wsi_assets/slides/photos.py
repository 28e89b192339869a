"""Plain photographs as a slide. Several lie side by side, so that they make one bag."""

import math
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from wsi_assets.doubts import Doubt
from wsi_assets.errors import Status, UnusableSlideError, some_of
from wsi_assets.slides.damage import MALFORMED
from wsi_assets.slides.formats import TIFF_SUFFIXES
from wsi_assets.slides.profiles import profile_doubts, to_srgb
from wsi_assets.slides.resolution import square_mpp
from wsi_assets.slides.scenes import lay_out
from wsi_assets.slides.slide import Pixels, Scale, Slide
from wsi_assets.slides.tiff_scale import file_scale


class Photographs(Slide):
    def __init__(self, paths: Sequence[Path], *, colour_profile: bool = False) -> None:
        self._images = [load_rgb(path) for path in paths]
        if colour_profile:
            profiles = [profile_of(path) for path in paths]
            self._images = list(map(to_srgb, self._images, profiles))
            self.doubts.update(profile_doubts(profiles))
        self.fields, self.bounds = lay_out([(image.shape[1], image.shape[0]) for image in self._images])
        self.downsamples = (1.0,)
        # In other formats, the dpi describes a print and not the specimen.
        scales = []
        for path in paths:
            scale, doubts = file_scale(path) if path.suffix.lower() in TIFF_SUFFIXES else (Scale(), {})
            scales.append(scale)
            self.doubts.update(doubts)
        sides = [scale.x_mpp or 0 for scale in scales]
        if math.isclose(min(sides), max(sides), rel_tol=0.01):
            self.scale = scales[0]
        else:
            stated = some_of(sorted({f"{side:g}" if side else "none" for side in sides}))
            self.doubts[Doubt.TWO_RESOLUTIONS] = f"Its images state different µm/px ({stated})."
        self.stated_mpp = square_mpp(self.scale)

    def read(self, x: int, y: int, *, level: int, width_px: int, height_px: int) -> Pixels:
        region = np.full((height_px, width_px, 3), 255, np.uint8)
        for field, image in zip(self.fields, self._images, strict=True):
            left, right = max(x, field.x), min(x + width_px, field.x + field.width)
            top, bottom = max(y, 0), min(y + height_px, field.height)
            if left < right and top < bottom:
                seen = image[top:bottom, left - field.x : right - field.x]
                region[top - y : bottom - y, left - x : right - x] = seen
        return region

    def close(self) -> None:
        self._images.clear()


def profile_of(path: Path) -> bytes | None:
    with suppress(UnidentifiedImageError), warnings.catch_warnings(action="ignore"), Image.open(path) as stored:
        return stored.info.get("icc_profile")
    return None


def load_rgb(path: Path) -> Pixels:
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
    except (OSError, *MALFORMED) as error:
        if getattr(error, "errno", None):  # Pillow reports damage as an OSError too, but with no number.
            raise
        raise UnusableSlideError(Status.UNREADABLE, f"The image is damaged: {error}") from error
    if image.mode.startswith("I;16"):  # Pillow would clip these to white rather than scale them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB"))
