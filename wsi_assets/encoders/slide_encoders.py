"""Plug-ins that turn a slide's patch features into one row, and `wsi_assets.register_slide_encoder`.

Importing this costs no PyTorch.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from wsi_assets.digests import cached_full_hash
from wsi_assets.errors import StudyError, WsiAssetsError
from wsi_assets.plugins.finding import Found, blaming_plugin, code_of
from wsi_assets.plugins.plugin import Plugin, Target, registering, try_once

if TYPE_CHECKING:
    import torch

    from wsi_assets.encoders.encoder import Features
    from wsi_assets.slides.patches import PatchBag

SLIDE_ENCODER = "slide_encoder"


def register_slide_encoder(
    name: str, *, patch_encoder: str | None = None, reads: Sequence[str | PathLike[str]] = ()
) -> Callable[[Target], Target]:
    """Offer a function or class that takes no arguments, and gives a module from a slide's patches to one vector.

    The module is given features [n, d], coords [n, 2] in level-0 pixels, and a patch's side in those pixels.
    `patch_encoder` names the only encoder whose features it takes. `reads` is as in `register_encoder`.
    """
    if not isinstance(patch_encoder, str | None):
        raise StudyError(f"patch_encoder is {patch_encoder!r}. Give the name of an encoder.")
    return registering(SLIDE_ENCODER, name, built_in=(), options=patch_encoder, reads=reads)


def patch_encoder_of(found: Found) -> str | None:
    return str(found.registration.options) if found.registration.options else None


def weights_of(plugin: Plugin) -> Path:
    from wsi_assets.encoders.network import own_weights

    return own_weights(plugin, None)


def require_buildable(plugin: Plugin) -> None:
    """Build it once, so that a fault stops the plan before any slide is encoded."""
    try_once(plugin, None, lambda: weights_of(plugin))


def pool(plugin: Plugin, weights: Path, features: "torch.Tensor", bag: "PatchBag", device: str) -> "Features":
    """Return the slide's features, shaped [1, width]."""
    import torch

    origin, network = code_of(plugin).plugin.origin, _network(plugin, weights, cached_full_hash([weights]))
    # Rounded down, since TITAN divides by it, and a larger side would put two neighbours in one cell.
    coords, side_px = torch.from_numpy(bag.coords), int(bag.side_px)
    try:
        with blaming_plugin(f"The {plugin} fails on features shaped {list(features.shape)}", origin), torch.no_grad():
            torch.manual_seed(0)
            row = network.to(device)(features.to(device), coords.to(device), side_px)
    except StudyError as error:  # It may be this slide's size, so the other slides go on.
        raise WsiAssetsError(str(error)) from error.__cause__
    finally:
        network.cpu()  # A GPU's next task needs the memory.
    if not isinstance(row, torch.Tensor) or not row.is_floating_point() or row.squeeze().ndim != 1:
        given = f"{row.dtype} shaped {list(row.shape)}" if isinstance(row, torch.Tensor) else f"a {type(row).__name__}"
        raise StudyError(f"The {plugin} gives {given}. It should give one tensor of floats, shaped [feature_dim].")
    return row.reshape(1, -1).float().cpu().numpy()


@lru_cache(maxsize=1)
def _network(plugin: Plugin, weights: Path, _content: str) -> "torch.nn.Module":
    from wsi_assets.encoders.network import build_plugin

    return build_plugin(plugin, None, weights)
