"""Slide to features: `wsi-assets run`'s own tasks against the usual loop, on the same patches."""

import shutil
import sys
import time

import h5py
import numpy as np
from common import WORK, watch

from wsi_assets.plan.study import Plan
from wsi_assets.stages.task import perform

STUDY = WORK / "features"


def ours():
    """Segment, cut, load the encoder and encode, in a process of its own."""
    for task in Plan.of(STUDY).tasks():
        perform(task)


def usual_loop(path, coords):
    import openslide
    import timm
    import torch
    from torchvision.transforms.functional import normalize, to_tensor

    model = timm.create_model("resnet50.a1_in1k", pretrained=True, features_only=True, out_indices=(3,)).eval()
    slide, features, started = openslide.OpenSlide(path), [], time.perf_counter()
    with torch.inference_mode():
        for start in range(0, len(coords), 256):
            patches = [slide.read_region((x, y), 0, (256, 256)).convert("RGB") for x, y in coords[start : start + 256]]
            batch = normalize(torch.stack(list(map(to_tensor, patches))), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
            features.append(model(batch)[0].mean(dim=(2, 3)))
    return torch.cat(features).numpy(), time.perf_counter() - started


def measure(path):
    shutil.rmtree(STUDY, ignore_errors=True)
    STUDY.mkdir()
    (STUDY / "labels.csv").write_text(f"case_id,slide_id\np,{path.stem}\n")
    (STUDY / path.name).symlink_to(path.resolve())
    (STUDY / "study.toml").write_text(
        'cohorts.one = { labels = "labels.csv", slides = ".", encoders = ["resnet50_a1"] }'
    )
    return watch([sys.executable, __file__, "ours"])


if __name__ == "__main__" and sys.argv[1:] == ["ours"]:
    ours()
elif __name__ == "__main__":
    from glas_layouts import big_slide

    measure(big_slide(1, 1))  # Exports the encoder, which happens once per user.
    seconds, peak_gb = measure(path := big_slide(13, 14))
    with h5py.File(Plan.of(STUDY).tasks()[-1].artifact.folder / "features.h5") as file:
        coords, features = file["coords"][()].tolist(), file["features"][()]
    expected, usual_seconds = usual_loop(path, coords)
    print(
        f"{len(coords)} patches. Ours, from a cold process: {len(coords) / seconds:.1f} a second, in {peak_gb:.2f} GB."
    )
    print(f"The usual loop, once its model is loaded: {len(coords) / usual_seconds:.1f} a second.")
    print(f"Ratio {usual_seconds / seconds:.1f}. Features differ by at most {np.abs(features - expected).max():.1e}.")
