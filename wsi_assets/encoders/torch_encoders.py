"""Run an encoder in PyTorch: on one GPU, or on the CPU in bfloat16 or where it will not export."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import torch

from wsi_assets.doubts import Doubt
from wsi_assets.encoders.catalog import Blueprint, FloatType
from wsi_assets.encoders.encoder import Encoder, Features
from wsi_assets.encoders.network import PatchNetwork
from wsi_assets.machine import CPU, is_out_of_memory, make_current
from wsi_assets.slides.slide import Pixels

_CALLS_BEFORE_GROWING = 100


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
