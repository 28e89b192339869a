"""Turn an exported ResNet into 8-bit integers without spoiling its features.

Plain quantisation does spoil them: a few loud channels set every range, and rounded weights shift every mean. So
channels are evened out and biases corrected first, and the first convolution stays in float.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx.numpy_helper import from_array, to_array
from onnxruntime import quantization

from wsi_assets.slides.slide import Pixels

Floats = NDArray[np.float32]

_SCALE_KEEPING = {"Relu", "MaxPool", "Add", "ReduceMean", "Reshape", "Gather"}
"""Scaling a channel before one of these is the same as scaling it after. The last two only flatten a mean."""
_NORMALISING = {"Transpose", "Cast", "Sub", "Div"}
_LEAST_COSINE = 0.98


@dataclass
class _Convolution:
    node: onnx.NodeProto
    weight: Floats
    bias: Floats
    input_mean: Floats


class _Patches(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, patches: Pixels) -> None:
        self._feeds = ({"pixels": patch[None]} for patch in patches)

    def get_next(self) -> dict[str, Pixels] | None:
        return next(self._feeds, None)


def quantise(exact: Path, target: Path, patches: Pixels) -> bool:
    """Calibrate on half of `patches`. Return whether `target` was written, and is faithful on the other half."""
    if not _is_plain_resnet(onnx.load(exact, load_external_data=False).graph):
        return False
    model, (calibrating, checking) = onnx.load(exact), np.array_split(patches, 2)
    expected = _features(model, checking)
    convolutions = _convolutions(model, calibrating)
    output_scales = _even_out(model, convolutions, calibrating)
    for convolution in convolutions[1:]:
        _round_weights(convolution)
    _store(model.graph, convolutions, output_scales)
    logging.disable(logging.WARNING)  # It advises a preprocessing that the exporter has done.
    try:
        quantization.quantize_static(
            model,
            target,
            _Patches(calibrating),
            quant_format=quantization.QuantFormat.QOperator,
            op_types_to_quantize=["Conv", "Add", "Relu", "MaxPool"],
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            nodes_to_exclude=[convolutions[0].node.name],
        )
    finally:
        logging.disable(logging.NOTSET)
    return centred_cosine(_features(onnx.load(target), checking), expected) >= _LEAST_COSINE


def centred_cosine(features: Floats, exact: Floats) -> float:
    """All patches share most of their feature, so a raw cosine would hide damage."""
    ours, theirs = features - exact.mean(axis=0), exact - exact.mean(axis=0)
    return float(np.mean(np.vecdot(ours, theirs) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)))


def _is_plain_resnet(graph: onnx.GraphProto) -> bool:
    kinds = [node.op_type for node in graph.node]
    grouped = any(stated.name == "group" and stated.i > 1 for node in graph.node for stated in node.attribute)
    after_normalising = kinds[next(index for index, kind in enumerate(kinds) if kind not in _NORMALISING) :]
    return not grouped and "Conv" in kinds and set(after_normalising) <= {"Conv", *_SCALE_KEEPING}


def _convolutions(model: onnx.ModelProto, patches: Pixels) -> list[_Convolution]:
    nodes = [node for node in model.graph.node if node.op_type == "Conv"]
    stored = {tensor.name: to_array(tensor) for tensor in model.graph.initializer}
    means = _per_channel(model, [node.input[0] for node in nodes], patches, np.mean)
    convolutions = []
    for node in nodes:
        weight, *bias = (stored[name].copy() for name in node.input[1:])
        convolutions.append(
            _Convolution(node, weight, bias[0] if bias else 0 * weight[:, 0, 0, 0], means[node.input[0]].copy())
        )
    return convolutions


def _even_out(model: onnx.ModelProto, convolutions: Sequence[_Convolution], patches: Pixels) -> Floats:
    """Share each channel's loudness between its values and the weights that read it. Return the output's scales."""
    peaks = _per_channel(
        model, [node.output[0] for node in model.graph.node if node.op_type == "Relu"], patches, np.max
    )
    for joined in _joined_tensors(model.graph):
        readers = [one for one in convolutions if one.node.input[0] in joined]
        peak = np.max([peaks[name] for name in joined & peaks.keys()], axis=0)
        peak = np.maximum(peak, peak.mean() / 4 + 1e-6)  # A channel that is quiet here may not be on real tissue.
        reliance = np.max([_weight_shares(one.weight) for one in readers] or [peak * 0], axis=0) + 1e-4
        scales = np.sqrt(peak / reliance)
        for writer in (one for one in convolutions if one.node.output[0] in joined):
            writer.weight /= scales[:, None, None, None]
            writer.bias /= scales
        for reader in readers:
            reader.weight *= scales[:, None, None]
            reader.input_mean /= scales
        if model.graph.output[0].name in joined:
            output_scales: Floats = scales
    return output_scales


def _joined_tensors(graph: onnx.GraphProto) -> list[frozenset[str]]:
    """Group the tensors whose channels must be scaled together, such as all those along a residual stream."""
    group_of: dict[str, frozenset[str]] = {}
    for node in (node for node in graph.node if node.op_type not in _NORMALISING):
        inputs = () if node.op_type == "Conv" else node.input
        group = frozenset(node.output).union(*(group_of.get(name, ()) for name in inputs))
        group_of |= dict.fromkeys(group, group)
    return list(dict.fromkeys(group_of.values()))


def _weight_shares(weight: Floats) -> Floats:
    """Return how much of the integers' range each input channel's weights use."""
    return np.asarray((np.abs(weight) / _largest(weight)).mean(axis=(0, 2, 3)))


def _round_weights(convolution: _Convolution) -> None:
    step = _largest(convolution.weight) / 127
    rounded = np.round(convolution.weight / step) * step
    convolution.bias -= (rounded - convolution.weight).sum(axis=(2, 3)) @ convolution.input_mean
    convolution.weight[:] = rounded


def _largest(weight: Floats) -> Floats:
    return np.asarray(np.abs(weight).max(axis=(1, 2, 3), keepdims=True) + 1e-12)


def _store(graph: onnx.GraphProto, convolutions: Sequence[_Convolution], output_scales: Floats) -> None:
    replaced = {name for one in convolutions for name in one.node.input[1:]}
    for tensor in [tensor for tensor in graph.initializer if tensor.name in replaced]:
        graph.initializer.remove(tensor)
    for one in convolutions:
        one.node.input[1:] = names = [f"{one.node.name}.weight", f"{one.node.name}.bias"]
        graph.initializer.extend(map(from_array, (one.weight, one.bias), names))
    graph.initializer.append(from_array(output_scales, "output_scales"))
    graph.node.append(onnx.helper.make_node("Mul", [graph.output[0].name, "output_scales"], ["features"]))
    graph.output[0].name = "features"


def _per_channel(
    model: onnx.ModelProto, names: Sequence[str], patches: Pixels, summarise: Callable[..., Floats]
) -> dict[str, Floats]:
    probed, names = onnx.ModelProto(), list(dict.fromkeys(names))
    probed.CopyFrom(model)
    probed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = onnxruntime.InferenceSession(probed.SerializeToString())
    by_patch = [
        [summarise(tensor, axis=(0, 2, 3)) for tensor in session.run(names, {"pixels": patch[None]})]
        for patch in patches
    ]
    return {name: summarise(own, axis=0) for name, own in zip(names, zip(*by_patch, strict=True), strict=True)}


def _features(model: onnx.ModelProto, patches: Pixels) -> Floats:
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return np.concatenate([session.run(None, {"pixels": patch[None]})[0] for patch in patches])
