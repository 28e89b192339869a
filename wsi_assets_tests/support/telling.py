"""A stage that says where it ran. A worker can import this without PyTorch, which would take it seconds."""

import os
import sys
from contextlib import nullcontext

from wsi_assets import machine
from wsi_assets.engine.pools import _follow_parent
from wsi_assets.pipeline.slide.tissue_mask import TissueMaskStage


class Telling(TissueMaskStage):
    """With a fault, it raises that for as long as every layer must be repeatable."""

    fault: str | None = None

    def make(self, draft):
        torch = sys.modules.get("torch")
        if draft.device == "card:full":
            raise RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED")
        if self.fault and not torch.is_deterministic_algorithms_warn_only_enabled():
            raise RuntimeError(self.fault)
        draft.warnings["ran"] = f"{draft.device} {os.getpid()}"
        draft.warnings["in_fixed_order"] = str(torch and torch.are_deterministic_algorithms_enabled())
        return super().make(draft)


def start_without_pytorch(parent):
    _follow_parent(parent)
    machine.repeatable = lambda *_, **__: nullcontext()
