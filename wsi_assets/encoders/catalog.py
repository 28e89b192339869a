"""The built-in encoders. A new one is a new row."""

from dataclasses import dataclass, field
from typing import Any, Literal

Pooling = Literal["stage3_mean", "default"]
Rgb = tuple[float, float, float]

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True, kw_only=True)
class EncoderSpec:
    """How to build an encoder. What is None comes from the model's configuration on the hub, or in timm."""

    hub_id: str | None = None
    architecture: str | None = None
    arguments: dict[str, Any] | None = field(default=None, hash=False)
    """What `timm.create_model` needs beside the architecture."""
    pooling: Pooling = "default"
    input_px: int | None = None
    mean: Rgb | None = None
    std: Rgb | None = None


def _truncated_resnet50(hub_id: str) -> EncoderSpec:
    return EncoderSpec(
        hub_id=hub_id,
        architecture="resnet50",
        pooling="stage3_mean",
        input_px=256,
        mean=IMAGENET_MEAN,
        std=IMAGENET_STD,
    )


DEFAULT_ENCODER = "resnet50_a1"
ENCODERS = {
    "resnet50_a1": _truncated_resnet50("timm/resnet50.a1_in1k"),
    "resnet50_clam": _truncated_resnet50("timm/resnet50.tv_in1k"),
}
