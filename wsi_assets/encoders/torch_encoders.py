"""Run an encoder in PyTorch: on one GPU, or on the CPU in bfloat16 or where it will not export."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from wsi_assets.encoders.catalog import Blueprint, FloatType
from wsi_assets.encoders.encoder import OVERFLOW, Features
from wsi_assets.encoders.network import PatchNetwork
from wsi_assets.machine import is_out_of_memory, make_current
from wsi_assets.slides.slide import Pixels

_CALLS_BEFORE_GROWING = 100


class GpuEncoder:
    """One batch computes at a time, so that memory has one peak. A second thread has the next one ready."""

    batch_size = 128
    streams = 2

    def __init__(
        self, blueprint: Blueprint, weights: Path, gpu: str, arithmetic: FloatType, *, maps: bool = False
    ) -> None:
        self.blueprint = blueprint
        self.doubts: dict[str, str] = {}
        self._gpu, self._arithmetic = torch.device(gpu), arithmetic
        self.runtime = f"torch {self._gpu.type} {'' if arithmetic == 'float32' else 'mixed '}{arithmetic}"
        self._fitting_batch, self._calls_since_shortage = self.batch_size, 0
        # cuDNN keeps its plans for each thread and never frees them, so all batches go through one.
        self._thread = ThreadPoolExecutor(1, initializer=make_current, initargs=(gpu,))
        self._network = PatchNetwork(blueprint, weights, maps=maps).to(gpu)
        self._network.width()  # Refuses a wrong size in plain words.

    def __call__(self, pixels: Pixels) -> Features:
        return self._thread.submit(self._finite, pixels).result()

    def _finite(self, pixels: Pixels) -> Features:
        features = self._halving(torch.from_numpy(pixels), self._arithmetic)
        overflowed = ~np.isfinite(features).reshape(len(features), -1).all(axis=1)
        if overflowed.any() and self._arithmetic != "float32":
            features[overflowed] = self._halving(torch.from_numpy(pixels[overflowed]), "float32")
            self.doubts[OVERFLOW] = f"Some patches overflowed {self._arithmetic}, and were encoded in float32."
        return features

    def _halving(self, pixels: torch.Tensor, arithmetic: FloatType) -> Features:
        """Later batches start at the size that fitted, until the shortage may have passed."""
        self._calls_since_shortage += 1
        if self._calls_since_shortage > _CALLS_BEFORE_GROWING:
            self._fitting_batch = self.batch_size
        while True:
            size = min(self._fitting_batch, len(pixels))
            try:
                return np.concatenate([self._encode(some, arithmetic) for some in pixels.split(size)])
            except RuntimeError as error:
                if size == 1 or not is_out_of_memory(error):
                    raise
                self._fitting_batch, self._calls_since_shortage = size // 2, 0

    def _encode(self, pixels: torch.Tensor, arithmetic: FloatType) -> Features:
        short_type = torch.bfloat16 if arithmetic == "bfloat16" else torch.float16
        with torch.no_grad(), torch.autocast(self._gpu.type, short_type, enabled=arithmetic != "float32"):
            return np.asarray(self._network(pixels.to(self._gpu)).float().cpu().numpy())


class TorchCpuEncoder:
    """One small batch per core, which keeps activations in its cache. Sums and norms stay in float32."""

    batch_size = 4

    def __init__(self, blueprint: Blueprint, weights: Path, *, cores: int, bfloat16: bool, maps: bool = False) -> None:
        self.blueprint = blueprint
        self.streams = 1 if maps else cores
        self.runtime = "torch cpu mixed bfloat16" if bfloat16 else "torch cpu float32"
        self.doubts: dict[str, str] = {}
        self._bfloat16, self._maps = bfloat16, maps
        self._network = PatchNetwork(blueprint, weights, maps=maps)
        self._network.width()  # Refuses a wrong size in plain words.

    def __call__(self, pixels: Pixels) -> Features:
        # It is per calling thread, and setting it empties oneDNN's cache.
        if torch.get_num_threads() > 1 and not self._maps:
            torch.set_num_threads(1)
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16, enabled=self._bfloat16):
            return np.asarray(self._network(torch.from_numpy(pixels)).float().numpy())
