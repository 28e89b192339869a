"""An encoder as a PyTorch module, from raw pixels to pooled features."""

import sys
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

from wsi_assets.encoders.weights import Blueprint
from wsi_assets.errors import StudyError, some_of

_STAGE_3 = 3
_HEADS = ("head.", "fc.", "classifier.", "mask_token")


class PatchNetwork(nn.Module):
    """Takes RGB from 0 to 255, shaped [n, height, width, 3], so that normalising happens on the device."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, blueprint: Blueprint, weights: Path | None) -> None:
        """Without weights it starts at random."""
        super().__init__()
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
        images = (pixels.permute(0, 3, 1, 2).float() - self.mean) / self.std
        if self.pooling == "stage3_mean":
            maps: list[torch.Tensor] = self.backbone.forward_intermediates(
                images, indices=[_STAGE_3], stop_early=True, intermediates_only=True
            )
            return maps[0].mean(dim=(2, 3))
        return torch.as_tensor(self.backbone(images))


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
