"""Read single patches from many slides, at random."""

import threading
from collections.abc import Callable, Sequence
from functools import lru_cache

from wsi_assets.errors import UnusableSlideError, WsiAssetsError
from wsi_assets.slides.patch_bag import PatchBag
from wsi_assets.slides.slide import Pixels, Slide

_OPEN_SLIDES = 32
_ATTEMPTS = 8


class PatchReader:
    """Keeps recent patches within a budget, so that a small cohort is decoded once."""

    def __init__(
        self, open_slide: Callable[[int], Slide], bags: Sequence[PatchBag], *, size_px: int, budget_bytes: int
    ) -> None:
        self.damaged: set[tuple[int, int]] = set()
        self._bags = bags
        self._size_px = size_px
        self._open = open_slide
        self._own = threading.local()
        self._cached = lru_cache(budget_bytes // (3 * size_px**2))(self._decode)

    def read(self, slide: int, patch: int) -> Pixels:
        """A damaged patch gives way to another of its slide, a few times at most."""
        patches = len(self._bags[slide])
        for attempt in range(_ATTEMPTS):
            other = (patch + attempt * max(1, patches // _ATTEMPTS)) % patches
            try:
                return self._cached(slide, other)
            except UnusableSlideError:
                self.damaged.add((slide, other))
                self._own.opened.cache_clear()  # After one error, an OpenSlide handle fails for good.
        raise DamagedSlideError(slide)

    def _decode(self, slide: int, patch: int) -> Pixels:
        if not hasattr(self._own, "opened"):  # Per thread, so that one's damaged handle is not another's.
            self._own.opened = lru_cache(_OPEN_SLIDES)(self._open)
        return self._bags[slide].read(self._own.opened(slide), patch, size_px=self._size_px)


class DamagedSlideError(WsiAssetsError):
    def __init__(self, slide: int) -> None:
        super().__init__(slide)
        self.slide = slide
