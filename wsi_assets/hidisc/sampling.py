"""Which patches make each batch, and reading them. A batch follows from its step alone, so training can resume."""

import math
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from wsi_assets.errors import UnusableSlideError, WsiAssetsError
from wsi_assets.grouping import grouped
from wsi_assets.recipes import HiDiscSettings
from wsi_assets.slides.patches import PatchBag
from wsi_assets.slides.slide import Pixels, Slide

_OPEN_SLIDES = 32
_ATTEMPTS = 8


class SlideEntry(NamedTuple):
    patient: str
    patches: int
    group: str | None = None
    """What to balance patients by."""


class Pick(NamedTuple):
    patient: int
    slide: int
    patch: int


class Sampler:
    def __init__(self, slides: Sequence[SlideEntry], settings: HiDiscSettings) -> None:
        self._slides = slides
        self._settings = settings
        by_patient = grouped((slide.patient, index) for index, slide in enumerate(slides))
        self._slides_of = list(by_patient.values())
        groups = grouped((slides[own[0]].group, patient) for patient, own in enumerate(self._slides_of))
        self._groups = list(groups.values())

    def batch(self, step: int) -> list[Pick]:
        """An epoch visits each patient once, and those of smaller groups again until the groups are even.

        A cohort too small to fill a batch is visited several times in it. Else all negatives of the patch variant
        would be other patients', and it would learn only to tell patients apart.
        """
        slides, patches, views = self._settings.shape
        largest = max(map(len, self._groups))
        patients_per_batch = max(2, self._settings.batch_images // (slides * patches * views))
        visits = largest * len(self._groups)
        batches = min(math.ceil(visits / patients_per_batch), max(1, visits // 2))
        repeats = max(1, patients_per_batch // visits)
        epoch, position = divmod(step, batches)
        shuffler = np.random.default_rng([self._settings.seed, 0, epoch])
        order = shuffler.permutation(
            [p for group in self._groups for p in np.resize(shuffler.permutation(group), largest)]
        )
        rng = np.random.default_rng([self._settings.seed, 1, step])
        picks: list[Pick] = []
        for patient in np.array_split(order, batches)[position].repeat(repeats).tolist():
            for slide in np.resize(rng.permutation(self._slides_of[patient]), slides).tolist():
                available = self._slides[slide].patches
                drawn = rng.choice(available, min(patches, available), replace=False)
                picks += [Pick(patient, slide, patch) for patch in np.resize(drawn, patches).tolist()]
        return picks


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
        raise DamagedSlideError(slide)

    def _decode(self, slide: int, patch: int) -> Pixels:
        if not hasattr(self._own, "opened"):  # Per thread, so that one's damaged handle is not another's.
            self._own.opened = lru_cache(_OPEN_SLIDES)(self._open)
        return self._bags[slide].read(self._own.opened(slide), patch, size_px=self._size_px)


class DamagedSlideError(WsiAssetsError):
    def __init__(self, slide: int) -> None:
        super().__init__(slide)
        self.slide = slide
