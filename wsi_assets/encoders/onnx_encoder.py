"""Run an encoder on the CPU with ONNX Runtime. Each encoder is exported once per user and cached."""

import logging
import shutil
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from filelock import FileLock

from wsi_assets.digests import cached_full_hash, digest
from wsi_assets.encoders.encoder import REGION_PX, Features
from wsi_assets.encoders.instructions import has_int8
from wsi_assets.encoders.weights import Blueprint
from wsi_assets.shipped import cache_folder
from wsi_assets.slides.slide import Pixels
from wsi_assets.slides.synthetic import draw_patches

_EXPORT_VERSION = 1
_MODEL = "model.onnx"
_SEAL = "contents.hash"
_CALIBRATION_PATCHES = 32


class OnnxEncoder:
    """One patch per call and one call per core.

    That keeps activations in the CPU's cache, and makes features the same for any number of cores.
    """

    batch_size = 1

    def __init__(
        self, blueprint: Blueprint, weights: Path, *, cores: int, maps: bool = False, fast: bool = False
    ) -> None:
        self.blueprint = blueprint
        self.streams = 1 if maps else cores
        exact = _cached(digest(blueprint, maps, _EXPORT_VERSION), partial(_export, blueprint, weights, maps))
        model, self.fallback = _fastest(exact, blueprint) if fast else (exact, None)
        self.runtime = f"onnxruntime cpu {'float32' if model == exact else 'int8'}"
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = cores if maps else 1
        options.add_session_config_entry("session.force_spinning_stop", "1")  # PyTorch needs the cores next.
        options.log_severity_level = 3
        self._session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def __call__(self, pixels: Pixels) -> Features:
        return np.asarray(self._session.run(None, {"pixels": pixels})[0])


def _fastest(exact: Path, blueprint: Blueprint) -> tuple[Path, str | None]:
    """Return the model to run, and why if it is the exact one."""

    def write(target: Path) -> None:
        from wsi_assets.encoders.quantising import quantise  # Slow to import.

        if not quantise(exact, target, draw_patches(_CALIBRATION_PATCHES, blueprint.input_px)):
            target.unlink(missing_ok=True)

    if not has_int8():
        return exact, 'precision = "fast" ran as exact: this CPU has no VNNI instructions.'
    if (model := _cached(digest(blueprint, "int8", _EXPORT_VERSION), write)).exists():
        return model, None
    return exact, f'precision = "fast" ran as exact: {blueprint.architecture} has no faithful 8-bit form.'


def _cached(key: str, write: Callable[[Path], None]) -> Path:
    folder = cache_folder("onnx") / key
    with FileLock(folder.with_suffix(".lock")):
        if not _is_whole(folder):
            draft = folder.with_suffix(".draft")
            for stale in (draft, folder):
                shutil.rmtree(stale, ignore_errors=True)
            draft.mkdir()
            write(draft / _MODEL)
            draft.rename(folder)
            (folder / _SEAL).write_bytes(_seal_of(folder))
    return folder / _MODEL


def _is_whole(folder: Path) -> bool:
    try:
        return (folder / _SEAL).read_bytes() == _seal_of(folder)
    except FileNotFoundError:
        return False


def _seal_of(folder: Path) -> bytes:
    """Hash what was exported. That may be nothing, where a network has no 8-bit form."""
    files = sorted(path for path in folder.iterdir() if path.name != _SEAL)
    return digest([path.name for path in files], cached_full_hash(files)).encode()


def _export(blueprint: Blueprint, weights: Path, maps: bool, path: Path) -> None:
    from wsi_assets.encoders.network import PatchNetwork  # timm takes seconds to import.

    side_px = REGION_PX if maps else blueprint.input_px
    example = torch.zeros((1, side_px, side_px, 3), dtype=torch.uint8)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    network = PatchNetwork(blueprint, weights, maps=maps)
    network.width()  # Refuses a wrong size in plain words, which the exporter would not.
    with warnings.catch_warnings(action="ignore"):  # The exporter warns of its own internals.
        torch.onnx.export(network, (example,), path, input_names=["pixels"], verbose=False)
