"""Run an encoder's 8-bit form on an x86 CPU, with OpenVINO."""

import sys
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np

from wsi_assets.bags.provenance import INTEGERS
from wsi_assets.encoders.encoder import Features
from wsi_assets.encoders.weights import Blueprint
from wsi_assets.slides.slide import Pixels

# OpenVINO reports each import to its makers, unless its telemetry package fails to import. This makes it fail.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]

import openvino  # noqa: E402


class OpenVinoEncoder:
    """One patch per call and one call per core, as in ONNX Runtime."""

    batch_size = 1
    runtime = f"openvino cpu {INTEGERS}"

    def __init__(self, blueprint: Blueprint, model: Path, *, cores: int) -> None:
        self.blueprint = blueprint
        self.streams = cores
        self.doubts: dict[str, str] = {}
        settings = {
            "NUM_STREAMS": cores,
            "INFERENCE_NUM_THREADS": cores,
            "ENABLE_HYPER_THREADING": True,
            "ENABLE_CPU_PINNING": False,  # Two workers would be pinned to the same cores.
            "INFERENCE_PRECISION_HINT": "f32",  # What stays in float would otherwise be bfloat16 on some CPUs.
        }
        compiled = openvino.Core().compile_model(model, "CPU", settings)
        self._free_requests: SimpleQueue[Any] = SimpleQueue()
        for _ in range(cores):
            self._free_requests.put(compiled.create_infer_request())
        # Its bindings look NumPy up on first use, and deadlock if two threads do so at once.
        self(np.zeros((1, blueprint.input_px, blueprint.input_px, 3), np.uint8))

    def __call__(self, pixels: Pixels) -> Features:
        request = self._free_requests.get()
        try:
            request.start_async([pixels])
            request.wait()
            return np.array(request.get_output_tensor().data)
        finally:
            self._free_requests.put(request)


def processor() -> str:
    return str(openvino.Core().get_property("CPU", "FULL_DEVICE_NAME"))
