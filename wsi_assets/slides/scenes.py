"""Of the several images in one file or folder, tell the scenes from labels and copies, and lay them side by side."""

import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from wsi_assets.doubts import Doubt
from wsi_assets.errors import UnusableSlideError, agreeing, some_of
from wsi_assets.slides.colour import profile_doubts, to_srgb
from wsi_assets.slides.levels import Landmarks, Level, likeness, true_levels
from wsi_assets.slides.resolution import believable_mpp
from wsi_assets.slides.slide import Box, Pixels, Slide, StoredPyramid, decoding

_ASSOCIATED = re.compile(r"(?<![a-z])(label|macro|overview|thumbnail|preview|mask)([ _]?image)?\W*$", re.IGNORECASE)
_MAX_SCALE_RATIO = 2.5
_SAME_SCALE = 0.01
_LEAST_UNSCALED_SHARE = 0.25
_SAME_PICTURE = 0.85


class SubImage(NamedTuple):
    """One of the images in a file or folder."""

    name: str
    size: int
    """In pixels or bytes: it only ranks them."""
    open: Callable[[], StoredPyramid]


def choose_scenes(images: Sequence[SubImage], *, may_be_planes: bool = False) -> list[StoredPyramid]:
    """Return the scenes in their stored order, with a doubt about any other image that is not named as a label is.

    `may_be_planes` is for a format that cannot tell another focal plane from another scene.
    """
    wanted = [image for image in images if not _ASSOCIATED.search(image.name)] or list(images)
    order = sorted(range(len(wanted)), key=lambda at: -wanted[at].size)
    main = wanted[order[0]].open()
    scenes, largest = {order[0]: main}, wanted[order[0]].size
    left_out = [f"{image.name} (By its name it is no scene)" for image in images if image.size > largest]
    planes: dict[int, list[tuple[str, StoredPyramid]]] = {}
    for at in order[1:]:
        try:
            with decoding():
                other = wanted[at].open()
        except UnusableSlideError as error:
            left_out.append(f"{wanted[at].name} ({error.reason.partition('. ')[0].rstrip('.')})")
            continue
        original = next((place for place, scene in scenes.items() if _is_copy(other, scene)), None)
        if original is not None and other.bounds.width < scenes[original].bounds.width:
            continue  # Only a level of that one's pyramid.
        if original is not None and may_be_planes:
            planes.setdefault(original, [(wanted[original].name, scenes[original])]).append((wanted[at].name, other))
        elif fault := _why_no_scene(other, main):
            left_out.append(f"{wanted[at].name} ({fault})")
        else:
            scenes[at] = other
    for at, stack in planes.items():  # Of only two, the second is as likely to be a copy that was worked on.
        _, scenes[at] = stack.pop(len(stack) // 2 if len(stack) > 2 else 0)
        left_out += [f"{name} (It shows the same area as another)" for name, _ in stack]
    main = scenes[order[0]]
    if left_out:
        these_are = agreeing(len(left_out), "this is", "these are")
        main.doubts[Doubt.IMAGES_LEFT_OUT] = f"Of its {len(images)} images, {these_are} left out: {some_of(left_out)}."
    if len(scenes) > 1:
        main.doubts[Doubt.SEVERAL_SCENES] = (
            f"Its {len(scenes)} scenes are laid side by side as one bag, and coordinates refer to that row."
        )
    return [scenes[at] for at in sorted(scenes)]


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
    own = scene.level_for(copy.downsample)
    original = Level(scene, own, scene.downsamples[own])
    score = likeness(original, copy, Landmarks(copy, scene.bounds), slack_px=3, windows=3)
    is_coarser = believable_mpp(image.scale) != believable_mpp(scene.scale)
    return is_coarser if score is None else score >= _SAME_PICTURE


class Scene(Slide):
    """One stored image, read at its true levels. With `colour_profile`, it is converted to sRGB."""

    def __init__(self, stored: StoredPyramid, *, colour_profile: bool) -> None:
        self._levels = true_levels(stored)
        super().__init__(stored.bounds, [level.downsample for level in self._levels], stored.scale)
        self._profile = bytes(stored.icc_profile or b"") if colour_profile else None
        self.read_otherwise = stored.read_otherwise
        self.doubts = stored.doubts | (profile_doubts(self._profile) if colour_profile else {})

    def read(self, x: int, y: int, *, level: int, width_px: int, height_px: int) -> Pixels:
        stored, number, downsample = self._levels[level]
        skew = stored.downsamples[number] / downsample
        region = stored.read(round(x * skew), round(y * skew), level=number, width_px=width_px, height_px=height_px)
        if skew != 1:  # Padding may be black.
            region[max(0, math.ceil((self.bounds.y + self.bounds.height - y) / downsample)) :] = 255
            region[:, max(0, math.ceil((self.bounds.x + self.bounds.width - x) / downsample)) :] = 255
        return to_srgb(region, self._profile)


class SideBySide(Slide):
    """Scenes in one row, at the resolution and with the levels of the largest."""

    def __init__(self, scenes: Sequence[Slide]) -> None:
        main = max(scenes, key=lambda scene: math.prod(scene.bounds[2:]))
        self._scenes = [(scene, _zoom(scene, main)) for scene in scenes]
        fields, x = [], 0
        for scene, zoom in self._scenes:
            width, height = (round(side / zoom) for side in scene.bounds[2:])
            fields.append(Box(x, 0, width, height))
            x += width + width // 2  # The gap keeps a patch at the edge off the next field.
        bounds = Box(0, 0, fields[-1].x + fields[-1].width, max(field.height for field in fields))
        super().__init__(bounds, main.downsamples, main.scale, fields)
        for scene in scenes:
            self.doubts |= scene.doubts
            self.read_otherwise |= scene.read_otherwise

    def read(self, x: int, y: int, *, level: int, width_px: int, height_px: int) -> Pixels:
        region, downsample = np.full((height_px, width_px, 3), 255, np.uint8), self.downsamples[level]
        for (scene, zoom), field in zip(self._scenes, self.fields, strict=True):
            left, right = (round((edge - x) / downsample) for edge in (field.x, field.x + field.width))
            top, bottom = (round((edge - y) / downsample) for edge in (0, field.height))
            left, top = max(left, 0), max(top, 0)
            seen = region[top : max(bottom, 0), left : max(right, 0)]
            if seen.size:
                own_x = scene.bounds.x + max(0, round((x + left * downsample - field.x) * zoom))
                own_y = scene.bounds.y + max(0, round((y + top * downsample) * zoom))
                _fill(seen, scene, own_x, own_y, downsample * zoom)
        return region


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
