"""From the file to stored features with an encoder that does nothing, against the baseline release.

    python benchmarks/bench_feed.py [speed] [whole] [cores] [memory] [agreement]

`speed` is at 0.263 µm/px, where a patch is 487 pixels wide, and `whole` at 0.25, where it is exactly 512.
"""

import json
import shutil
import subprocess
import sys
from functools import cache

import h5py
import numpy as np
from biopsy_at_40x import BIOPSY, MPP, biopsy_at_40x
from common import BASELINE, DATA, HERE, baseline_checkout, fresh_study, watch

from wsi_assets.encoders.encoder import centred_cosine

REAL_40X = DATA / "slides/tcga-cr-7395-01a-01-ts1.svs"


def command(name, timed, *, warm=(), cores=2, precision="exact", encoder="idle", more=""):
    study = fresh_study(f"feed_{name}_{precision}", f"encoders.resnet50_a1.precision = '{precision}'\n")
    for cohort, paths in {"warm": warm, "timed": timed}.items():
        if paths:
            with (study / "study.toml").open("a") as file:
                file.write(f"[cohorts.{cohort}]\nlabels = '{cohort}.csv'\nslides = '{cohort}'\n")
                file.write(f"encoders = ['resnet50_a1']\n{more}\n")
            (study / f"{cohort}.csv").write_text("case_id,slide_id\n" + "".join(f"p,{one.stem}\n" for one in paths))
            (study / cohort).mkdir()
            for path in paths:
                (study / cohort / path.name).symlink_to(path.resolve())
    source = baseline_checkout() if name == BASELINE else HERE.parent.resolve()
    return ["env", f"PYTHONPATH={source}", sys.executable, HERE / "feed_once.py", study, str(cores), encoder]


def run(*arguments, **options):
    took = json.loads(subprocess.check_output(command(*arguments, **options)))
    with h5py.File(took["file"]) as file:
        took["rows"] = dict(zip(map(tuple, file["coords"][()].tolist()), file["features"][()], strict=True))
    return took | {"pace": took["patches"] / took["seconds"], "encoding": took["patches"] / took["encoding_seconds"]}


@cache
def cohort(name, mpp, cores=2, precision="exact"):
    """Two slides, after two that start the workers and their readers, as a study's first do."""
    timed = [biopsy_at_40x(mpp=mpp), biopsy_at_40x(mpp=round(mpp + 0.0001, 4))]  # Equal files would share their work.
    took = run(name, timed, warm=[BIOPSY, DATA / "slides/CMU-1-Small-Region.svs"], cores=cores, precision=precision)
    print(
        f"  {name}, {precision}, {cores} of the cores: {took['pace']:.0f} patches a second, or {took['encoding']:.0f} "
        f"without finding the tissue. {1000 * took['cpu_seconds'] / took['patches']:.2f} CPU ms a patch."
    )
    return took


def ratios(ours, theirs):
    in_all, encoding = (ours[name] / theirs[name] for name in ("pace", "encoding"))
    return f"ratio {in_all:.2f}, or {encoding:.2f} without finding the tissue"


def in_both(ours, theirs):
    """The releases' masks differ by a few patches."""
    corners = sorted(ours["rows"].keys() & theirs["rows"].keys())
    return [np.array([one["rows"][corner] for corner in corners]) for one in (ours, theirs)]


def speed(mpp=MPP, precisions=("exact", "fast")):
    for precision in precisions:
        theirs, ours = cohort(BASELINE, mpp), cohort("ours", mpp, precision=precision)
        pixels, expected = in_both(ours, theirs)
        print(f"At {mpp} µm/px, {precision} against {BASELINE}: {ratios(ours, theirs)}. The aim is 2.")
        print(f"  On {len(pixels)} patches, pixels differ by {np.abs(pixels - expected).mean():.2g} of 255 on average.")


def whole():
    speed(0.25, ["exact"])


def cores():
    for name in ("ours", BASELINE):
        print(f"Two cores against one, {name}: {ratios(cohort(name, MPP), cohort(name, MPP, 1))}. The aim is 1.8.")


def memory():
    for across in (1, 2):
        _, in_all_gb = watch(making := command("ours", [biopsy_at_40x(across)]))
        shutil.rmtree(making[-3] / "store/features")
        _, peak_gb = watch(making)
        print(f"{across**2} of the biopsy on a slide: {peak_gb:.2f} GB to encode, or {in_all_gb:.2f} with its mask.")


def agreement():
    """The default encoder, on a slide that was really scanned at 40x."""
    options = {"encoder": "real", "more": f"source_mpp = {MPP}"}
    theirs = run(BASELINE, [REAL_40X], **options)
    exact, expected = in_both(run("ours", [REAL_40X], **options), theirs)
    print(f"On {len(exact)} patches, exact features differ from {BASELINE}'s by {np.abs(exact - expected).max():.1e}.")
    for name in ("ours", BASELINE):
        cosine = centred_cosine(*in_both(run(name, [REAL_40X], precision="fast", **options), theirs))
        print(f"Fast features of {name} have a centred cosine of {cosine:.4f} to those.")


if __name__ == "__main__":
    for part in (speed, whole, cores, memory, agreement):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
