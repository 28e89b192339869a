"""Draw, read and train on batches of patches. A batch follows from its step alone, so training can resume."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from wsi_assets.drafts import replacing
from wsi_assets.encoders.network import PatchNetwork
from wsi_assets.errors import UnusableSlideError, WsiAssetsError
from wsi_assets.grouping import grouped
from wsi_assets.hidisc.augmentation import augment
from wsi_assets.machine import CPU, has_bfloat16
from wsi_assets.recipes import HiDiscSettings
from wsi_assets.slides.patches import PatchBag
from wsi_assets.slides.slide import Pixels, Slide

_PROJECTED_WIDTH = 128
_WARM_UP_SHARE = 0.1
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


def level_losses(embeddings: torch.Tensor, ancestors: torch.Tensor, *, temperature: float) -> torch.Tensor:
    """Return one loss per level. `ancestors` [levels, images] holds real ids, so a repeat is a positive.

    An image without a positive is left out of that level's mean.
    """
    unit = torch.nn.functional.normalize(embeddings.float(), dim=1)
    itself = torch.eye(len(unit), dtype=torch.bool, device=unit.device)
    log_shares = (unit @ unit.T / temperature).masked_fill(itself, -torch.inf).log_softmax(dim=1).masked_fill(itself, 0)
    positives = (ancestors[:, :, None] == ancestors[:, None, :]) & ~itself
    counts = positives.sum(dim=2)
    per_image = -(log_shares * positives).sum(dim=2) / counts.clamp(min=1)
    return per_image.sum(dim=1) / (counts > 0).sum(dim=1).clamp(min=1)


def pretrain(
    network: PatchNetwork,
    sampler: Sampler,
    read: Callable[[int, int], Pixels],
    settings: HiDiscSettings,
    *,
    checkpoint: Path,
    device: str = CPU,
    checkpoint_seconds: float = 60,
    readers: int = 1,
    on_step: Callable[[int], None],
) -> list[list[float]]:
    """Train `network` in place. Return each step's loss at the patch, slide and patient level."""
    head, views = nn.Linear(network.width(), _PROJECTED_WIDTH), settings.shape[2]
    nn.init.xavier_uniform_(head.weight)
    nn.init.constant_(head.bias, 0.01)
    model = nn.Sequential(network, head).to(device).train()
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=settings.weight_decay, fused=True)
    curve: list[list[float]] = []
    if checkpoint.exists():
        state = torch.load(checkpoint, map_location="cpu", weights_only=True)
        model.load_state_dict(state["model"])
        optimiser.load_state_dict(state["optimiser"])
        curve = state["curve"].tolist()
    weights = torch.tensor(settings.level_weights, device=device)
    saved_at = time.monotonic()

    with ThreadPoolExecutor(readers) as pool:

        def start_reading(step: int) -> tuple[list[Pick], Iterator[Pixels]]:
            picks = sampler.batch(step) if step < settings.iterations else []
            return picks, pool.map(lambda pick: read(pick.slide, pick.patch), picks)

        upcoming = start_reading(len(curve))
        for step in range(len(curve), settings.iterations):
            (picks, pixels), upcoming = upcoming, start_reading(step + 1)
            torch.manual_seed(settings.seed * 1_000_003 + step)
            images = torch.from_numpy(np.stack(list(pixels))).to(device).repeat_interleave(views, dim=0)
            images = augment(images.permute(0, 3, 1, 2) / 255, settings).permute(0, 2, 3, 1).contiguous() * 255
            with torch.autocast(torch.device(device).type, torch.bfloat16, enabled=has_bfloat16(device)):
                embeddings = model(images)
            ids = [(pick.slide << 32 | pick.patch, pick.slide, pick.patient) for pick in picks]
            ancestors = torch.tensor(ids, device=device).T.repeat_interleave(views, dim=1)
            losses = level_losses(embeddings, ancestors, temperature=settings.temperature)
            if not losses.isfinite().all():
                raise WsiAssetsError(f"The loss is not finite at step {step}. Lower hidisc.learning_rate.")
            optimiser.zero_grad()
            (weights @ losses).backward()
            optimiser.param_groups[0]["lr"] = learning_rate(settings, step)
            optimiser.step()
            curve.append(losses.tolist())
            if time.monotonic() - saved_at >= checkpoint_seconds:
                state = {"model": model.state_dict(), "optimiser": optimiser.state_dict(), "curve": torch.tensor(curve)}
                with replacing(checkpoint) as draft:
                    torch.save(state, draft)
                saved_at = time.monotonic()
            on_step(step)
    model.cpu().eval()
    return curve


def learning_rate(settings: HiDiscSettings, step: int) -> float:
    """Rise in a line over the first tenth, then fall along half a cosine."""
    warm_up = _WARM_UP_SHARE * settings.iterations
    if step < warm_up:
        return settings.learning_rate * step / warm_up
    return settings.learning_rate * (1 + math.cos(math.pi * (step - warm_up) / (settings.iterations - warm_up))) / 2
