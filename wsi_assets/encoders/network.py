"""An encoder as a PyTorch module, from raw pixels to pooled features."""

import sys
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

from wsi_assets.encoders.encoder import REGION_PX
from wsi_assets.encoders.weights import Blueprint
from wsi_assets.errors import StudyError, some_of

_STAGE_3 = 3
_PROBE_PX = 512
_HEADS = ("head.", "fc.", "classifier.", "mask_token")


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
        if not timm.is_model(blueprint.architecture):
            raise StudyError(f"timm has no architecture '{blueprint.architecture}'. See timm.list_models().")
        arguments: dict[str, Any] = {**blueprint.arguments, "num_classes": 0}
        self.backbone: Any = timm.create_model(blueprint.architecture, **arguments)
        if weights:
            _load_strictly(self.backbone, weights, blueprint.architecture)
        self.register_buffer("mean", 255 * torch.tensor(blueprint.mean).view(1, 3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(blueprint.std).view(1, 3, 1, 1))
        self.eval()

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        if self.maps:
            return self._feature_map(pixels).permute(0, 2, 3, 1)
        if self.pooling == "stage3_mean":
            return self._feature_map(pixels).mean(dim=(2, 3))
        return torch.as_tensor(self.backbone(self._normalised(pixels)))

    @torch.inference_mode()
    def stride_px(self) -> int | None:
        """Return the pitch of the feature map, if features are its mean and each cell sees only its surroundings."""
        pixels = 255 * torch.rand(
            1, *[max(_PROBE_PX, self.input_px)] * 2, 3, generator=torch.Generator().manual_seed(0)
        )
        patch = pixels[:, : self.input_px, : self.input_px]
        cells, features = self._feature_map(patch), self(patch)
        if cells.ndim != 4 or cells.shape[1] != features.shape[1] or self.input_px % cells.shape[2]:
            return None
        if not cells.mean(dim=(2, 3)).allclose(features, atol=1e-4) or REGION_PX % (self.input_px // cells.shape[2]):
            return None
        before = self._feature_map(pixels)[..., -1, -1]
        pixels[:, : _PROBE_PX // 3] = 0
        return (
            self.input_px // cells.shape[2]
            if before.allclose(self._feature_map(pixels)[..., -1, -1], atol=1e-5)
            else None
        )

    def _feature_map(self, pixels: torch.Tensor) -> torch.Tensor:
        if self.pooling != "stage3_mean":
            return torch.as_tensor(self.backbone.forward_features(self._normalised(pixels)))
        maps: list[torch.Tensor] = self.backbone.forward_intermediates(
            self._normalised(pixels), indices=[_STAGE_3], stop_early=True, intermediates_only=True
        )
        return maps[0]

    def _normalised(self, pixels: torch.Tensor) -> torch.Tensor:
        return (pixels.permute(0, 3, 1, 2).float() - self.mean) / self.std


def _load_strictly(backbone: Any, weights: Path, architecture: str) -> None:
    """timm's own loader leaves any layer that the file lacks at random, once the classifier is dropped."""
    try:
        state = timm.models.load_state_dict(str(weights))
        if adapt := getattr(sys.modules[type(backbone).__module__], "checkpoint_filter_fn", None):
            state = adapt(state, backbone)
        absent, extra = backbone.load_state_dict(state, strict=False)
        if odd := [*absent, *(name for name in extra if not name.startswith(_HEADS))]:
            raise ValueError(f"only one of them has {some_of(odd, 3)}.")
    except OSError:
        raise
    except Exception as error:  # safetensors, pickle and timm each have errors of their own.
        detail = " ".join(str(error).split())[:300]
        raise StudyError(
            f"{weights} does not load into the architecture {architecture}: {detail} "
            "Correct the encoder's weights or architecture."
        ) from error
