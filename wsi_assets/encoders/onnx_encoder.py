"""An encoder as an ONNX file, made once per user and cached, and running it exactly on a CPU."""

import io
import logging
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from filelock import FileLock

from wsi_assets.digests import cached_full_hash, digest
from wsi_assets.drafts import replacing
from wsi_assets.encoders.catalog import Blueprint
from wsi_assets.encoders.encoder import REGION_PX, Encoder, Features
from wsi_assets.errors import is_full_disk
from wsi_assets.shipped import cache_folder
from wsi_assets.slides.slide import Pixels
from wsi_assets.slides.synthetic import draw_patches

_EXPORT_VERSION = 1
_MODEL = "model.onnx"
_SEAL = "contents.hash"
_TOLERANCE = 1e-3


class OnnxEncoder(Encoder):
    """One patch per call and one call per core.

    That keeps activations in the CPU's cache, and makes features the same for any number of cores.
    """

    def __init__(self, blueprint: Blueprint, model: Path, *, cores: int, maps: bool = False) -> None:
        super().__init__(blueprint, "onnxruntime cpu", "float32", streams=1 if maps else cores)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = cores if maps else 1
        options.add_session_config_entry("session.force_spinning_stop", "1")  # PyTorch needs the cores next.
        options.log_severity_level = 4  # A failure is raised as well.
        self._session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def __call__(self, pixels: Pixels) -> Features:
        return np.asarray(self._session.run(None, {"pixels": pixels})[0])


class NoExportError(Exception):
    """The network works, but not in ONNX Runtime."""


def exported(blueprint: Blueprint, weights: Path, *, maps: bool = False) -> Path:
    """A failure is not cached, since the machine may be to blame."""
    plugin = blueprint.plugin and replace(blueprint.plugin, origin=None)
    return cached_export(partial(_export, blueprint, weights, maps), replace(blueprint, plugin=plugin), maps)


def cached_export(write: Callable[[Path], None], *key: object) -> Path:
    """Return the model's path in the user's cache, after calling `write` unless a whole one lies there."""
    folder = cache_folder("onnx") / digest(*key, _EXPORT_VERSION)
    with FileLock(folder.with_suffix(".lock")):
        seal = folder / _SEAL
        if not seal.exists() or seal.read_bytes() != _seal_of(folder):
            with replacing(folder, over_folder=True) as draft:
                write(draft / _MODEL)
            seal.write_bytes(_seal_of(folder))
    return folder / _MODEL


def _seal_of(folder: Path) -> bytes:
    """Hash what was exported. That may be nothing, where a network has no 8-bit form."""
    files = sorted(path for path in folder.iterdir() if path.name != _SEAL)
    return digest([path.name for path in files], cached_full_hash(files)).encode()


def _export(blueprint: Blueprint, weights: Path, maps: bool, path: Path) -> None:
    import torch  # It takes seconds to import, and a cached export runs without it.

    from wsi_assets.encoders.network import PatchNetwork

    side_px = REGION_PX if maps else blueprint.input_px
    example = torch.zeros((1, side_px, side_px, 3), dtype=torch.uint8)
    network = PatchNetwork(blueprint, weights, maps=maps)
    network.width()  # Refuses a wrong size in plain words, which the exporter would not.
    logging.disable(logging.ERROR)  # The exporter warns of its own internals, and prints pages about a failure.
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            torch.onnx.export(network, (example,), path, input_names=["pixels"], verbose=False)
        if blueprint.plugin:
            # An export follows one path through the code, and may have frozen what should depend on the pixels.
            export = OnnxEncoder(blueprint, path, cores=1)
            for pixels in draw_patches(2, side_px)[:, None]:
                with torch.no_grad():
                    expected = network(torch.from_numpy(pixels)).numpy()
                if np.linalg.norm(export(pixels) - expected) > _TOLERANCE * np.linalg.norm(expected):
                    raise NoExportError("the export gives other features")
    except Exception as error:  # The exporter and the runtime have many of their own.
        cause = error.__cause__ or error
        if isinstance(cause, OSError | MemoryError) or is_full_disk(cause):
            raise cause from None
        first_line = str(cause).strip().partition("\n")[0]
        raise NoExportError(f"{first_line[:200].rstrip('.')}.") from error
    finally:
        logging.disable(logging.NOTSET)
