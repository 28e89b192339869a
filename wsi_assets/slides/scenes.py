"""Of the several images in one file or folder, tell the scenes from labels and copies, and lay them side by side."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import lru_cache
from io import BytesIO
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageCms

from wsi_assets.doubts import Doubt
from wsi_assets.errors import UnusableSlideError, agreeing, some_of
from wsi_assets.slides.levels import Landmarks, Level, likeness, with_true_levels
from wsi_assets.slides.resolution import believable_mpp
from wsi_assets.slides.slide import Box, Pixels, Slide, SlideView, StoredPyramid

_ASSOCIATED = re.compile(r"(?<![a-z])(label|macro|overview|thumbnail|preview|mask)([ _]?image)?\W*$", re.IGNORECASE)
_MAX_SCALE_RATIO = 2.5
_SAME_SCALE = 0.01
_LEAST_UNSCALED_SHARE = 0.25
_SAME_PICTURE = 0.85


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


class SubImage(NamedTuple):
    """One of the images in a file or folder."""

    name: str
    size: int
    """In pixels or bytes: it only ranks them."""
    open: Callable[[], StoredPyramid]
    may_be_plane: bool = False
    """Whether the format cannot tell another focal plane from another scene."""


def open_scenes(images: Sequence[SubImage], *, colour_profile: bool = False) -> Slide:
    """Open the largest image, together with every other that shows more of the specimen."""
    with ExitStack() as unless_opened:
        scenes, doubts = choose_scenes(images, unless_opened)
        slides = [checked(scene, colour_profile=colour_profile) for scene in scenes]
        slide = slides[0] if len(slides) == 1 else SideBySide(slides)
        slide.doubts.update(doubts)
        unless_opened.pop_all()
    return slide


def checked(stored: StoredPyramid, *, colour_profile: bool) -> Slide:
    slide = with_true_levels(stored)
    return in_srgb(slide, stored.icc_profile()) if colour_profile else slide


def choose_scenes(images: Sequence[SubImage], closing: ExitStack) -> tuple[list[StoredPyramid], dict[str, str]]:
    """Return the scenes in their stored order, and a doubt about any other image that is not named as a label is."""
    wanted = [image for image in images if not _ASSOCIATED.search(image.name)] or list(images)
    order = sorted(range(len(wanted)), key=lambda at: -wanted[at].size)
    main = closing.enter_context(wanted[order[0]].open())
    scenes, largest = {order[0]: main}, wanted[order[0]].size
    left_out = [f"{image.name} (By its name it is no scene)" for image in images if image.size > largest]
    for at in order[1:]:
        try:
            other = wanted[at].open()
        except UnusableSlideError as error:
            left_out.append(f"{wanted[at].name} ({error.reason.partition('. ')[0].rstrip('.')})")
            continue
        with ExitStack() as unless_kept:
            unless_kept.enter_context(other)
            original = next((scene for scene in scenes.values() if _is_copy(other, scene)), None)
            if original and other.bounds.width < original.bounds.width:
                continue  # Only a level of that one's pyramid.
            if original and wanted[at].may_be_plane:
                left_out.append(f"{wanted[at].name} (It shows the same area as another)")
            elif fault := _why_no_scene(other, main):
                left_out.append(f"{wanted[at].name} ({fault})")
            else:
                scenes[at] = other
                closing.push(unless_kept.pop_all())
    these_are = agreeing(len(left_out), "this is", "these are")
    message = f"Of its {len(images)} images, {these_are} left out: {some_of(left_out)}."
    return [scenes[at] for at in sorted(scenes)], {Doubt.IMAGES_LEFT_OUT: message} if left_out else {}


def _why_no_scene(image: StoredPyramid, main: StoredPyramid) -> str | None:
    mpp, main_mpp = believable_mpp(image.scale), believable_mpp(main.scale)
    if mpp and main_mpp:
        return f"At {mpp:g} µm/px it looks like an overview" if mpp > main_mpp * _MAX_SCALE_RATIO else None
    if main_mpp:
        return "It states no µm/px"
    is_small = math.prod(image.bounds[2:]) < math.prod(main.bounds[2:]) * _LEAST_UNSCALED_SHARE
    return "It is small, and may be a label" if is_small and len(image.downsamples) == 1 else None


def _is_copy(image: StoredPyramid, scene: StoredPyramid) -> bool:
    """Converters store levels and focal planes as images of their own, often with the first one's µm/px."""
    shrink = scene.bounds.width / image.bounds.width
    if abs(scene.bounds.height / shrink - image.bounds.height) > 2:
        return False
    number = image.level_for(max(1.0, scene.downsamples[-1] / shrink))
    copy = Level(image, number, shrink * image.downsamples[number])
    original = Level(scene, own := scene.level_for(copy.downsample), scene.downsamples[own])
    score = likeness(original, copy, Landmarks(copy, scene.bounds), slack_px=3, windows=3)
    is_coarser = believable_mpp(image.scale) != believable_mpp(scene.scale)
    return is_coarser if score is None else score >= _SAME_PICTURE


