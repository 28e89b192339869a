"""An encoder as a PyTorch module, from raw pixels to pooled features: timm's, transformers' or a plug-in's."""

import hashlib
import re
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors.torch import save, save_file
from timm.layers.mlp import SwiGLUPacked
from torch import nn

from wsi_assets.digests import cached_full_hash, digest
from wsi_assets.drafts import replace_bytes
from wsi_assets.encoders.catalog import TRANSFORMERS, Blueprint
from wsi_assets.encoders.encoder import REGION_PX
from wsi_assets.errors import StudyError, missing_extra, some_of
from wsi_assets.plugins.finding import blaming_plugin, code_of
from wsi_assets.plugins.plugin import Plugin
from wsi_assets.shipped import cache_folder

_TRIAL_BATCHES = (1, 2)
_OWN_WEIGHTS: dict[Plugin, tuple[Path, str]] = {}
_STAGE_3 = 3
_HEADS = ("head.", "fc.", "classifier.", "pooler.", "mask_token")
_PROBE_PX = 512


class PatchNetwork(nn.Module):
    """Takes RGB from 0 to 255, shaped [n, height, width, 3], so that normalising happens on the device."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, blueprint: Blueprint, weights: Path | None, *, maps: bool = False) -> None:
        """Without weights it starts at random."""
        super().__init__()
        self.maps = maps
        self.pooling = blueprint.pooling
        self.input_px = blueprint.input_px
        self.crop_px = blueprint.crop_px
        self.is_plugin = blueprint.plugin is not None
        self.backbone = _build_backbone(blueprint, weights)
        self.register_buffer("mean", 255 * torch.tensor(blueprint.mean).view(1, 3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(blueprint.std).view(1, 3, 1, 1))
        self.eval()

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        if self.maps:
            return self._feature_map(pixels).permute(0, 2, 3, 1)
        if self.pooling == "stage3_mean":
            return self._feature_map(pixels).mean(dim=(2, 3))
        if self.pooling == "class_and_mean":
            tokens = self._feature_map(pixels)
            return torch.cat([tokens[:, 0], tokens[:, self.backbone.num_prefix_tokens :].mean(dim=1)], dim=1)
        if self.is_plugin:  # It may well call `view`, which needs the usual layout.
            return torch.as_tensor(self.backbone(self._normalised(pixels).contiguous())).float()
        return torch.as_tensor(self.backbone(self._normalised(pixels)))

    @torch.no_grad()
    def width(self) -> int:
        try:
            return int(self(torch.zeros(2, self.input_px, self.input_px, 3, device=self.mean.device)).shape[1])
        except (AssertionError, ValueError) as error:  # A transformer's positions fit one size.
            raise StudyError(f"The encoder does not take {self.input_px} px: {error} Correct input_px.") from None

    @torch.inference_mode()
    def stride_px(self) -> int | None:
        """Return the pitch of the feature map, if features are its mean and each cell sees only its surroundings."""
        if self.is_plugin:
            return None
        side_px = max(_PROBE_PX, self.input_px)
        pixels = 255 * torch.rand(1, side_px, side_px, 3, generator=torch.Generator().manual_seed(0))
        patch = pixels[:, : self.input_px, : self.input_px]
        cells, features = self._feature_map(patch), self(patch)
        if self.crop_px or cells.ndim != 4 or cells.shape[1] != features.shape[1] or self.input_px % cells.shape[2]:
            return None
        stride_px = self.input_px // cells.shape[2]
        if not cells.mean(dim=(2, 3)).allclose(features, atol=1e-4) or REGION_PX % stride_px:
            return None
        before = self._feature_map(pixels)[..., -1, -1]
        pixels[:, : _PROBE_PX // 3] = 0
        return stride_px if before.allclose(self._feature_map(pixels)[..., -1, -1], atol=1e-5) else None

    def _feature_map(self, pixels: torch.Tensor) -> torch.Tensor:
        if self.pooling != "stage3_mean":
            return torch.as_tensor(self.backbone.forward_features(self._normalised(pixels)))
        maps: list[torch.Tensor] = self.backbone.forward_intermediates(
            self._normalised(pixels), indices=[_STAGE_3], stop_early=True, intermediates_only=True
        )
        return maps[0]

    def _normalised(self, pixels: torch.Tensor) -> torch.Tensor:
        if self.crop_px:
            margin = (self.input_px - self.crop_px) // 2
            pixels = pixels[:, margin : margin + self.crop_px, margin : margin + self.crop_px]
        return (pixels.permute(0, 3, 1, 2).float() - self.mean) / self.std


def _build_backbone(blueprint: Blueprint, weights: Path | None) -> Any:
    """Without weights it starts at random, or as its plug-in gives it."""
    if blueprint.plugin:
        return build_plugin(blueprint.plugin, blueprint.input_px, weights)
    from_timm = not blueprint.architecture.startswith(TRANSFORMERS)
    if from_timm and not timm.is_model(blueprint.architecture):
        raise StudyError(f"timm has no architecture '{blueprint.architecture}'. See timm.list_models().")
    if not from_timm and not find_spec("transformers"):
        raise missing_extra(f"The architecture {blueprint.architecture}", "transformers")
    try:
        state = timm.models.load_state_dict(str(weights)) if weights else None
        return (_in_timm if from_timm else _in_transformers)(blueprint, state)
    except OSError:
        raise
    except Exception as error:  # safetensors, pickle, timm and transformers each have errors of their own.
        detail = " ".join(str(error).split())[:300]
        raise StudyError(
            f"{weights or 'A random start'} does not load into the architecture {blueprint.architecture}: {detail} "
            "Correct the encoder's weights or architecture."
        ) from error


def save_used_layers(blueprint: Blueprint, weights: Path, target: Path) -> None:
    state = _build_backbone(blueprint, weights).state_dict()
    save_file({name: value.contiguous() for name, value in state.items()}, target)


def _in_timm(blueprint: Blueprint, state: dict[str, Any] | None) -> nn.Module:
    """timm's own loader leaves any layer that the file lacks at random, once the classifier is dropped."""
    arguments: dict[str, Any] = {name: _LAYERS.get(str(value), value) for name, value in blueprint.arguments.items()}
    arguments["num_classes"] = 0
    backbone: nn.Module = timm.create_model(blueprint.architecture, **arguments)
    whole = set(backbone.state_dict())
    if blueprint.pooling == "stage3_mean" and isinstance(backbone, timm.models.resnet.ResNet):
        backbone.prune_intermediate_layers([_STAGE_3])  # The last stage never runs, and is two thirds of the weights.
    if state is not None:
        state = _of_dinov2_teacher(state["teacher"]) if "teacher" in state else state
        adapt = getattr(sys.modules[type(backbone).__module__], "checkpoint_filter_fn", None)
        absent, extra = backbone.load_state_dict(adapt(state, backbone) if adapt else state, strict=False)
        _refuse_layers(absent + [name for name in extra if name not in whole and not name.startswith(_HEADS)])
    return backbone


