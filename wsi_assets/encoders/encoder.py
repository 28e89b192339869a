"""What every way of running an encoder offers."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from wsi_assets.encoders.weights import Blueprint
from wsi_assets.slides.slide import Pixels

Features = NDArray[np.float32]
REGION_PX = 1024
"""The side of what an encoder takes when it gives feature maps."""
OVERFLOW = "overflow"
"""The one kind of doubt that is of some patches, and not of the encoder."""


class Encoder(Protocol):
    blueprint: Blueprint
    runtime: str
    """The library, the device and, as its last word, the number type that it computes in."""
    doubts: dict[str, str]
    """Why it runs otherwise than it was asked to: a warning for each kind."""
    batch_size: int
    streams: int
    """How many threads may call it at once."""

    def __call__(self, pixels: Pixels) -> Features:
        """Encode up to `batch_size` RGB patches, shaped [n, input_px, input_px, 3]."""


def arithmetic_of(runtime: str) -> str:
    return runtime.split()[-1]


def centred_cosine(features: Features, exact: Features) -> float:
    """All patches share most of their feature, so a raw cosine would hide damage."""
    ours, theirs = features - exact.mean(axis=0), exact - exact.mean(axis=0)
    return float(np.mean(np.vecdot(ours, theirs) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)))
