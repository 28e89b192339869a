"""Stream a slide's patches through an encoder, reading ahead of it in bounded memory."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import TypeVar

import numpy as np

from wsi_assets.encoders.encoder import Encoder, Features
from wsi_assets.slides.patch_bag import PatchBag
from wsi_assets.slides.slide import Pixels, Slide

_In = TypeVar("_In")
_Out = TypeVar("_Out")
_MAX_READERS = 16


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
