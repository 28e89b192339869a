"""Check a pyramid's levels against level 0, correct a downsample that padding has skewed, and leave out the rest.

Tissue is found on a coarse level and cut from a fine one, so a level that lies gives patches of glass.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, tee
from statistics import median_low
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from wsi_assets.doubts import Doubt
from wsi_assets.errors import UnusableSlideError
from wsi_assets.slides.resolution import two_resolutions
from wsi_assets.slides.slide import Box, Pixels, Slide, StoredPyramid

_ALIKE = 0.7
"""The least correlation of one picture with itself, once scanners have shrunk, sharpened and compressed it."""
_WINDOW_PX, _LEAST_WINDOW_PX, _SCOUT_PX = 48, 16, 128
_MAX_READ_PX = 2048
_MIN_CONTRAST = 4.0
_MAX_TINT, _MAX_FLAT_TINT = 24, 40
"""Between mean colours. A flat window may be unscanned and white in one image, and glass in the other."""
_SCOUTED_POINTS, _BLIND_POINTS = 64, 12
Point = tuple[float, float]
_ROUNDING_PX = 2
_MAX_PADDING_PX = 2048
_TILE_MULTIPLE = 4
_MAX_CANDIDATES = 6
_WINDOWS = 3
_LEAST_STEP = 1.2
_CLEARLY_BETTER = 0.03
_SURELY_ALIKE = 0.85
"""For a downsample that nothing in the file states: of several tries, one may fit by chance."""


class Level(NamedTuple):
    """One level of `slide`, taken to be `downsample` times coarser than the finest image that is compared."""

    slide: Slide
    number: int
    downsample: float

    def window(self, centre: Point, side_px: int) -> Pixels:
        stored = self.slide.downsamples[self.number]
        x, y = (round(round(at / self.downsample - side_px / 2) * stored) for at in centre)
        return self.slide.read(x, y, level=self.number, width_px=side_px, height_px=side_px)


class Landmarks:
    """Places within `bounds` that are likely to have detail. They are sought only as needed."""

    def __init__(self, coarsest: Level, bounds: Box, *, next_finer: Level | None = None) -> None:
        # The coarsest level may be the one that is wrong, so it is followed by places chosen without it.
        self._points: Iterator[Point] = chain(
            _detailed(coarsest, bounds, _SCOUTED_POINTS),
            _detailed(next_finer, bounds, _SCOUTED_POINTS // 2) if next_finer else (),
            _spread(bounds, _BLIND_POINTS),
        )

    def __iter__(self) -> Iterator[Point]:
        self._points, again = tee(self._points)
        return again


def likeness(fine: Level, coarse: Level, landmarks: Landmarks, *, slack_px: int, windows: int) -> float | None:
    """Return the median correlation over `windows` places with detail, or None if that cannot be told.

    `coarse` may be off by `slack_px` of its own pixels. Other colours count as no correlation.
    """
    bounds, ratio = fine.slide.bounds, coarse.downsample / fine.downsample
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


def true_levels(slide: StoredPyramid) -> list[Level]:
    """Return the levels that can be read, and add what was corrected or left out to the slide's doubts."""
    stored = slide.downsamples
    last = len(stored) - 1
    coarsest = stored[last] if _is_even(slide, last) else slide.stated_downsamples.get(last, stored[last])
    next_finer = Level(slide, last - 1, stored[last - 1]) if last else None
    landmarks = Landmarks(Level(slide, last, coarsest), slide.bounds, next_finer=next_finer)
    kept = [Level(slide, 0, 1.0)]
    for number in range(1, len(stored)):
        if downsample := _true_downsample(slide, number, kept[-1], landmarks):
            kept.append(Level(slide, number, downsample))
    slide.doubts |= _resolution_doubts(slide, kept) | _level_doubts(slide, kept)
    return kept


def _level_doubts(slide: StoredPyramid, levels: list[Level]) -> dict[str, str]:
    stored, stated = slide.downsamples, slide.stated_downsamples
    doubts: dict[str, str] = {}
    if changes := [f"{own:g} for {stored[at]:.4g}" for _, at, own in levels[1:] if own != stored[at]]:
        doubts[Doubt.LEVELS_CORRECTED] = (
            f"Its levels are padded or cropped, so their sizes give wrong downsamples. Taken: {', '.join(changes)}."
        )
    if dropped := sorted(set(range(len(stored))) - {level.number for level in levels}):
        doubts[Doubt.LEVELS_IGNORED] = (
            f"Level {' and level '.join(map(str, dropped))} of its pyramid did not match level 0. "
            "Finer levels are read instead, which is slower. If it shows another scene, that is left out."
        )
    if scenes := [at for at in dropped if stated.get(at, stored[at]) < _LEAST_STEP or not _is_even(slide, at)]:
        sizes = ", ".join("{} x {}".format(*slide.level_sizes[at]) for at in scenes)
        doubts[Doubt.SCENE_LEFT_OUT] = (
            f"What it stores as a level ({sizes} px) seems to be another image, and any tissue in that is left "
            "out. Export each scene as a file or a series of its own."
        )
    return doubts