def _of_dinov2_teacher(teacher: dict[str, Any]) -> dict[str, Any]:
    """DINOv2's training saves its heads too, and the blocks in chunks. GPFM and OpenMidnight publish such files."""
    return {
        re.sub(r"^blocks\.\d+\.(?=\d)", "blocks.", name.removeprefix("backbone.")): value
        for name, value in teacher.items()
        if name.startswith("backbone.")
    }


def _in_transformers(blueprint: Blueprint, state: dict[str, Any] | None) -> nn.Module:
    library: Any = import_module("transformers")  # Takes seconds, and most encoders do not need it.
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    config = library.AutoConfig.for_model(**blueprint.arguments)
    model_class = library.MODEL_MAPPING[type(config)]
    if state is None:
        return _LikeTimm(model_class(config))
    model, loading = model_class.from_pretrained(
        None, config=config, state_dict=state, dtype=torch.float32, output_loading_info=True
    )
    odd = (*loading["missing_keys"], *loading["unexpected_keys"])
    _refuse_layers([name for name in odd if not name.startswith(_HEADS)])
    return _LikeTimm(model)


def _refuse_layers(odd: list[str]) -> None:
    if odd:
        raise StudyError(f"only one of them has {some_of(odd, 3)}.")


class _ConvolutionalStem(nn.Module):
    """What CTransPath has in place of a Swin transformer's patch embedding."""

    def __init__(self, *, img_size: int, embed_dim: int, **_: object) -> None:
        super().__init__()
        self.grid_size = (img_size // 4,) * 2
        self.proj = nn.Sequential()
        for inputs, outputs in ((3, embed_dim // 8), (embed_dim // 8, embed_dim // 4)):
            self.proj += nn.Sequential(
                nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
            )
        self.proj.append(nn.Conv2d(embed_dim // 4, embed_dim, 1))
        self.norm = nn.LayerNorm(embed_dim)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return torch.as_tensor(self.norm(self.proj(images).permute(0, 2, 3, 1)))


class _LikeTimm(nn.Module):
    """A vision transformer of the transformers library, whose feature is its class token."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.num_prefix_tokens = 1 + getattr(model.config, "num_register_tokens", 0)

    def forward_features(self, images: torch.Tensor) -> torch.Tensor:
        return torch.as_tensor(self.model(pixel_values=images).last_hidden_state)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.forward_features(images)[:, 0]


_LAYERS = {"swiglu": SwiGLUPacked, "convolutional_stem": _ConvolutionalStem}
"""A blueprint is JSON, so it names these."""


def build_plugin(plugin: Plugin, input_px: int | None, weights: Path | None) -> nn.Module:
    """What it leaves at random is the same in every process.

    One that takes images of `input_px` is tried on some, so that a fault is told in plain words.
    """
    found = code_of(plugin)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        with blaming_plugin(f"The {plugin} cannot be built", found.plugin.origin):
            network = found.registration.target()
            if not isinstance(network, nn.Module):
                raise StudyError(f"it gives a {type(network).__name__}, and should give a torch.nn.Module")
            network.cpu().float().eval()
        if input_px:
            for count in _TRIAL_BATCHES:
                _try(found.plugin, network, torch.randn(count, 3, input_px, input_px))
    if weights:
        with blaming_plugin(f"{weights} does not load into the {plugin}", found.plugin.origin):
            state = torch.load(weights, map_location="cpu", weights_only=True)  # It reads safetensors too.
            absent, extra = network.load_state_dict(state, strict=False)
            _refuse_layers(absent + extra)
    return network


def own_weights(plugin: Plugin, input_px: int | None) -> Path:
    """Return a file of the weights that it has once built. Features record its hash, and a model takes a copy."""
    path, known = _OWN_WEIGHTS.get(plugin, (None, None))
    if path and path.is_file() and cached_full_hash([path]) == known:
        return path
    network = build_plugin(plugin, input_px, None)
    with blaming_plugin(f"The weights of the {plugin} cannot be saved", plugin.origin):
        # Cloned, since safetensors refuses tied weights.
        content = save({name: value.contiguous().clone() for name, value in network.state_dict().items()})
    path = cache_folder("plugins") / f"{digest(hashlib.sha256(content).hexdigest())}.safetensors"
    if not path.is_file() or path.read_bytes() != content:
        replace_bytes(path, content)
    _OWN_WEIGHTS[plugin] = path, cached_full_hash([path])
    return path


def _try(plugin: Plugin, network: nn.Module, images: torch.Tensor) -> None:
    shape = list(images.shape)
    with blaming_plugin(f"The {plugin} fails on images shaped {shape}", plugin.origin), torch.no_grad():
        features = network(images)
    if not isinstance(features, torch.Tensor):
        given = f"a {type(features).__name__}"
    elif features.ndim != 2 or len(features) != len(images) or not features.numel():
        given = f"the shape {list(features.shape)}"
    elif not features.is_floating_point() or not features.isfinite().all():
        given = "whole numbers, NaN or infinity"
    else:
        return
    raise StudyError(
        f"The {plugin} gives {given} for images shaped {shape}. "
        f"It should give one tensor of finite floats, shaped [{len(images)}, feature_dim]."
    )
