"""Measure an ONNX graph's channels, and rewrite its layers to read integers."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from numpy.typing import ArrayLike, NDArray
from onnx.numpy_helper import from_array, to_array

from wsi_assets.slides.slide import Pixels

Floats = NDArray[np.float32]


class Channels(NamedTuple):
    low: Floats
    high: Floats
    mean: Floats

    def divided(self, scales: Floats) -> "Channels":
        return Channels(self.low / scales, self.high / scales, self.mean / scales)


class Graph:
    """Nodes are taken from `nodes` in their order, and given back to `keep` with whatever they need before them."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._model = onnx.load(path, load_external_data=False)
        self._stored = {tensor.name: tensor for tensor in self._model.graph.initializer}
        self._kept: list[onnx.NodeProto] = []
        self.nodes = list(self._model.graph.node)
        self.output = self._model.graph.output[0].name

    def rank_of(self, name: str) -> int | None:
        """Return None unless it is a constant."""
        return len(self._stored[name].dims) if name in self._stored else None

    def constant(self, name: str) -> Floats:
        return np.array(to_array(self._stored[name], str(self._path.parent)))

    def run(self, names: list[str], patches: Pixels) -> Iterator[list[Floats]]:
        """Yield these tensors for each patch, from the graph as it was exported."""
        probed = onnx.load(self._path, load_external_data=False)
        probed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(self._path.parent))
        session = onnxruntime.InferenceSession(probed.SerializeToString(), options, providers=["CPUExecutionProvider"])
        return (session.run(names, {"pixels": patch[None]}) for patch in patches)

    def measure(self, names: Iterable[str], patches: Pixels, *, axis: int) -> dict[str, Channels]:
        """Return the values that each tensor's channels, which lie along `axis`, take on these patches."""
        names = list(dict.fromkeys(names))
        by_patch = [[_channels(own, axis) for own in tensors] for tensors in self.run(names, patches)]
        by_name = (np.array(own) for own in zip(*by_patch, strict=True))
        return {
            name: Channels(own[:, 0].min(axis=0), own[:, 1].max(axis=0), own[:, 2].mean(axis=0))
            for name, own in zip(names, by_name, strict=True)
        }

    def keep(self, node: onnx.NodeProto, inputs: Sequence[str]) -> None:
        node.input[:] = inputs
        self._kept.append(node)

    def add(self, kind: str, *inputs: str | ArrayLike, **attributes: int) -> str:
        """Append a node, and return the name of its result."""
        names = [one if isinstance(one, str) else self.store(one) for one in inputs]
        result = f"added_{len(self._kept)}"
        self._kept.append(onnx.helper.make_node(kind, names, [result], None, None, None, None, **attributes))
        return result

    def store(self, values: ArrayLike) -> str:
        name = f"stored_{len(self._stored)}"
        self._stored[name] = from_array(np.asarray(values), name)
        return name

    def as_integers(self, name: str, low: float, high: float) -> str:
        """Round a tensor to 256 steps from `low` to `high`, one of which is zero."""
        step = np.float32((max(high, 0) - min(low, 0)) / 255 + 1e-12)
        zero = np.uint8(round(-min(low, 0) / step))
        return self.add("DequantizeLinear", self.add("QuantizeLinear", name, step, zero), step, zero)

    def rounded(self, weight: Floats, steps: NDArray[np.floating], *, outputs_axis: int) -> tuple[str, Floats]:
        """Round each output's weights to its own steps. Return their name, and the errors."""
        by_output = np.moveaxis(weight, outputs_axis, 0)
        integers = np.moveaxis(whole := np.round(by_output / steps), 0, outputs_axis).astype(np.int8)
        name = self.add("DequantizeLinear", integers, steps.ravel(), np.zeros(steps.size, np.int8), axis=outputs_axis)
        return name, np.asarray(np.moveaxis(whole * steps, 0, outputs_axis) - weight, np.float32)

    def save(self, target: Path) -> None:
        used = dict.fromkeys(name for node in self._kept for name in node.input if name in self._stored)
        tensors = [from_array(self.constant(name), name) for name in used]
        result = onnx.ValueInfoProto(name=self.output, type=self._model.graph.output[0].type)
        graph = onnx.helper.make_graph(self._kept, "integers", self._model.graph.input, [result], tensors)
        model = onnx.helper.make_model(graph, opset_imports=self._model.opset_import, ir_version=self._model.ir_version)
        onnx.save(model, target, save_as_external_data=True, location=f"{target.name}.data")


def evening_scales(peaks: Floats, weights: Iterable[Floats]) -> Floats:
    """Return what to divide channels by, so that their values and the weights that read them share their loudness.

    Each of `weights` is shaped [outputs, channels, ...].
    """
    peaks = np.maximum(peaks, peaks.mean() / 4 + 1e-6)  # A channel that is quiet here may not be on real tissue.
    shares = [(np.abs(own) / largest_by_output(own)).swapaxes(0, 1).reshape(len(peaks), -1) for own in weights]
    reliance = np.max([own.mean(axis=1) for own in shares] or [peaks * 0], axis=0) + 1e-4
    return np.asarray(np.sqrt(peaks / reliance), np.float32)


def largest_by_output(weight: Floats) -> Floats:
    return np.asarray(np.abs(weight).max(axis=tuple(range(1, weight.ndim)), keepdims=True) + 1e-12)


def _channels(tensor: Floats, axis: int) -> Channels:
    rows = np.moveaxis(tensor, axis, -1).reshape(-1, tensor.shape[axis])
    return Channels(rows.min(axis=0), rows.max(axis=0), rows.mean(axis=0))
