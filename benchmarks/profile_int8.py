"""Where the time of fast precision goes, by kind of layer and by the number type that OpenVINO ran it in."""

from collections import Counter

from wsi_assets.encoders.catalog import ENCODERS
from wsi_assets.encoders.int8 import openvino, quantised
from wsi_assets.encoders.weights import resolve
from wsi_assets.slides.synthetic import draw_patches

for name in ("resnet50_a1", "dinov2_small"):
    blueprint, weights = resolve(ENCODERS[name])
    settings = {"PERF_COUNT": True, "INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    compiled = openvino.Core().compile_model(quantised(blueprint, weights), "CPU", settings)
    request, seconds = compiled.create_infer_request(), Counter()
    for patch in draw_patches(16, blueprint.input_px):
        request.infer([patch[None]])
    for layer in request.profiling_info:
        seconds[layer.node_type, layer.exec_type] += layer.real_time.total_seconds()
    print(f"{name}: {1000 * seconds.total():.0f} ms a patch, on one core.")
    for (kind, kernel), own in seconds.most_common(8):
        print(f"  {own / seconds.total():4.0%} {kind}, {kernel}")
