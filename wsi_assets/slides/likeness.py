"""Tell whether two images show the same thing in the same place, from a few small windows of each."""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from statistics import median_low
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from wsi_assets.errors import UnusableSlideError
from wsi_assets.slides.slide import Box, Slide

ALIKE = 0.7
"""The least correlation of one picture with itself, once scanners have shrunk, sharpened and compressed it."""
_WINDOW_PX, _LEAST_WINDOW_PX, _SCOUT_PX = 48, 16, 128
_MAX_READ_PX = 2048
_MIN_CONTRAST = 4.0
_MAX_TINT, _MAX_FLAT_TINT = 24, 40
"""Between mean colours. A flat window may be unscanned and white in one image, and glass in the other."""
_SCOUTED_POINTS, _BLIND_POINTS = 64, 12

Point = tuple[float, float]


class Level(NamedTuple):
    """One level of `slide`, taken to be `downsample` times coarser than the finest image that is compared."""

    slide: Slide
    number: int
    downsample: float

    def window(self, centre: Point, side_px: int) -> NDArray[np.uint8]:
        stored = self.slide.downsamples[self.number]
        x, y = (round(round(at / self.downsample - side_px / 2) * stored) for at in centre)
        return self.slide.read(x, y, level=self.number, width_px=side_px, height_px=side_px)


class Landmarks:
    """Places within `bounds` that are likely to have detail. They are sought only as needed."""

    def __init__(self, coarsest: Level, bounds: Box, *, next_finer: Level | None = None) -> None:
        self.bounds = bounds
        self._found: list[Point] = []
        # The coarsest level may be the one that is wrong, so it is followed by places chosen without it.
        self._more = chain(
            _detailed(coarsest, bounds, _SCOUTED_POINTS),
            _detailed(next_finer, bounds, _SCOUTED_POINTS // 2) if next_finer else (),
            _spread(bounds, _BLIND_POINTS),
        )

    def __iter__(self) -> Iterator[Point]:
        yield from list(self._found)
        for point in self._more:
            self._found.append(point)
            yield point


def likeness(fine: Level, coarse: Level, landmarks: Landmarks, *, slack_px: int, windows: int) -> float | None:
    """Return the median correlation over `windows` places with detail, or None if that cannot be told.

    `coarse` may be off by `slack_px` of its own pixels. Other colours count as no correlation.
    """
    bounds, ratio = landmarks.bounds, coarse.downsample / fine.downsample
    side_px = int(min(_WINDOW_PX, min(bounds[2:]) / coarse.downsample - 2, _MAX_READ_PX / ratio))
    if side_px < _LEAST_WINDOW_PX:
        return None
    half, scores, flat_misses = (side_px / 2 + 1) * coarse.downsample, [], 0
    seen: list[Point] = []
    for x, y in landmarks:
        centre = (
            min(max(x, bounds.x + half), bounds.x + bounds.width - half),
            min(max(y, bounds.y + half), bounds.y + bounds.height - half),
        )
        if any(math.dist(centre, other) < half for other in seen):
            continue
        seen.append(centre)
        with suppress(UnusableSlideError):  # Damage is reported by whatever comes to need those pixels.
            shrunk = cv2.resize(fine.window(centre, round(side_px * ratio)), (side_px,) * 2, None, 0, 0, cv2.INTER_AREA)
            around = coarse.window(centre, side_px + 2 * slack_px)
            if _smooth_grey(shrunk).std() >= _MIN_CONTRAST:
                scores.append(_correlation(shrunk, around))
            else:
                flat_misses += _tint(shrunk, around[slack_px:, slack_px:][:side_px, :side_px]) > _MAX_FLAT_TINT
        if len(scores) == windows:
            break
    return median_low(scores) if scores else 0.0 if flat_misses >= windows else None


def _correlation(window: cv2.typing.MatLike, around: cv2.typing.MatLike) -> float:
    matches = cv2.matchTemplate(_smooth_grey(around), _smooth_grey(window), cv2.TM_CCOEFF_NORMED)
    _, best, _, (x, y) = cv2.minMaxLoc(matches)
    return best if _tint(window, around[y : y + len(window), x : x + len(window)]) <= _MAX_TINT else 0.0


def _smooth_grey(pixels: cv2.typing.MatLike) -> NDArray[np.float32]:
    return np.asarray(cv2.GaussianBlur(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), (0, 0), 1), np.float32)


def _tint(first: cv2.typing.MatLike, second: cv2.typing.MatLike) -> float:
    red, green, blue, _ = np.subtract(cv2.mean(first), cv2.mean(second))
    # Swapping red and blue hardly moves either in a purple stain.
    return float(max(abs(red), abs(green), abs(blue), 2 * abs(red - blue)))


def _spread(bounds: Box, count: int) -> list[Point]:
    """Scatter points evenly, those far from the origin first: a wrong scale shows most there."""
    steps = (0.75487767, 0.56984029)  # Of the plastic number, whose multiples fill a square most evenly.
    shares = [((0.6 + steps[0] * at) % 1, (0.6 + steps[1] * at) % 1) for at in range(count)]
    shares.sort(key=lambda share: min(share) < 0.35)
    return [(bounds.x + x * bounds.width, bounds.y + y * bounds.height) for x, y in shares]


def _detailed(level: Level, bounds: Box, count: int) -> Iterator[Point]:
    """Yield the darkest of the detailed spots near each point. The lighter ones are the edges of glass."""
    side_px = max(_LEAST_WINDOW_PX, min(_SCOUT_PX, round(max(bounds[2:]) / level.downsample / 5)))
    for x, y in _spread(bounds, count):
        with suppress(UnusableSlideError):
            grey = _smooth_grey(level.window((x, y), side_px))
            mean = cv2.blur(grey, (7, 7))
            darkness = np.where(cv2.blur(np.abs(grey - mean), (7, 7)) > 1, 255 - mean, 0)
            _, darkest, _, (column, row) = cv2.minMaxLoc(darkness)
            if darkest > np.ptp(grey) / 2 > 2 * _MIN_CONTRAST:
                yield x + (column - side_px / 2) * level.downsample, y + (row - side_px / 2) * level.downsample
