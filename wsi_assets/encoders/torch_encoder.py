"""Run an encoder in PyTorch, with mixed precision on CUDA."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from wsi_assets.encoders.network import PatchNetwork
from wsi_assets.encoders.weights import Blueprint
from wsi_assets.slides.slide import Pixels


class TorchEncoder:
    batch_size = 128
    streams = 1

    def __init__(self, blueprint: Blueprint, weights: Path, device: torch.device, *, maps: bool = False) -> None:
        self.blueprint = blueprint
        self._device = device
        self._mixed = device.type == "cuda"
        self.runtime = f"torch {device.type} {'mixed float16' if self._mixed else 'float32'}"
        self._network = PatchNetwork(blueprint, weights, maps=maps).to(device)

    def __call__(self, pixels: Pixels) -> NDArray[np.float32]:
        with torch.inference_mode(), torch.autocast(self._device.type, enabled=self._mixed):
            features = self._network(torch.from_numpy(pixels).to(self._device))
        return np.asarray(features.float().cpu().numpy())