def _resolution_doubts(slide: StoredPyramid, levels: list[Level]) -> dict[str, str]:
    """Compare level 0's resolution with what the other levels' own imply for it."""
    stated = slide.stated_downsamples
    # Some converters give every level that of level 0.
    if not slide.states_each_spacing or not slide.stated_mpp or set(stated.values()) <= {1}:
        return {}
    for _, number, downsample in levels[1:]:
        # The size of a tiny level is rounded by more than the tolerance.
        if stated.get(number, 0) > 0 and _misfit_px(slide, number, stated[number]) > _ROUNDING_PX:
            implied = (f"level {number}, scaled to level 0", slide.stated_mpp * stated[number] / downsample)
            if doubts := two_resolutions(("level 0", slide.stated_mpp), implied):
                return doubts
    return {}


def _true_downsample(slide: StoredPyramid, number: int, finer: Level, landmarks: Landmarks) -> float | None:
    stored = slide.downsamples[number]
    # A thin slide's sizes round to different ratios, and OpenSlide takes their mean.
    is_even = _is_even(slide, number)
    drift_px = _misfit_px(slide, number, stored) if is_even else 0
    if finer.downsample == slide.downsamples[finer.number] and _is_even(slide, finer.number):
        drift_px += _misfit_px(slide, finer.number, finer.downsample) * finer.downsample / stored

    def score(downsample: float, windows: int = _WINDOWS) -> float | None:
        level = Level(slide, number, downsample)
        return likeness(finer, level, landmarks, slack_px=_ROUNDING_PX + 1 + math.ceil(drift_px), windows=windows)

    may_be_padded = any(size % _TILE_MULTIPLE == 0 for size in slide.level_sizes[number])
    is_whole = _misfit_px(slide, number, max(1, round(stored))) <= _ROUNDING_PX
    if is_whole or (is_even and not may_be_padded):
        first = score(stored, 2)
        if first is None or first >= _ALIKE:
            return stored
    stated = slide.stated_downsamples.get(number)
    others = [
        other
        for other in _candidates(slide, number, finer.downsample, stated)
        if other != stored and _misfit_px(slide, number, other) > _ROUNDING_PX
    ]
    # Where the pixels cannot tell two apart, the earlier one stands.
    best, best_score = None, None
    for downsample in [stored, *others] if is_even else [*others, stored]:
        found = score(downsample)
        if found is not None and (best_score is None or found > best_score + _CLEARLY_BETTER):
            best, best_score = downsample, found
        if found and found > 1 - _CLEARLY_BETTER:
            break
    if best_score is None:
        return stated if stated in others else stored if is_even else None
    return best if best_score >= (_ALIKE if best in (stored, stated) else _SURELY_ALIKE) else None


def _candidates(slide: StoredPyramid, number: int, finer: float, stated: float | None) -> list[float]:
    """Return what the file states, and the usual downsamples that would fill the level but for its padding."""
    usual = {2.0**power for power in range(1, 13)} | {float(round(finer) * step) for step in (2, 3, 4)}
    near = [one for one in usual if one > finer and _misfit_px(slide, number, one) <= _MAX_PADDING_PX]
    near.sort(key=lambda one: (_misfit_px(slide, number, one), one))
    return list(dict.fromkeys([stated, *near] if stated and stated > finer else near))[:_MAX_CANDIDATES]


def _misfit_px(slide: StoredPyramid, number: int, downsample: float) -> float:
    sizes = zip(slide.level_sizes[0], slide.level_sizes[number], strict=True)
    return max(abs(full / downsample - own) for full, own in sizes)


def _is_even(slide: StoredPyramid, number: int) -> bool:
    """Tell whether one downsample explains both the width and the height."""
    full, own = max(zip(slide.level_sizes[0], slide.level_sizes[number], strict=True))
    return _misfit_px(slide, number, full / own) <= _ROUNDING_PX
