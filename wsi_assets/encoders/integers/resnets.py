"""A ResNet in integers. Its first convolution stays in float, since rounding it ruins the features."""

from collections.abc import Iterable, Mapping

import numpy as np
import onnx

from wsi_assets.encoders.integers.graph import Channels, Floats, Graph, evening_scales, largest_by_output
from wsi_assets.slides.slide import Pixels

_SCALE_KEEPING = {"Relu", "MaxPool", "AveragePool", "Add", "ReduceMean", "Reshape", "Gather"}
"""Scaling a channel before one of these is the same as scaling it after. The last two only flatten a mean."""
_NORMALISING = {"Transpose", "Cast", "Sub", "Div"}


def is_resnet(graph: Graph) -> bool:
    kinds = [node.op_type for node in graph.nodes]
    grouped = any(stated.name == "group" and stated.i > 1 for node in graph.nodes for stated in node.attribute)
    after_normalising = kinds[next(index for index, kind in enumerate(kinds) if kind not in _NORMALISING) :]
    return not grouped and "Conv" in kinds and set(after_normalising) <= {"Conv", *_SCALE_KEEPING}


def rewrite_resnet(graph: Graph, patches: Pixels) -> None:
    """The scales that even out the channels go into the weights on both sides, so they cost nothing."""
    first, *convolutions = (node for node in graph.nodes if node.op_type == "Conv")
    measured = graph.measure((node.input[0] for node in convolutions), patches, axis=1)
    scales = _scales(graph, convolutions, measured)
    in_integers: dict[str, str] = {}
    for node in graph.nodes:
        inputs = [in_integers.get(name, name) for name in node.input]
        if node.op_type == "Conv":
            weight, *given = map(graph.constant, node.input[1:])
            written = scales.get(node.output[0], np.ones(len(weight), np.float32))
            weight, bias = weight / written[:, None, None, None], (given[0] if given else 0) / written
            if node is first:
                inputs[1:] = graph.store(weight), graph.store(bias)
            else:
                read = scales[node.input[0]]
                weight *= read[:, None, None]
                name, errors = graph.rounded(weight, largest_by_output(weight) / 127, outputs_axis=0)
                inputs[1:] = name, graph.store(bias - errors.sum(axis=(2, 3)) @ (measured[node.input[0]].mean / read))
        graph.keep(node, inputs)
        if (name := node.output[0]) in measured:
            low, high, _ = measured[name].divided(scales[name])
            in_integers[name] = graph.as_integers(name, low.min(), high.max())
    if graph.output in scales:
        graph.output = graph.add("Mul", graph.output, scales[graph.output])


def _scales(graph: Graph, convolutions: list[onnx.NodeProto], measured: Mapping[str, Channels]) -> dict[str, Floats]:
    scales: dict[str, Floats] = {}
    for joined in _joined_tensors(graph.nodes):
        if readers := [node for node in convolutions if node.input[0] in joined]:
            peaks = np.max([measured[node.input[0]].high for node in readers], axis=0)
            scales |= dict.fromkeys(joined, evening_scales(peaks, (graph.constant(node.input[1]) for node in readers)))
    return scales


def _joined_tensors(nodes: Iterable[onnx.NodeProto]) -> set[frozenset[str]]:
    """Group the tensors whose channels must be scaled together, such as all those along a residual stream."""
    group_of: dict[str, frozenset[str]] = {}
    for node in (node for node in nodes if node.op_type not in _NORMALISING):
        inputs = () if node.op_type == "Conv" else node.input
        group = frozenset(node.output).union(*(group_of.get(name, ()) for name in inputs))
        group_of |= dict.fromkeys(group, group)
    return set(group_of.values())
