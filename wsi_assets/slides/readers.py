"""Read a large slide in processes of their own, which share no interpreter lock with each other or with the encoder.

They are plain subprocesses, since a Dask worker may not start those of `multiprocessing`, whose pools would also pickle
each pixel under the encoder's lock.
"""

import atexit
import os
import pickle
import signal
import socket
import subprocess
import sys
import uuid
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import NamedTuple

import cv2

from wsi_assets.slides.patches import Indices, PatchBag, View, empty_patches, read_patches
from wsi_assets.slides.slide import Pixels, Slide

Chunk = tuple[Indices, list[Pixels]]
"""Some patches' places in their bag, and their pixels in each view."""
_AHEAD = 2
_READ, _FAILED = b"+", b"-"
_READERS: list["_Reader"] = []
"""They last from one slide to the next, since each takes half a second to start."""
_STARTED: list["Feed"] = []


class Order(NamedTuple):
    """What to read of one slide."""

    name: str
    """Equal only for equal pixels."""
    opener: Callable[[], Slide]
    bag: PatchBag
    chunks: Sequence[Indices]
    views: Sequence[View]

    def identity(self) -> object:
        return self.name, self.views, self.bag.coords.tobytes(), [chunk.tobytes() for chunk in self.chunks]


class _Reader:
    """A process, and the thread that waits for it. It ends when its socket closes, and so never outlives us."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
        with theirs:
            command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
            self.process = subprocess.Popen(command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, env=environment)
        self._thread = ThreadPoolExecutor(1)

    def read(self, order: Order) -> Future[list[Pixels] | None]:
        """Read its whole bag. The answer is None after any fault, or a crash."""
        return self._thread.submit(self._exchange, order)

    def close_slide(self, name: str) -> None:
        self._thread.submit(self._socket.sendall, pickle.dumps(name))

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self._thread.shutdown(cancel_futures=True)
        self._socket.close()

    def _exchange(self, order: Order) -> list[Pixels] | None:
        with suppress(ConnectionError):
            self._socket.sendall(pickle.dumps(order))
            if self._socket.recv(1) == _READ:
                by_view = empty_patches(len(order.bag), order.views)
                for room in (patches.data.cast("B") for patches in by_view):
                    while room:
                        if not (count := self._socket.recv_into(room, 0, socket.MSG_WAITALL)):
                            return None
                        room = room[count:]
                return by_view
        return None


class Feed:
    """An order's chunks, which are read from the moment that it is made.

    Each reader keeps to a stretch of them, since neighbours share tiles. One that runs out takes half of the longest.
    """

    def __init__(self, order: Order, readers: int) -> None:
        self.order, self._id = order, uuid.uuid4().hex
        count = min(readers, len(order.chunks))
        _READERS[:] = [reader for reader in _READERS if reader.process.poll() is None]
        _READERS.extend(_Reader() for _ in range(count - len(_READERS)))
        self._stretches = {reader: deque[Indices]() for reader in _READERS[:count]}
        self._pending: dict[Future[list[Pixels] | None], tuple[_Reader, Indices]] = {}
        next(iter(self._stretches.values())).extend(order.chunks)
        for reader in [*self._stretches] * _AHEAD:
            self._ask(reader)

    def chunks(self, slide: Slide, then: Callable[[], object]) -> Generator[Chunk]:
        """Yield them as they come, and call `then` as soon as a reader has nothing left to do.

        What a reader fails at is read from `slide`, here. So an error or a crash is met just as if there were none.
        """
        bag, views, is_ending = self.order.bag, self.order.views, False
        try:
            while self._pending:
                for future in wait(self._pending, return_when=FIRST_COMPLETED).done:
                    reader, places = self._pending.pop(future)
                    if not self._ask(reader) and not is_ending:
                        is_ending = True
                        then()
                    yield places, future.result() or read_patches(slide, bag.select(places), views)
        finally:
            self.close()

    def close(self) -> None:
        for reader in self._stretches.keys() & _READERS:
            reader.close_slide(self._id)

    def _ask(self, reader: _Reader) -> bool:
        if not (own := self._stretches[reader]):
            longest = max(self._stretches.values(), key=len)
            own.extendleft([longest.pop() for _ in range((len(longest) + 1) // 2)])
        if not own:
            return False
        places = own.popleft()
        part = self.order._replace(name=self._id, bag=self.order.bag.select(places), chunks=())
        self._pending[reader.read(part)] = reader, places
        return True


def feed_of(order: Order, readers: int) -> Feed:
    """Return the feed that `read_ahead` started, if that is of the same order, or else a new one."""
    if not _STARTED or _STARTED[0].order.identity() != order.identity():
        read_ahead(order, readers)
    return _STARTED.pop()


def read_ahead(order: Order, readers: int) -> None:
    if _STARTED:
        _STARTED.pop().close()
    _STARTED.append(Feed(order, readers))


@atexit.register
def stop_readers() -> None:
    _STARTED.clear()
    while _READERS:
        _READERS.pop().stop()


def serve() -> None:
    """Be a reader: answer each order with pixels, and close its slide when sent its name."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    cv2.setNumThreads(1)
    slides: dict[str, Slide] = {}
    with socket.socket(fileno=sys.stdin.fileno()) as parent, suppress(EOFError, ConnectionError):
        while True:
            match pickle.load(sys.stdin.buffer):
                case Order() as order:
                    for part in _answer(order, slides):
                        parent.sendall(part)
                case name if name in slides:
                    slides.pop(name).close()


def _answer(order: Order, slides: dict[str, Slide]) -> list[bytes | memoryview]:
    try:
        if order.name not in slides:
            slides[order.name] = order.opener()
        return [_READ, *(patches.data for patches in read_patches(slides[order.name], order.bag, order.views))]
    except Exception:  # The parent reads it again, and raises what that gives.
        return [_FAILED]
