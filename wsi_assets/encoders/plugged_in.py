"""Encoders of patches and of whole slides that are the owner's own code: registering, trying and building them.

Importing this costs no PyTorch.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wsi_assets.digests import cached_full_hash, digest
from wsi_assets.drafts import replace_bytes
from wsi_assets.encoders.catalog import ENCODERS, IMAGENET_MEAN, IMAGENET_STD, EncoderSpec, Rgb
from wsi_assets.errors import StudyError, WsiAssetsError, some_of
from wsi_assets.plugins.finding import Found, blaming_plugin, code_of
from wsi_assets.plugins.plugin import Plugin, Target, registering, try_once
from wsi_assets.shipped import cache_folder

if TYPE_CHECKING:
    import torch

    from wsi_assets.encoders.encoder import Features
    from wsi_assets.slides.patches import PatchBag

ENCODER, SLIDE_ENCODER = "encoder", "slide_encoder"
_OWN_WEIGHTS: dict[Plugin, tuple[Path, str]] = {}


def register_encoder(
    name: str,
    *,
    input_px: int = 224,
    patch_px: int | None = None,
    mpp: float | None = None,
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
    reads: Sequence[str | PathLike[str]] = (),
) -> Callable[[Target], Target]:
    """Offer a function or class that takes no arguments, and gives a module from [n, 3, h, w] to [n, feature_dim].

    Patches of `patch_px` at `mpp` are resized to `input_px`, scaled from 0 to 1, and normalised by `mean` and `std`.
    `reads` names the files that it opens, relative to its own, so that a change in one makes its features stale.
    """
    for key, size in {"input_px": input_px, **({} if patch_px is None else {"patch_px": patch_px})}.items():
        if not isinstance(size, int) or not 32 <= size <= 4096:
            raise StudyError(f"{key} is {size!r}. Give a whole number from 32 to 4096.")
    if mpp is not None and not (isinstance(mpp, int | float) and 0.05 <= mpp <= 50):
        raise StudyError(f"mpp is {mpp!r}. Give a number from 0.05 to 50.")
    spec = EncoderSpec(
        architecture=f"plugin/{name}",
        input_px=input_px,
        patch_px=patch_px,
        mpp=None if mpp is None else float(mpp),
        mean=_rgb("mean", mean, above=-math.inf),
        std=_rgb("std", std, above=0),
    )
    return registering(ENCODER, name, built_in=ENCODERS, options=spec, reads=reads)


def spec_of_plugin(found: Found) -> EncoderSpec:
    spec = found.registration.options
    assert isinstance(spec, EncoderSpec)
    return replace(spec, plugin=found.plugin)


def _rgb(key: str, given: Sequence[float], *, above: float) -> Rgb:
    values = list(given) if hasattr(given, "__iter__") else []
    if len(values) != 3 or not all(isinstance(one, Real) and above < float(one) < math.inf for one in values):
        raise StudyError(f"{key} is {given!r}. Give three numbers{' above 0' if above == 0 else ''}: red, green, blue.")
    red, green, blue = map(float, values)
    return red, green, blue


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


def require_working(spec: EncoderSpec, weights: Path | None) -> None:
    """Try a patch encoder once, so that its faults stop the plan and not each slide."""
    if spec.plugin:
        trial = partial(build_plugin, spec.plugin, spec.input_px, weights)
        try_once(spec.plugin, (spec.input_px, weights and cached_full_hash([weights])), trial)


def require_buildable(plugin: Plugin) -> None:
    """Do so for a slide encoder."""
    try_once(plugin, None, partial(own_weights, plugin))


def build_plugin(plugin: Plugin, input_px: int | None, weights: Path | None) -> "torch.nn.Module":
    """What it leaves at random is the same in every process.

    One that takes images of `input_px` is tried on some, so that a fault is told in plain words.
    """
    import torch

    found = code_of(plugin)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        with blaming_plugin(f"The {plugin} cannot be built", found.plugin.origin):
            network = found.registration.target()
            if not isinstance(network, torch.nn.Module):
                raise StudyError(f"it gives a {type(network).__name__}, and should give a torch.nn.Module")
            network.cpu().float().eval()
        for count in (1, 2) if input_px else ():
            _try(found.plugin, network, [count, 3, input_px, input_px])
    if weights:
        with blaming_plugin(f"{weights} does not load into the {plugin}", found.plugin.origin):
            state = torch.load(weights, map_location="cpu", weights_only=True)  # It reads safetensors too.
            absent, extra = network.load_state_dict(state, strict=False)
            refuse_layers(absent + extra)
    return network


def own_weights(plugin: Plugin, input_px: int | None = None) -> Path:
    """Return a file of the weights that it has once built. Features record its hash, and a model takes a copy."""
    path, known = _OWN_WEIGHTS.get(plugin, (None, None))
    if path and path.is_file() and cached_full_hash([path]) == known:
        return path
    from safetensors.torch import save

    network = build_plugin(plugin, input_px, None)
    with blaming_plugin(f"The weights of the {plugin} cannot be saved", plugin.origin):
        # Cloned, since safetensors refuses tied weights.
        content = save({name: value.contiguous().clone() for name, value in network.state_dict().items()})
    path = cache_folder("plugins") / f"{digest(hashlib.sha256(content).hexdigest())}.safetensors"
    if not path.is_file() or path.read_bytes() != content:
        replace_bytes(path, content)
    _OWN_WEIGHTS[plugin] = path, cached_full_hash([path])
    return path


def _try(plugin: Plugin, network: "torch.nn.Module", shape: list[Any]) -> None:
    import torch

    with blaming_plugin(f"The {plugin} fails on images shaped {shape}", plugin.origin), torch.no_grad():
        features = network(torch.randn(shape))
    if not isinstance(features, torch.Tensor):
        given = f"a {type(features).__name__}"
    elif features.ndim != 2 or len(features) != shape[0] or not features.numel():
        given = f"the shape {list(features.shape)}"
    elif not features.is_floating_point() or not features.isfinite().all():
        given = "whole numbers, NaN or infinity"
    else:
        return
    raise StudyError(
        f"The {plugin} gives {given} for images shaped {shape}. "
        f"It should give one tensor of finite floats, shaped [{shape[0]}, feature_dim]."
    )


def refuse_layers(odd: list[str]) -> None:
    if odd:
        raise StudyError(f"only one of them has {some_of(odd, 3)}.")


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
    return build_plugin(plugin, None, weights)
