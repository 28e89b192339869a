"""Run an encoder on the CPU with ONNX Runtime. Each encoder is exported once per user and cached."""

import logging
import os
import shutil
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import platformdirs
import torch
from filelock import FileLock
from numpy.typing import NDArray

from wsi_assets.digests import digest
from wsi_assets.encoders.encoder import REGION_PX
from wsi_assets.encoders.weights import Blueprint
from wsi_assets.slides.slide import Pixels

_EXPORT_VERSION = 1
_MODEL = "model.onnx"


class OnnxEncoder:
    """One patch per call and one call per core.

    That keeps activations in the CPU's cache, and makes features the same for any number of cores.
    """

    runtime = "onnxruntime cpu float32"
    batch_size = 1

    def __init__(self, blueprint: Blueprint, weights: Path, *, cores: int, maps: bool = False) -> None:
        self.blueprint = blueprint
        self.streams = 1 if maps else cores
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = cores if maps else 1
        options.add_session_config_entry("session.force_spinning_stop", "1")  # PyTorch needs the cores next.
        options.log_severity_level = 3
        self._session = onnxruntime.InferenceSession(
            _exported(blueprint, weights, maps), options, providers=["CPUExecutionProvider"]
        )

    def __call__(self, pixels: Pixels) -> NDArray[np.float32]:
        return np.asarray(self._session.run(None, {"pixels": pixels})[0])


def _exported(blueprint: Blueprint, weights: Path, maps: bool) -> Path:
    cache = Path(os.environ.get("WSI_ASSETS_CACHE") or platformdirs.user_cache_dir("wsi-assets")) / "onnx"
    folder = cache / digest(blueprint, maps, _EXPORT_VERSION)
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            draft = folder.with_suffix(".draft")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            _export(blueprint, weights, maps, draft / _MODEL)
            draft.rename(folder)
    return folder / _MODEL


def _export(blueprint: Blueprint, weights: Path, maps: bool, path: Path) -> None:
    from wsi_assets.encoders.network import PatchNetwork  # timm takes seconds to import.

    side_px = REGION_PX if maps else blueprint.input_px
    example = torch.zeros((1, side_px, side_px, 3), dtype=torch.uint8)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    network = PatchNetwork(blueprint, weights, maps=maps)
    network.width()  # Refuses a wrong size in plain words, which the exporter would not.
    with warnings.catch_warnings(action="ignore"):  # The exporter warns of its own internals.
        torch.onnx.export(network, (example,), path, input_names=["pixels"], verbose=False)
