"""A transformer's linear layers in integers. Its attention, norms and residual stream stay in float.

Each token gets its own scale as it runs. Tokens differ widely, and real tissue goes beyond synthetic patches.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import onnx

from wsi_assets.encoders.integers.graph import Channels, Floats, Graph, evening_scales, largest_by_output
from wsi_assets.slides.slide import Pixels


class _Tokens(NamedTuple):
    integers: str
    peaks: str
    """What each token was divided by."""
    scales: Floats
    """What each channel was divided by."""


def has_linear_layers(graph: Graph) -> bool:
    return any(_is_linear(graph, node) for node in graph.nodes)


def rewrite_linear_layers(graph: Graph, patches: Pixels) -> None:
    weights_of = defaultdict(list)
    for node in graph.nodes:
        if _is_linear(graph, node):
            weights_of[node.input[0]].append(node.input[1])
    measured = graph.measure(weights_of, patches, axis=-1)
    _drop_guards_of_attention(graph)
    _resize_positions_once(graph, patches[:1])
    rounded: dict[str, _Tokens] = {}
    drifts: dict[str, Floats] = {}
    for node in graph.nodes:
        inputs = list(node.input)
        if _is_linear(graph, node):
            if (read := inputs[0]) not in rounded:
                rounded[read] = _round_tokens(graph, read, measured[read], weights_of[read])
            tokens, peaks, scales = rounded[read]
            weight = graph.constant(inputs[1]) * scales[:, None]
            name, errors = graph.rounded(weight, _steps(weight.T), outputs_axis=1)
            node.op_type, inputs = "Mul", [graph.add("MatMul", tokens, name), peaks]
            drifts[node.output[0]] = measured[read].mean / scales @ errors
        elif node.op_type == "Add" and inputs[0] in drifts and graph.rank_of(inputs[1]) == 1:
            inputs[1] = graph.store(graph.constant(inputs[1]) - drifts[inputs[0]])
        graph.keep(node, inputs)


def _round_tokens(graph: Graph, name: str, channels: Channels, weights: list[str]) -> _Tokens:
    scales = evening_scales(np.maximum(channels.high, -channels.low), (graph.constant(own).T for own in weights))
    evened = graph.add("Mul", name, 1 / scales)
    peaks = graph.add("Max", graph.add("ReduceMax", graph.add("Abs", evened), np.array([-1])), np.float32(1e-12))
    return _Tokens(graph.as_integers(graph.add("Div", evened, peaks), -128 / 127, 1), peaks, scales)


def _is_linear(graph: Graph, node: onnx.NodeProto) -> bool:
    return node.op_type == "MatMul" and graph.rank_of(node.input[1]) == 2


def _steps(weight: Floats) -> Floats:
    """Without VNNI, a CPU adds two neighbouring products in 16 bits. These steps keep that sum from overflowing."""
    pairs = weight[:, :-1:2] + weight[:, 1::2]
    return np.asarray(np.maximum(largest_by_output(weight), largest_by_output(pairs)) / 127, np.float32)


def _drop_guards_of_attention(graph: Graph) -> None:
    """The export guards against a token that may attend to nothing. No patch has one, and the guard is slow."""
    writers = {node.output[0]: node for node in graph.nodes}
    for node in graph.nodes:
        if node.op_type == "Where" and (test := writers.get(node.input[0])) and test.op_type == "IsNaN":
            node.op_type, node.input[:] = "Identity", node.input[2:]


def _resize_positions_once(graph: Graph, patch: Pixels) -> None:
    """DINOv2 fits its position embedding to the patch, which would take OpenVINO seconds at every start."""
    varying = {"pixels"}
    for node in graph.nodes:
        if varying.intersection(node.input):
            varying.update(node.output)
        elif node.op_type == "Resize":
            ((resized,),) = graph.run(list(node.output), patch)
            node.op_type, node.input[:] = "Identity", [graph.store(resized)]
            del node.attribute[:]