def lay_out(sizes: Sequence[tuple[int, int]]) -> tuple[tuple[Box, ...], Box]:
    """Return fields in one row, and their bounds."""
    fields, x = [], 0
    for width, height in sizes:
        fields.append(Box(x, 0, width, height))
        x += width + width // 2  # The gap keeps a patch at the edge off the next field.
    return tuple(fields), Box(0, 0, fields[-1].x + fields[-1].width, max(field.height for field in fields))


class SideBySide(Slide):
    """Scenes in one row, at the resolution and with the levels of the largest."""

    def __init__(self, scenes: Sequence[Slide]) -> None:
        self._scenes = scenes
        main = max(scenes, key=lambda scene: math.prod(scene.bounds[2:]))
        self.downsamples, self.stated_mpp, self.scale = main.downsamples, main.stated_mpp, main.scale
        self._zooms = [_zoom(scene, main) for scene in scenes]
        self.fields, self.bounds = lay_out(
            [
                (round(scene.bounds.width / zoom), round(scene.bounds.height / zoom))
                for scene, zoom in zip(scenes, self._zooms, strict=True)
            ]
        )
        for scene in scenes:
            self.doubts.update(scene.doubts)
        self.doubts[Doubt.SEVERAL_SCENES] = (
            f"Its {len(scenes)} scenes are laid side by side as one bag, and coordinates refer to that row."
        )

    def read(self, x: int, y: int, *, level: int, width_px: int, height_px: int) -> Pixels:
        region, downsample = np.full((height_px, width_px, 3), 255, np.uint8), self.downsamples[level]
        for scene, field, zoom in zip(self._scenes, self.fields, self._zooms, strict=True):
            left, right = (round((edge - x) / downsample) for edge in (field.x, field.x + field.width))
            top, bottom = (round((edge - y) / downsample) for edge in (0, field.height))
            left, top = max(left, 0), max(top, 0)
            if (seen := region[top : max(bottom, 0), left : max(right, 0)]).size:
                own_x = scene.bounds.x + max(0, round((x + left * downsample - field.x) * zoom))
                own_y = scene.bounds.y + max(0, round((y + top * downsample) * zoom))
                _fill(seen, scene, own_x, own_y, downsample * zoom)
        return region

    def close(self) -> None:
        for scene in self._scenes:
            scene.close()


def _zoom(scene: Slide, main: Slide) -> float:
    """Return how many of the scene's pixels span one of `main`'s."""
    mpp, main_mpp = believable_mpp(scene.scale), believable_mpp(main.scale)
    return main_mpp / mpp if mpp and main_mpp and abs(main_mpp / mpp - 1) > _SAME_SCALE else 1.0


def _fill(region: Pixels, scene: Slide, x: int, y: int, downsample: float) -> None:
    """Read from the scene's level-0 point (x, y) in strips, as the scene may lack a level that is so coarse."""
    level = scene.level_for(downsample)
    ratio = downsample / scene.downsamples[level]
    height, width, _ = region.shape
    rows = max(1, int(16e6 / (width * ratio**2)))
    for top in range(0, height, rows):
        strip = region[top : top + rows]
        width_px, height_px = max(1, round(width * ratio)), max(1, round(len(strip) * ratio))
        stored = scene.read(x, y + round(top * downsample), level=level, width_px=width_px, height_px=height_px)
        strip[:] = cv2.resize(stored, (width, len(strip)), None, 0, 0, cv2.INTER_AREA if ratio > 1 else cv2.INTER_CUBIC)
