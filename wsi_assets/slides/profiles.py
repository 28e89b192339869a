"""Convert a file's colours to sRGB by its ICC profile."""

from collections.abc import Iterable
from functools import lru_cache
from io import BytesIO

import numpy as np
from PIL import Image, ImageCms

from wsi_assets.doubts import Doubt
from wsi_assets.slides.slide import Pixels, Slide, SlideView


def in_srgb(slide: Slide, profile: bytes | None) -> Slide:
    slide.doubts.update(profile_doubts([profile]))
    return _Converted(slide, profile) if profile else slide


def to_srgb(pixels: Pixels, profile: bytes | None) -> Pixels:
    """Leave the pixels as they are if there is no profile that can be applied."""
    if not profile or not (transform := _transform(profile)):
        return pixels
    converted = np.array(transform.apply(Image.fromarray(pixels).convert(transform.input_mode)))
    # What was not imaged is pure white, which a scanner's profile would tint.
    converted[(pixels[..., 0] & pixels[..., 1] & pixels[..., 2]) == 255] = 255
    return converted


def profile_doubts(profiles: Iterable[bytes | None]) -> dict[str, str]:
    doubts: dict[str, str] = {}
    for profile in profiles:
        if not profile:
            doubts[Doubt.NO_COLOUR_PROFILE] = "An image of it has no ICC profile, so its colours are used as stored."
        elif not _transform(profile):
            doubts[Doubt.BAD_COLOUR_PROFILE] = (
                "Its ICC profile is damaged or not for RGB, so its colours are used as stored."
            )
    return doubts


@lru_cache(8)  # A scanner's profile can take a second to prepare, and all its slides share it.
def _transform(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.ImageCmsProfile(BytesIO(profile))
        mode = "L" if source.profile.xcolor_space.strip() == "GRAY" else "RGB"
        intent = ImageCms.Intent(ImageCms.getDefaultIntent(source))
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB", intent)
    except (OSError, ValueError, ImageCms.PyCMSError):
        return None


class _Converted(SlideView):
    def __init__(self, slide: Slide, profile: bytes) -> None:
        super().__init__(slide)
        self._profile = profile

    def read(self, x: int, y: int, *, level: int, width_px: int, height_px: int) -> Pixels:
        return to_srgb(self._slide.read(x, y, level=level, width_px=width_px, height_px=height_px), self._profile)
