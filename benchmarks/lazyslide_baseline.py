"""Run by bench_features.py in LazySlide's own environment: one slide to features, with our default encoder."""

import json
import sys
import time
from importlib.metadata import version

import lazyslide
import timm
import torch
from torchvision.transforms import v2

network = timm.create_model("resnet50.a1_in1k", pretrained=True, features_only=True, out_indices=(3,)).eval()
normalised = v2.Compose(
    [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
)

slide = lazyslide.open_wsi(sys.argv[1], reader="openslide")
lazyslide.pp.find_tissues(slide)
lazyslide.pp.tile_tissues(slide, 256, mpp=max(0.5, slide.properties.mpp))  # It refuses to enlarge.
started = time.perf_counter()  # Only its encoding is timed, so that no import or compilation counts against it.
features = lazyslide.tl.feature_extraction(
    slide,
    lambda batch: network(batch)[0].mean(dim=(2, 3)),
    model_name="resnet50",
    transform=normalised,
    pbar=False,
    return_features=True,
)
print(json.dumps([version("lazyslide"), len(features), len(features) / (time.perf_counter() - started)]))
