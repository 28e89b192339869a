"""Quantise a network to int8, if its features stay faithful, and run it on an x86 CPU with OpenVINO."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
import openvino
from numpy.typing import ArrayLike, NDArray
from onnx.numpy_helper import from_array, to_array

from wsi_assets.bags.provenance import INT8
from wsi_assets.encoders.catalog import Blueprint
from wsi_assets.encoders.encoder import Encoder, Features, centred_cosine
from wsi_assets.encoders.onnx_encoder import NoExportError, OnnxEncoder, cached_export, exported
from wsi_assets.grouping import grouped, linked
from wsi_assets.slides.slide import Pixels
from wsi_assets.slides.synthetic import draw_patches

Floats = NDArray[np.float32]
_SCALE_KEEPING = {"Relu", "MaxPool", "AveragePool", "Add", "ReduceMean", "Reshape", "Gather"}
"""Scaling a channel before one of these is the same as scaling it after. The last two only flatten a mean."""
_NORMALISING = {"Transpose", "Cast", "Sub", "Div"}
_PATCHES = 32
_LEAST_COSINE = 0.98


class OpenVinoEncoder(Encoder):
    """One patch per call and one call per core, as in ONNX Runtime."""

    def __init__(self, blueprint: Blueprint, model: Path, *, cores: int) -> None:
        super().__init__(blueprint, "openvino cpu", INT8, streams=cores)
        settings = {
            "NUM_STREAMS": cores,
            "INFERENCE_NUM_THREADS": cores,
            "ENABLE_HYPER_THREADING": True,
            "ENABLE_CPU_PINNING": False,  # Two workers would be pinned to the same cores.
            "INFERENCE_PRECISION_HINT": "f32",  # What stays in float would otherwise be bfloat16 on some CPUs.
        }
        self._compiled = openvino.Core().compile_model(model, "CPU", settings)
        # Its bindings look NumPy up on first use, and deadlock if two threads do so at once.
        self(np.zeros((1, blueprint.input_px, blueprint.input_px, 3), np.uint8))

    def __call__(self, pixels: Pixels) -> Features:
        request = self._compiled.create_infer_request()
        request.start_async([pixels])
        request.wait()
        return np.array(request.get_output_tensor().data)


def quantised(blueprint: Blueprint, weights: Path) -> Path | None:
    """Return None where the network has no faithful 8-bit form. Processors differ in how their sums overflow."""
    try:
        model = cached_export(partial(_quantise, blueprint, weights), blueprint, INT8, processor())
    except NoExportError:
        return None
    return model if model.exists() else None


def _quantise(blueprint: Blueprint, weights: Path, target: Path) -> None:
    """Calibrate on synthetic patches, so that features never depend on a cohort, and check on others."""
    exact = exported(blueprint, weights)
    graph = _Graph(exact)
    calibrating, checking = np.array_split(draw_patches(_PATCHES, blueprint.input_px), 2)
    if _is_resnet(graph):
        _rewrite_resnet(graph, calibrating)
    elif any(_is_linear(graph, node) for node in graph.nodes):
        _rewrite_linear_layers(graph, calibrating)
    else:
        return
    graph.save(target)
    expected = np.concatenate(list(map(OnnxEncoder(blueprint, exact, cores=1), checking[:, None])))
    found = np.concatenate(list(map(OpenVinoEncoder(blueprint, target, cores=1), checking[:, None])))
    if not centred_cosine(found, expected) >= _LEAST_COSINE:
        for file in target.parent.glob(f"{target.name}*"):
            file.unlink()


def processor() -> str:
    return str(openvino.Core().get_property("CPU", "FULL_DEVICE_NAME"))


class _Channels(NamedTuple):
    low: Floats
    high: Floats
    mean: Floats


class _Graph:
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

    def measure(self, names: Iterable[str], patches: Pixels, *, axis: int) -> dict[str, _Channels]:
        """Return the values that each tensor's channels, which lie along `axis`, take on these patches."""
        names = list(dict.fromkeys(names))
        by_patch = [[_channels(own, axis) for own in tensors] for tensors in self.run(names, patches)]
        by_name = (np.array(own) for own in zip(*by_patch, strict=True))
        return {
            name: _Channels(own[:, 0].min(axis=0), own[:, 1].max(axis=0), own[:, 2].mean(axis=0))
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

    def in_8_bits(self, name: str, low: float, high: float) -> str:
        """Round a tensor to 256 steps from `low` to `high`, one of which is zero."""
        step = np.float32((max(high, 0) - min(low, 0)) / 255 + 1e-12)
        zero = np.uint8(round(-min(low, 0) / step))
        return self.add("DequantizeLinear", self.add("QuantizeLinear", name, step, zero), step, zero)

    def rounded(self, weight: Floats, steps: NDArray[np.floating], *, outputs_axis: int) -> tuple[str, Floats]:
        """Round each output's weights to its own steps. Return their name, and the errors."""
        by_output = np.moveaxis(weight, outputs_axis, 0)
        whole = np.round(by_output / steps)
        in_int8 = np.moveaxis(whole, 0, outputs_axis).astype(np.int8)
        name = self.add("DequantizeLinear", in_int8, steps.ravel(), np.zeros(steps.size, np.int8), axis=outputs_axis)
        return name, np.asarray(np.moveaxis(whole * steps, 0, outputs_axis) - weight, np.float32)

    def save(self, target: Path) -> None:
        used = dict.fromkeys(name for node in self._kept for name in node.input if name in self._stored)
        tensors = [from_array(self.constant(name), name) for name in used]
        result = onnx.ValueInfoProto(name=self.output, type=self._model.graph.output[0].type)
        graph = onnx.helper.make_graph(self._kept, "int8", self._model.graph.input, [result], tensors)
        model = onnx.helper.make_model(graph, opset_imports=self._model.opset_import, ir_version=self._model.ir_version)
        onnx.save(model, target, save_as_external_data=True, location=f"{target.name}.data")


def _evening_scales(peaks: Floats, weights: Iterable[Floats]) -> Floats:
    """Return what to divide channels by, so that their values and the weights that read them share their loudness.

    Each of `weights` is shaped [outputs, channels, ...].
    """
    peaks = np.maximum(peaks, peaks.mean() / 4 + 1e-6)  # A channel that is quiet here may not be on real tissue.
    shares = [(np.abs(own) / _largest_by_output(own)).swapaxes(0, 1).reshape(len(peaks), -1) for own in weights]
    reliance = np.max([own.mean(axis=1) for own in shares] or [peaks * 0], axis=0) + 1e-4
    return np.asarray(np.sqrt(peaks / reliance), np.float32)


def _largest_by_output(weight: Floats) -> Floats:
    return np.asarray(np.abs(weight).max(axis=tuple(range(1, weight.ndim)), keepdims=True) + 1e-12)


def _channels(tensor: Floats, axis: int) -> _Channels:
    rows = np.moveaxis(tensor, axis, -1).reshape(-1, tensor.shape[axis])
    return _Channels(rows.min(axis=0), rows.max(axis=0), rows.mean(axis=0))


def _rewrite_linear_layers(graph: _Graph, patches: Pixels) -> None:
    """A transformer's attention, norms and residual stream stay in float.

    Each token gets its own scale as it runs. Tokens differ widely, and real tissue goes beyond synthetic patches.
    """
    weights_of = grouped((node.input[0], node.input[1]) for node in graph.nodes if _is_linear(graph, node))
    measured = graph.measure(weights_of, patches, axis=-1)
    _drop_guards_of_attention(graph)
    _resize_positions_once(graph, patches[:1])
    rounded: dict[str, tuple[str, str, Floats]] = {}
    drifts: dict[str, Floats] = {}
    for node in graph.nodes:
        inputs = list(node.input)
        if _is_linear(graph, node):
            read = inputs[0]
            if read not in rounded:
                rounded[read] = _round_tokens(graph, read, measured[read], weights_of[read])
            tokens, peaks, scales = rounded[read]
            weight = graph.constant(inputs[1]) * scales[:, None]
            name, errors = graph.rounded(weight, _steps(weight.T), outputs_axis=1)
            node.op_type, inputs = "Mul", [graph.add("MatMul", tokens, name), peaks]
            drifts[node.output[0]] = measured[read].mean / scales @ errors
        elif node.op_type == "Add" and inputs[0] in drifts and graph.rank_of(inputs[1]) == 1:
            inputs[1] = graph.store(graph.constant(inputs[1]) - drifts[inputs[0]])
        graph.keep(node, inputs)


def _round_tokens(graph: _Graph, name: str, channels: _Channels, weights: list[str]) -> tuple[str, str, Floats]:
    """Return the rounded tensor, what each token was divided by, and what each channel was."""
    scales = _evening_scales(np.maximum(channels.high, -channels.low), (graph.constant(own).T for own in weights))
    evened = graph.add("Mul", name, 1 / scales)
    peaks = graph.add("Max", graph.add("ReduceMax", graph.add("Abs", evened), np.array([-1])), np.float32(1e-12))
    return graph.in_8_bits(graph.add("Div", evened, peaks), -128 / 127, 1), peaks, scales


def _is_linear(graph: _Graph, node: onnx.NodeProto) -> bool:
    return node.op_type == "MatMul" and graph.rank_of(node.input[1]) == 2


def _steps(weight: Floats) -> Floats:
    """Without VNNI, a CPU adds two neighbouring products in 16 bits. These steps keep that sum from overflowing."""
    pairs = weight[:, :-1:2] + weight[:, 1::2]
    return np.asarray(np.maximum(_largest_by_output(weight), _largest_by_output(pairs)) / 127, np.float32)


def _drop_guards_of_attention(graph: _Graph) -> None:
    """The export guards against a token that may attend to nothing. No patch has one, and the guard is slow."""
    writers = {node.output[0]: node for node in graph.nodes}
    for node in graph.nodes:
        if node.op_type == "Where" and (test := writers.get(node.input[0])) and test.op_type == "IsNaN":
            node.op_type, node.input[:] = "Identity", node.input[2:]


def _resize_positions_once(graph: _Graph, patch: Pixels) -> None:
    """DINOv2 fits its position embedding to the patch, which would take OpenVINO seconds at every start."""
    varying = {"pixels"}
    for node in graph.nodes:
        if varying.intersection(node.input):
            varying.update(node.output)
        elif node.op_type == "Resize":
            ((resized,),) = graph.run(list(node.output), patch)
            node.op_type, node.input[:] = "Identity", [graph.store(resized)]
            del node.attribute[:]


def _is_resnet(graph: _Graph) -> bool:
    kinds = [node.op_type for node in graph.nodes]
    has_groups = any(stated.name == "group" and stated.i > 1 for node in graph.nodes for stated in node.attribute)
    after_normalising = kinds[next(index for index, kind in enumerate(kinds) if kind not in _NORMALISING) :]
    return not has_groups and "Conv" in kinds and set(after_normalising) <= {"Conv", *_SCALE_KEEPING}


def _rewrite_resnet(graph: _Graph, patches: Pixels) -> None:
    """The first convolution stays in float, since rounding it ruins the features.

    The scales that even out the channels go into the weights on both sides, so they cost nothing.
    """
    convolutions = [node for node in graph.nodes if node.op_type == "Conv"]
    measured = graph.measure((node.input[0] for node in convolutions[1:]), patches, axis=1)
    scales = _scales(graph, convolutions, measured)
    rounded_as: dict[str, str] = {}
    for node in graph.nodes:
        inputs = [rounded_as.get(name, name) for name in node.input]
        if node.op_type == "Conv":
            weight, *given = map(graph.constant, node.input[1:])
            written = scales.get(node.output[0], np.ones(len(weight), np.float32))
            weight, bias = weight / written[:, None, None, None], (given[0] if given else 0) / written
            if node is convolutions[0]:
                inputs[1:] = graph.store(weight), graph.store(bias)
            else:
                read = scales[node.input[0]]
                weight *= read[:, None, None]
                name, errors = graph.rounded(weight, _largest_by_output(weight) / 127, outputs_axis=0)
                inputs[1:] = name, graph.store(bias - errors.sum(axis=(2, 3)) @ (measured[node.input[0]].mean / read))
        graph.keep(node, inputs)
        if (name := node.output[0]) in measured:
            low, high = measured[name].low / scales[name], measured[name].high / scales[name]
            rounded_as[name] = graph.in_8_bits(name, low.min(), high.max())
    if graph.output in scales:
        graph.output = graph.add("Mul", graph.output, scales[graph.output])


def _scales(graph: _Graph, convolutions: list[onnx.NodeProto], measured: Mapping[str, _Channels]) -> dict[str, Floats]:
    """Tensors that no convolution parts, such as all those along a residual stream, must be scaled together."""
    between = (node for node in graph.nodes if node.op_type in _SCALE_KEEPING)
    touching = ([*node.output, *(name for name in node.input if graph.rank_of(name) is None)] for node in between)
    scales: dict[str, Floats] = {}
    for joined in linked([*touching, *(node.output for node in convolutions)]):
        if readers := [node for node in convolutions[1:] if node.input[0] in joined]:
            peaks = np.max([measured[node.input[0]].high for node in readers], axis=0)
            scales |= dict.fromkeys(joined, _evening_scales(peaks, (graph.constant(node.input[1]) for node in readers)))
    return scales
