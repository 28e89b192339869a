"""How alike slides are by their features, and which of them are one slide that was scanned or exported twice.

A slide's mean feature only nominates a pair: a new JPEG moves it as far as another field of the same tumour does. What
settles it is that each patch has a closer match in the other slide than in its own.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from wsi_assets.grouping import grouped

Rows = NDArray[np.float32]
Indices = NDArray[np.intp]
Pair = tuple[int, int]

_WIDTH, _SAMPLE = 256, 32
_NEIGHBOURS, _NOMINATED = 8, 4
_LEAF, _TREES = 512, 8
_FEWEST = 4
"""Of slides, patches or features. Fewer say nothing."""
_MOST_RATIO, _BY_CHANCE, _ROUNDING = 0.2, 0.001, 0.001
_FARTHEST = 8
"""In spreads of a feature. One wild bag must not set everyone's axes."""


class Sketch(NamedTuple):
    """What is kept of a bag while its cohort is searched."""

    mean: Rows
    spread: Rows
    sample: Rows
    """Evenly spaced patches, less the mean. That takes away most of what a scanner adds."""
    patches: int

    @classmethod
    def of(cls, bag: Rows) -> Self:
        mean = bag.mean(axis=0)
        spread = np.sqrt(np.maximum(np.einsum("ij,ij->j", bag, bag) / len(bag) - mean**2, 0))  # `std` copies the bag.
        return cls(narrowed(mean), narrowed(spread), narrowed(bag[_sampled(len(bag))] - mean), len(bag))


def placed(vectors: Rows) -> Rows:
    """Return one point for each slide, in which no few directions, such as those of stain, outweigh the rest."""
    rows = _standardised(vectors)
    return rows @ _whitening(rows, min(16, len(rows) // 4))


def unit(rows: Rows) -> Rows:
    return np.asarray(rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), np.finfo(np.float32).tiny))


def nearest(points: Rows) -> tuple[Indices, Rows]:
    """Return each point's neighbours and their distances, the nearest first, in a time that grows as n log n.

    A large cohort is cut into small parts several times over, and points are compared only within a part.
    """
    count, rng = min(_NEIGHBOURS, len(points) - 1), np.random.default_rng(0)
    trees = 1 if len(points) <= _LEAF else _TREES
    found = np.zeros((len(points), trees, count), np.intp)
    squares = np.zeros(found.shape, np.float32)
    for tree in range(trees):
        for part in _parts(points, np.arange(len(points)), rng):
            own = points[part].astype(float)  # In float32, the distance between two copies is lost in rounding.
            lengths = np.square(own).sum(axis=1)
            between = lengths[:, None] + lengths - 2 * own @ own.T
            np.fill_diagonal(between, np.inf)
            best = between.argpartition(count, axis=1)[:, :count]
            found[part, tree], squares[part, tree] = part[best], np.take_along_axis(between, best, axis=1)
    others, distances = _sorted_by(found.reshape(len(points), -1), np.sqrt(squares.clip(0)).reshape(len(points), -1))
    distances[:, 1:][others[:, 1:] == others[:, :-1]] = np.inf  # Another tree found it too.
    distances, others = _sorted_by(distances, others)
    return others[:, :count], distances[:, :count]


def look_alikes(sketches: Sequence[Sketch], read: Callable[[int], Rows]) -> dict[Pair, float]:
    """Return the pairs that are one slide, each with its similarity. `read` gives a bag, at most once."""
    means = np.array([one.mean for one in sketches])
    if min(means.shape) < _FEWEST:
        return {}
    points = unit(placed(means))
    by_mean, distances = nearest(points)
    by_spread, _ = nearest(unit(placed(np.array([one.spread for one in sketches]))))
    nominated = {pair for others in (by_mean, by_spread) for pair in _pairs(others[:, :_NOMINATED])}
    found = {*_all_but_equal(by_mean, distances), *_matching(sketches, nominated, read)}
    return {(one, other): float(points[one] @ points[other]) for one, other in sorted(found)}


def mapped(means: Rows) -> tuple[Rows, NDArray[np.bool_]]:
    """Return each slide's first two principal components, and whether it lies far from all others."""
    rows = _standardised(means)
    rows -= rows.mean(axis=0)
    axes = np.linalg.eigh(rows.T @ rows)[1][:, ::-1][:, :2]
    places = np.pad(rows @ axes, ((0, 0), (0, 2 - axes.shape[1])))
    if len(means) <= _NEIGHBOURS:
        return places, np.zeros(len(means), bool)
    isolation = nearest(placed(means))[1].mean(axis=1)
    low, high = np.quantile(isolation, [0.25, 0.75])
    return places, isolation > high + 1.5 * (high - low)  # Tukey's fence.


