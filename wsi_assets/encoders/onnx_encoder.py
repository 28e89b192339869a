"""Run an encoder exactly on a CPU, with ONNX Runtime."""

from pathlib import Path

import numpy as np
import onnxruntime

from wsi_assets.encoders.encoder import Features
from wsi_assets.encoders.weights import Blueprint
from wsi_assets.slides.slide import Pixels


class OnnxEncoder:
    """One patch per call and one call per core.

    That keeps activations in the CPU's cache, and makes features the same for any number of cores.
    """

    batch_size = 1
    runtime = "onnxruntime cpu float32"

    def __init__(self, blueprint: Blueprint, model: Path, *, cores: int, maps: bool = False) -> None:
        self.blueprint = blueprint
        self.streams = 1 if maps else cores
        self.doubts: dict[str, str] = {}
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = cores if maps else 1
        options.add_session_config_entry("session.force_spinning_stop", "1")  # PyTorch needs the cores next.
        options.log_severity_level = 4  # A failure is raised as well.
        self._session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def __call__(self, pixels: Pixels) -> Features:
        return np.asarray(self._session.run(None, {"pixels": pixels})[0])
