"""An encoder in PyTorch, from raw pixels to pooled features: timm's, transformers' or a plug-in's network.

It runs so on a GPU, and on a CPU in bfloat16 or where it will not export.
"""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from safetensors.torch import save_file
from timm.layers.mlp import SwiGLUPacked
from torch import nn

from wsi_assets.doubts import Doubt
from wsi_assets.encoders.catalog import TRANSFORMERS, Blueprint, FloatType
from wsi_assets.encoders.encoder import REGION_PX, Encoder, Features
from wsi_assets.encoders.plugged_in import build_plugin, refuse_layers
from wsi_assets.errors import StudyError, missing_extra
from wsi_assets.machine import CPU, is_out_of_memory, make_current
from wsi_assets.slides.slide import Pixels

_STAGE_3 = 3
_HEADS = ("head.", "fc.", "classifier.", "pooler.", "mask_token")
_PROBE_PX = 512
_CALLS_BEFORE_GROWING = 100


class PatchNetwork(nn.Module):
    """Takes RGB from 0 to 255, shaped [n, height, width, 3], so that normalising happens on the device."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, blueprint: Blueprint, weights: Path | None, *, maps: bool = False) -> None:
        """Without weights it starts at random."""
        super().__init__()
        self.blueprint, self.maps, self.input_px = blueprint, maps, blueprint.input_px
        self.backbone = _build_backbone(blueprint, weights)
        self.register_buffer("mean", 255 * torch.tensor(blueprint.mean).view(1, 3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(blueprint.std).view(1, 3, 1, 1))
        self.eval()

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        if self.maps:
            return self._feature_map(pixels).permute(0, 2, 3, 1)
        if self.blueprint.pooling == "stage3_mean":
            return self._feature_map(pixels).mean(dim=(2, 3))
        if self.blueprint.pooling == "class_and_mean":
            tokens = self._feature_map(pixels)
            return torch.cat([tokens[:, 0], tokens[:, self.backbone.num_prefix_tokens :].mean(dim=1)], dim=1)
        if self.blueprint.plugin:  # It may well call `view`, which needs the usual layout.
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
        if self.blueprint.plugin or self.blueprint.crop_px:
            return None
        side_px = max(_PROBE_PX, self.input_px)
        pixels = 255 * torch.rand(1, side_px, side_px, 3, generator=torch.Generator().manual_seed(0))
        patch = pixels[:, : self.input_px, : self.input_px]
        cells, features = self._feature_map(patch), self(patch)
        if cells.ndim != 4 or cells.shape[1] != features.shape[1] or self.input_px % cells.shape[2]:
            return None
        stride_px = self.input_px // cells.shape[2]
        if not cells.mean(dim=(2, 3)).allclose(features, atol=1e-4) or REGION_PX % stride_px:
            return None
        before = self._feature_map(pixels)[..., -1, -1]
        pixels[:, : _PROBE_PX // 3] = 0
        return stride_px if before.allclose(self._feature_map(pixels)[..., -1, -1], atol=1e-5) else None

    def _feature_map(self, pixels: torch.Tensor) -> torch.Tensor:
        if self.blueprint.pooling != "stage3_mean":
            return torch.as_tensor(self.backbone.forward_features(self._normalised(pixels)))
        maps: list[torch.Tensor] = self.backbone.forward_intermediates(
            self._normalised(pixels), indices=[_STAGE_3], stop_early=True, intermediates_only=True
        )
        return maps[0]

    def _normalised(self, pixels: torch.Tensor) -> torch.Tensor:
        if self.blueprint.crop_px:
            margin = (self.input_px - self.blueprint.crop_px) // 2
            pixels = pixels[:, margin : margin + self.blueprint.crop_px, margin : margin + self.blueprint.crop_px]
        return (pixels.permute(0, 3, 1, 2).float() - self.mean) / self.std


class TorchEncoder(Encoder):
    """On the CPU it takes one small batch per core, which keeps activations in that core's cache."""

    batch_size = 4

    def __init__(
        self, blueprint: Blueprint, weights: Path, dtype: FloatType, *, streams: int, on: str = CPU, maps: bool = False
    ) -> None:
        self._device = torch.device(on)
        super().__init__(blueprint, f"torch {self._device.type}", dtype, streams=streams)
        self._network = PatchNetwork(blueprint, weights, maps=maps).to(self._device)
        self._network.width()  # Refuses a wrong size in plain words.

    def __call__(self, pixels: Pixels) -> Features:
        # It is per calling thread, and setting it empties oneDNN's cache.
        if torch.get_num_threads() > 1 and not self._network.maps:
            torch.set_num_threads(1)
        with torch.inference_mode():
            return self._encode(torch.from_numpy(pixels), self.dtype)

    def _encode(self, pixels: torch.Tensor, dtype: str) -> Features:
        """In 16 bits, sums and norms stay in float32."""
        short_type = torch.bfloat16 if dtype == "bfloat16" else torch.float16
        with torch.no_grad(), torch.autocast(self._device.type, short_type, enabled=dtype != "float32"):
            return np.asarray(self._network(pixels.to(self._device)).float().cpu().numpy())


@cache
def _thread_of(gpu: str) -> ThreadPoolExecutor:
    """cuDNN keeps its plans for each thread and never frees them, so every encoder's batches go through one."""
    return ThreadPoolExecutor(1, initializer=make_current, initargs=(gpu,))


class GpuEncoder(TorchEncoder):
    """One batch computes at a time, so that memory has one peak. A second thread has the next one ready."""

    batch_size = 128

    def __init__(self, blueprint: Blueprint, weights: Path, dtype: FloatType, *, gpu: str, maps: bool = False) -> None:
        super().__init__(blueprint, weights, dtype, streams=2, on=gpu, maps=maps)
        self._fitting_batch, self._calls_since_shortage = self.batch_size, 0
        self._thread = _thread_of(gpu)

    def __call__(self, pixels: Pixels) -> Features:
        return self._thread.submit(self._finite, pixels).result()

    def _finite(self, pixels: Pixels) -> Features:
        features = self._halving(torch.from_numpy(pixels), self.dtype)
        overflowed = ~np.isfinite(features).reshape(len(features), -1).all(axis=1)
        if overflowed.any() and self.dtype != "float32":
            features[overflowed] = self._halving(torch.from_numpy(pixels[overflowed]), "float32")
            self.doubts[Doubt.OVERFLOW] = f"Some patches overflowed {self.dtype}, and were encoded in float32."
        return features

    def _halving(self, pixels: torch.Tensor, dtype: str) -> Features:
        """Later batches start at the size that fitted, until the shortage may have passed."""
        self._calls_since_shortage += 1
        if self._calls_since_shortage > _CALLS_BEFORE_GROWING:
            self._fitting_batch = self.batch_size
        while True:
            size = min(self._fitting_batch, len(pixels))
            try:
                return np.concatenate([self._encode(some, dtype) for some in pixels.split(size)])
            except RuntimeError as error:
                if size == 1 or not is_out_of_memory(error):
                    raise
                self._fitting_batch, self._calls_since_shortage = size // 2, 0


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
        refuse_layers(absent + [name for name in extra if name not in whole and not name.startswith(_HEADS)])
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
    refuse_layers([name for name in odd if not name.startswith(_HEADS)])
    return _LikeTimm(model)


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