def _all_but_equal(others: Indices, distances: Rows) -> Iterator[Pair]:
    """Yield the pairs whose means are closer than chance allows. That is all there is to go by in a bag of one row."""
    reach, halfway = distances[:, -1], distances[:, (distances.shape[1] - 1) // 2]
    is_apart = halfway > _ROUNDING
    # Neighbours grow in number as the distance to the power of the cloud's dimension. In few, close pairs are common.
    inverse_dimension = np.log2(reach[is_apart] / halfway[is_apart]).mean() if is_apart.any() else 1
    ratio = min(_MOST_RATIO, (_BY_CHANCE / others.size) ** inverse_dimension)
    third = np.where(distances[:, 2] > _ROUNDING, distances[:, 2], 0)
    yield from _pairs(others, distances < ratio * np.minimum(third[:, None], third[others]))


def _matching(sketches: Sequence[Sketch], nominated: set[Pair], read: Callable[[int], Rows]) -> list[Pair]:
    """Return the pairs in which each slide's patches match the other's better than they match their own neighbours."""
    pairs = [pair for pair in nominated if min(sketches[at].patches for at in pair) >= _FEWEST]
    if not pairs:
        return []
    askers = grouped(way for pair in pairs for way in (pair, pair[::-1]))
    pooled = unit(np.concatenate([sketches[at].sample for at in sorted(askers)[:: 1 + len(askers) // 1000]]))
    whitening = _whitening(pooled, min(64, len(pooled) // 8))
    samples = {at: unit(sketches[at].sample @ whitening) for at in askers}
    width = _effective_width(unit(pooled @ whitening))
    misfit: dict[Pair, float] = {}
    for at in sorted(askers):
        is_whole = sketches[at].patches <= _SAMPLE  # Its sample is then all of it, and it need not be read again.
        patches = samples[at] if is_whole else unit((narrowed(read(at)) - sketches[at].mean) @ whitening)
        own = samples[at] @ patches.T
        own[np.arange(len(own)), _sampled(len(patches))] = 0
        misfit[at, at] = 1 - own.max(axis=1).mean() + _ROUNDING
        misfit |= {(other, at): 1 - (samples[other] @ patches.T).max(axis=1).mean() + _ROUNDING for other in askers[at]}
    return [
        (one, other)
        for one, other in pairs
        if 1 - max(misfit[one, other] / misfit[one, one], misfit[other, one] / misfit[other, other])
        > _least_gain(min(len(samples[one]), len(samples[other])), width)
    ]


def _effective_width(rows: Rows) -> float:
    """Return in how many directions the rows vary. A poor encoder's differ in little but their share of glass."""
    scatter = (rows.T @ rows).astype(float)
    return float(np.trace(scatter) ** 2 / np.square(scatter).sum()) if scatter.any() else 1


def _least_gain(patches: int, width: float) -> float:
    """Few patches, or few features, match by chance. This lies above what unrelated real and random bags gave."""
    return float(0.1 + 1.2 / patches + 12 / (width * patches**0.5))


def _pairs(others: Indices, chosen: NDArray[np.bool_] | bool = True) -> Iterator[Pair]:
    for at, rank in np.argwhere(np.broadcast_to(chosen, others.shape)).tolist():
        other = int(others[at, rank])
        yield min(at, other), max(at, other)


def _parts(points: Rows, members: Indices, rng: np.random.Generator) -> Iterator[Indices]:
    """Halve the members along the line between two of them, until the parts are small."""
    if len(members) <= _LEAF:
        yield members
        return
    one, other = points[rng.choice(members, 2, replace=False)]
    for half in np.array_split(members[np.argsort(points[members] @ (one - other), kind="stable")], 2):
        yield from _parts(points, half, rng)


def _sorted_by(keys: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    order = keys.argsort(axis=1, kind="stable")
    return np.take_along_axis(keys, order, axis=1), np.take_along_axis(values, order, axis=1)


def _standardised(vectors: Rows) -> Rows:
    rows = vectors - np.median(vectors, axis=0)
    spread = np.quantile(np.abs(rows), 0.68, axis=0)
    spread += 0.1 * spread.mean() or 1
    return np.asarray((rows / spread).clip(-_FARTHEST, _FARTHEST), np.float32)


def _whitening(rows: Rows, most_axes: int) -> Rows:
    """Return the map that shrinks the widest axes to the size of the next. The others are too noisy to stretch."""
    variances, axes = np.linalg.eigh((rows.T @ rows).astype(float))
    floor = max(variances[-1 - min(most_axes, len(variances) // 4)], 1e-4 * variances[-1]) or 1
    return np.asarray(axes * np.sqrt(floor / np.maximum(variances, floor)), np.float32)


def _sampled(patches: int) -> Indices:
    return np.linspace(0, patches - 1, min(patches, _SAMPLE)).astype(np.intp)


def narrowed(rows: np.ndarray) -> np.ndarray:
    """Make wide features small enough to keep for every slide. Stored maps and scores depend on how."""
    return rows @ _projection(rows.shape[-1]) if rows.shape[-1] > _WIDTH else rows


@cache
def _projection(width: int) -> Rows:
    """A random one keeps angles, and is the same for every cohort. NumPy keeps `RandomState`'s numbers for good."""
    return np.asarray(np.random.RandomState(0).standard_normal((width, _WIDTH)) / np.sqrt(width), np.float32)
