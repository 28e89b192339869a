"""What every way of running an encoder offers, and streaming a slide's patches through one."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from wsi_assets.encoders.catalog import Blueprint
from wsi_assets.slides.patches import PatchBag
from wsi_assets.slides.slide import Pixels, Slide

Features = NDArray[np.float32]
REGION_PX = 1024
"""The side of what an encoder takes when it gives feature maps."""
OVERFLOW = "overflow"
"""The one kind of doubt that is of some patches, and not of the encoder."""
_In = TypeVar("_In")
_Out = TypeVar("_Out")
_MAX_READERS = 16


class Encoder(Protocol):
    blueprint: Blueprint
    runtime: str
    """The library, the device and, as its last word, the number type that it computes in."""
    doubts: dict[str, str]
    """Why it runs otherwise than it was asked to: a warning for each kind."""
    batch_size: int
    streams: int
    """How many threads may call it at once."""

    def __call__(self, pixels: Pixels) -> Features:
        """Encode up to `batch_size` RGB patches, shaped [n, input_px, input_px, 3]."""


def arithmetic_of(runtime: str) -> str:
    return runtime.split()[-1]


def centred_cosine(features: Features, exact: Features) -> float:
    """All patches share most of their feature, so a raw cosine would hide damage."""
    ours, theirs = features - exact.mean(axis=0), exact - exact.mean(axis=0)
    return float(np.mean(np.vecdot(ours, theirs) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)))


def encode_patches(slide: Slide, bag: PatchBag, encoder: Encoder, *, cores: int) -> Generator[Features]:
    """Yield the bag's features in order, a batch at a time. Close it before closing the slide."""

    def read_batch(start: int) -> Pixels:
        indices = range(start, min(start + encoder.batch_size, len(bag)))
        return np.stack([bag.read(slide, index, size_px=encoder.blueprint.input_px) for index in indices])

    starts = range(0, len(bag), encoder.batch_size)
    with closing(_map_ahead(read_batch, starts, threads=min(cores, _MAX_READERS))) as batches:
        yield from _map_ahead(encoder, batches, threads=encoder.streams)


def _map_ahead(function: Callable[[_In], _Out], items: Iterable[_In], *, threads: int) -> Generator[_Out]:
    # Executor.map would submit every item at once, and so hold a whole slide's pixels.
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[_Out]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
