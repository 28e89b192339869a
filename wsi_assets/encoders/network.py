"""An encoder as a PyTorch module, from raw pixels to pooled features."""

from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

from wsi_assets.encoders.weights import Blueprint
from wsi_assets.errors import StudyError

_STAGE_3 = 3


class PatchNetwork(nn.Module):
    """Takes uint8 RGB shaped [n, height, width, 3], so that normalising happens on the device."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, blueprint: Blueprint, weights: Path) -> None:
        super().__init__()
        self.pooling = blueprint.pooling
        self.backbone = _load_backbone(blueprint, weights)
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


def _load_backbone(blueprint: Blueprint, weights: Path) -> Any:
    arguments: dict[str, Any] = {**blueprint.arguments, "num_classes": 0}
    try:
        return timm.create_model(
            blueprint.architecture,
            pretrained=True,
            pretrained_cfg_overlay={"file": str(weights), "custom_load": False},
            **arguments,
        )
    except OSError:
        raise
    except Exception as error:  # safetensors, pickle and timm each have errors of their own.
        detail = " ".join(str(error).split())[:300]
        raise StudyError(
            f"{weights} does not load into the architecture {blueprint.architecture}: {detail} "
            "Correct the encoder's weights or architecture."
        ) from error
