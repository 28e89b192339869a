"""Train a backbone and its projection head, resuming from the last checkpoint."""

import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import nn

from wsi_assets.drafts import replacing
from wsi_assets.encoders.network import PatchNetwork
from wsi_assets.errors import WsiAssetsError
from wsi_assets.hidisc.augmentation import augment
from wsi_assets.hidisc.sampling import Pick, Sampler
from wsi_assets.machine import CPU, has_bfloat16
from wsi_assets.recipes import HiDiscSettings
from wsi_assets.slides.slide import Pixels

_PROJECTED_WIDTH = 128
_WARM_UP_SHARE = 0.1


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
    side_px, views = network.input_px, settings.shape[2]
    with torch.no_grad():
        head = nn.Linear(network(torch.zeros(1, side_px, side_px, 3)).shape[1], _PROJECTED_WIDTH)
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
