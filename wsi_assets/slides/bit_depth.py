"""How many of its 16 bits an image uses. Cameras store 12 or 14 without saying so, which would read as black."""

from itertools import product
from typing import Any

import numpy as np

_CAMERA_BITS = (8, 10, 12, 14)
_WHITE = 2**16 - 1
_WINDOW_PX, _WINDOWS_ACROSS, _WHOLE_PX = 256, 5, 4_000_000


def used_bits(level: Any, axes: str) -> int:
    """Judge by the brightest values of a coarse level, which in brightfield are glass."""
    sizes = dict(zip(axes, level.shape, strict=True))
    is_whole = sizes["X"] * sizes["Y"] <= _WHOLE_PX or level.chunks[axes.index("Y")] >= sizes["Y"]
    windows = product(*([slice(None)] if is_whole else _spans(sizes[axis]) for axis in "YX"))
    samples = []
    for rows, columns in windows:
        spans = {"Y": rows, "X": columns, "S": slice(3), "C": slice(3)}
        stored = level[tuple(spans.get(axis, sizes[axis] // 2) for axis in axes)].ravel()
        samples.append(stored[:: 1 + len(stored) // _WHOLE_PX * 3])
    values = np.concatenate(samples)
    if not (values := values[(values > 0) & (values < _WHITE)]).size:  # The rest is what was not scanned.
        return 16
    typical, brightest = np.percentile(values, [50, 99.9])
    bits = next((bits for bits in _CAMERA_BITS if brightest < 2**bits), 16)
    return bits if typical >= 2**bits / 8 else 16  # A dark ground is not brightfield at any depth.


def _spans(size: int) -> list[slice]:
    starts = np.linspace(0, max(0, size - _WINDOW_PX), _WINDOWS_ACROSS).astype(int).tolist()
    return [slice(start, start + _WINDOW_PX) for start in starts]
