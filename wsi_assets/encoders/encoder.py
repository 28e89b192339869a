"""What every runtime of an encoder offers. Importing this costs none of them."""

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import NDArray

from wsi_assets.encoders.catalog import Blueprint
from wsi_assets.slides.slide import Pixels

Features = NDArray[np.float32]
REGION_PX = 1024
"""The side of what an encoder takes when it gives feature maps."""


class Encoder(ABC):
    batch_size = 1
    is_fast = False
    """Whether fast precision was asked for, so that its patches may be resized in a quicker way."""

    def __init__(self, blueprint: Blueprint, runtime: str, dtype: str, *, streams: int) -> None:
        """`runtime` names the library and the device. `streams` is how many threads may call it at once."""
        self.blueprint, self.dtype, self.streams = blueprint, dtype, streams
        self.runtime = f"{runtime} {'mixed ' if dtype.endswith('float16') else ''}{dtype}"
        self.doubts: dict[str, str] = {}
        """Why it runs otherwise than it was asked to: a warning for each kind."""

    @abstractmethod
    def __call__(self, pixels: Pixels) -> Features:
        """Encode up to `batch_size` RGB patches, shaped [n, input_px, input_px, 3]."""


def centred_cosine(features: Features, exact: Features) -> float:
    """All patches share most of their feature, so a raw cosine would hide damage."""
    ours, theirs = features - exact.mean(axis=0), exact - exact.mean(axis=0)
    return float(np.mean(np.vecdot(ours, theirs) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)))
