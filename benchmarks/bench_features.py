"""Slide to features: our tasks against the encoder alone, the usual loop and LazySlide, on one slide of real tissue."""

import json
import subprocess
import sys
import venv

import h5py
import numpy as np
from common import HERE, WORK, encoder_alone, fresh_study, timed, watch

from wsi_assets.engine.workers import perform
from wsi_assets.pipeline.plan.study import Plan

STUDY = WORK / "features"


def our_tasks():
    """Segment, cut and encode each slide, in a process of its own. The first slide is tiny, and loads the encoder."""
    tasks = Plan.of(STUDY).tasks
    for slide in ("first", "timed"):
        seconds, _ = timed(lambda slide=slide: [perform(task) for task in tasks if task.subject == slide])
    (STUDY / "seconds").write_text(str(seconds))


def ours(path, precision):
    from glas_layouts import big_slide  # The timed process does not need it.

    fresh_study(
        STUDY.name,
        f"encoders.resnet50_a1.precision = '{precision}'\n"
        'cohorts.one = { labels = "labels.csv", slides = ".", encoders = ["resnet50_a1"] }',
    )
    (STUDY / "labels.csv").write_text("case_id,slide_id\np,first\np,timed\n")
    (STUDY / "first.tiff").symlink_to(big_slide(2, 2).resolve())
    (STUDY / "timed.tiff").symlink_to(path.resolve())
    cold_seconds, peak_gb = watch([sys.executable, __file__, "ours"])
    *_, stored = (task.output for task in Plan.of(STUDY).tasks if task.stage.name == "features")
    with h5py.File(stored.path) as file:
        coords, features = file["coords"][()].tolist(), file["features"][()]
    rate = len(coords) / float((STUDY / "seconds").read_text())
    print(
        f"{len(coords)} patches, {stored.summary().runtime}: {rate:.1f} a second, or "
        f"{len(coords) / cold_seconds:.1f} with the process's start, in {peak_gb:.2f} GB."
    )
    return rate, coords, features


def usual_loop(path, coords):
    import openslide
    import timm
    import torch
    from torchvision.transforms.functional import normalize, to_tensor

    model = timm.create_model("resnet50.a1_in1k", pretrained=True, features_only=True, out_indices=(3,)).eval()
    slide = openslide.OpenSlide(path)

    @torch.inference_mode()
    def encode(some):
        patches = [slide.read_region((x, y), 0, (256, 256)).convert("RGB") for x, y in some]
        batch = normalize(torch.stack(list(map(to_tensor, patches))), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        return model(batch)[0].mean(dim=(2, 3))

    seconds, batches = timed(lambda: [encode(coords[start : start + 256]) for start in range(0, len(coords), 256)])
    return len(coords) / seconds, torch.cat(batches).numpy()


def lazyslide(path):
    if not (installed := WORK / "lazyslide/installed").exists():
        venv.create(installed.parent, with_pip=True)
        subprocess.run([installed.parent / "bin/pip", "install", "--quiet", "lazyslide"], check=True)
        installed.touch()
    printed = subprocess.check_output([installed.parent / "bin/python", HERE / "lazyslide_baseline.py", path])
    return json.loads(printed.splitlines()[-1])


def compare(path):
    from wsi_assets.encoders.encoder import centred_cosine

    exact_rate, coords, exact = ours(path, "exact")
    print(f"The encoder alone: {(rate := encoder_alone()):.1f} a second. Exact reaches {exact_rate / rate:.0%} of it.")
    fast_rate, _, fast = ours(path, "fast")
    print(f"Fast against exact: ratio {fast_rate / exact_rate:.2f}, centred cosine {centred_cosine(fast, exact):.4f}.")
    rate, usual = usual_loop(path, coords)
    print(f"The usual loop: {rate:.1f} a second. Ratio {exact_rate / rate:.2f}.")
    print(f"Its features differ from ours by at most {np.abs(exact - usual).max():.1e}.")
    version, patches, rate = lazyslide(path)
    print(f"LazySlide {version}: {patches} patches, {rate:.1f} a second.")
    print(f"Exact is {exact_rate / rate:.2f} times as quick, and fast {fast_rate / rate:.2f} times.")


if sys.argv[1:] == ["ours"]:
    our_tasks()
elif __name__ == "__main__":
    from glas_layouts import big_slide

    for precision in ("exact", "fast"):  # An encoder is exported once per user.
        ours(big_slide(2, 3), precision)
    compare(big_slide(9, 9))
