"""Write a network's 8-bit form, if it has a faithful one."""

from pathlib import Path

import numpy as np

from wsi_assets.encoders.encoder import centred_cosine
from wsi_assets.encoders.integers.graph import Graph
from wsi_assets.encoders.integers.linear_layers import has_linear_layers, rewrite_linear_layers
from wsi_assets.encoders.integers.resnets import is_resnet, rewrite_resnet
from wsi_assets.encoders.onnx_encoder import OnnxEncoder
from wsi_assets.encoders.openvino_encoder import OpenVinoEncoder
from wsi_assets.encoders.weights import Blueprint
from wsi_assets.slides.synthetic import draw_patches

_PATCHES = 32
_LEAST_COSINE = 0.98


def quantise(blueprint: Blueprint, exact: Path, target: Path) -> None:
    """Calibrate on synthetic patches, so that features never depend on a cohort, and check on others."""
    graph = Graph(exact)
    if not (is_resnet(graph) or has_linear_layers(graph)):
        return
    calibrating, checking = np.array_split(draw_patches(_PATCHES, blueprint.input_px), 2)
    (rewrite_resnet if is_resnet(graph) else rewrite_linear_layers)(graph, calibrating)
    graph.save(target)
    expected = np.concatenate(list(map(OnnxEncoder(blueprint, exact, cores=1), checking[:, None])))
    found = np.concatenate(list(map(OpenVinoEncoder(blueprint, target, cores=1), checking[:, None])))
    if not centred_cosine(found, expected) >= _LEAST_COSINE:
        for file in target.parent.glob(f"{target.name}*"):
            file.unlink()
