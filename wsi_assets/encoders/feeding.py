"""Stream a slide's patches through one encoder or several, in memory that does not grow with the slide."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from wsi_assets.encoders.encoder import Encoder, Features
from wsi_assets.machine import map_ahead
from wsi_assets.slides.patches import Indices, PatchBag, View, in_strips, read_patches
from wsi_assets.slides.readers import Chunk, Order, feed_of, read_ahead
from wsi_assets.slides.slide import Pixels, Slide

_MOST_READERS = 32
_WORTH_PROCESSES = 512
_CHUNK_PATCHES, _CHUNKS_PER_CORE = 16, 32
Encoded = tuple[Indices, list[Features]]
"""Some patches' places in their bag, and their features by each encoder."""


class Source(NamedTuple):
    """A slide that another process can open, and the patches to read from it."""

    name: str
    """Equal only for equal pixels."""
    opener: Callable[[], Slide]
    bag: PatchBag


class Taker(NamedTuple):
    """An encoder, and the colours in which it sees one slide."""

    encoder: Encoder
    recolour: Callable[[Pixels], Pixels] | None = None

    @property
    def view(self) -> View:
        return View(self.encoder.blueprint.input_px, self.recolour, self.encoder.is_fast)

    def features_of(self, patches: Pixels) -> Features:
        size = self.encoder.batch_size
        return np.concatenate([self.encoder(patches[start : start + size]) for start in range(0, len(patches), size)])


def encode_patches(slide: Slide, bag: PatchBag, encoder: Encoder, *, cores: int) -> Generator[Features]:
    """Yield the bag's features in order, a few at a time. Close it before closing the slide."""
    takers = [Taker(encoder, slide.recolour)]
    chunks = _in_threads(slide, bag, _cut(np.arange(len(bag)), takers, cores), _views(takers), cores)
    with closing(_encoded(chunks, takers)) as encoded:
        yield from (features for _, (features,) in encoded)


def encode_slide(
    slide: Slide, source: Source, takers: Sequence[Taker], *, cores: int, then: Source | None = None
) -> Generator[Encoded]:
    """Read each patch once for all the encoders, and yield features in any order. Close it before closing the slide.

    The start of `then` is read while the end of this one is encoded.
    """
    readers = min(cores, _MOST_READERS)

    def order_of(one: Source) -> Order:
        return Order(*one, _cut(in_strips(one.bag), takers, cores), _views(takers))

    def start_next() -> None:
        is_fitted_to_this = any(taker.recolour for taker in takers)
        if then and len(then.bag) >= _WORTH_PROCESSES and not is_fitted_to_this:
            read_ahead(order_of(then), readers)

    order = order_of(source)
    # An image without levels may be held whole, and each process would hold it again.
    if cores > 1 and len(source.bag) >= _WORTH_PROCESSES and len(slide.downsamples) > 1:
        return _encoded(feed_of(order, readers).chunks(slide, start_next), takers)
    return _encoded(_in_threads(slide, order.bag, order.chunks, order.views, cores), takers)


def _views(takers: Sequence[Taker]) -> list[View]:
    """Return each once."""
    views = [taker.view for taker in takers]
    return [view for at, view in enumerate(views) if view not in views[:at]]


def _cut(places: Indices, takers: Sequence[Taker], cores: int) -> list[Indices]:
    """Cut into chunks of whole batches, so that a patch's batch depends neither on the cores nor on other encoders."""
    batch = int(np.lcm.reduce([taker.encoder.batch_size for taker in takers]))
    wanted = min(_CHUNK_PATCHES, len(places) // (_CHUNKS_PER_CORE * cores))  # A slow encoder's cores end together.
    size = batch * max(1, wanted // batch)
    return [places[start : start + size] for start in range(0, len(places), size)]


def _in_threads(
    slide: Slide, bag: PatchBag, chunks: Iterable[Indices], views: Sequence[View], cores: int
) -> Generator[Chunk]:
    def read(places: Indices) -> Chunk:
        return places, read_patches(slide, bag.select(places), views)

    return map_ahead(read, chunks, threads=min(cores, _MOST_READERS))


def _encoded(chunks: Generator[Chunk], takers: Sequence[Taker]) -> Generator[Encoded]:
    views = _views(takers)

    def encode(chunk: Chunk) -> Encoded:
        places, by_view = chunk
        return places, [taker.features_of(by_view[views.index(taker.view)]) for taker in takers]

    with closing(chunks):
        yield from map_ahead(encode, chunks, threads=min(taker.encoder.streams for taker in takers))
