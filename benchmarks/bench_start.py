"""What `run` costs beyond its work, against the release at the commit 009a6d5. Each release has studies of its own.

Name some of `first`, `idle`, `plugin` and `many_bags` to measure only those. Finished studies are kept for next time.
"""

import os
import shutil
import subprocess
import sys
from functools import partial
from statistics import median

from common import COMMAND, DATA, HERE, WORK, fresh_study, timed, write_study

ROUNDS, EARLIER = 3, "009a6d5"
ONE_SLIDE = 'cohorts.one = { labels = "labels.csv", slides = ".", encoders = ["resnet50_a1"] }'
MANY_BAGS = """cohorts.all = { labels = "labels.csv", features = "../start_bags" }
experiments.clam = { cohort = "all", splits.scheme = "monte_carlo", model = "mean_pool" }"""
PLUGIN = """
import torch
import wsi_assets

@wsi_assets.register_encoder("colours", input_px=32)
def colours():
    return torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
"""
ENCODING_ALONE = """
import pathlib, statistics, sys, time
from wsi_assets.{} import perform
from wsi_assets.{}.study import Plan

def seconds(task):
    started = time.perf_counter()
    perform(task)
    return time.perf_counter() - started

def encoding(study):
    return sum(took for task in Plan.of(study).tasks for took in [seconds(task)] if task.stage.name == "features")

loading, *loaded = map(encoding, map(pathlib.Path, sys.argv[1:]))
print(statistics.median(loaded))
"""
MODULES = {"now": ("engine.workers", "pipeline.plan"), EARLIER: ("execution.performing", "plan")}


def source_of(release):
    if release == "now":
        return HERE.parent.resolve()
    if not (WORK / release).exists():
        archive = subprocess.check_output(["git", "archive", release], cwd=HERE.parent)
        (WORK / release).mkdir(parents=True)
        subprocess.run(["tar", "--extract"], input=archive, cwd=WORK / release, check=True)
    return (WORK / release).resolve()


def call(release, study, command=(*COMMAND, "run")):
    environment = os.environ | {"PYTHONPATH": str(source_of(release))}
    return subprocess.run(command, cwd=study, env=environment, check=True, capture_output=True, text=True)


def one_slide(name, text=ONE_SLIDE):
    from glas_layouts import big_slide

    study = fresh_study(name, text)
    (study / "labels.csv").write_text("case_id,slide_id\np,small\n")
    shutil.copy(big_slide(2, 2), study / "small.tiff")
    return study.resolve()


def first(release):
    """A first run, beyond encoding its one slide"""
    studies = [one_slide(f"start_{number}") for number in range(ROUNDS + 1)]
    alone = call(release, WORK, [sys.executable, "-c", ENCODING_ALONE.format(*MODULES[release]), *studies]).stdout
    return median(timed(partial(call, release, one_slide("start_0")))[0] for _ in range(ROUNDS)) - float(alone)


def idling(release, study):
    call(release, study)
    runs = [timed(partial(call, release, study)) for _ in range(ROUNDS)]
    assert all("Nothing to do" in finished.stderr for _, finished in runs)
    return median(seconds for seconds, _ in runs)


def kept_study(name, text):
    (study := WORK / name).mkdir(parents=True, exist_ok=True)
    (study / "study.toml").write_text(text)
    return study


def idle(release):
    """Nothing to do, on ten folds of 958 bags"""
    text = (write_study("second_run") / "study.toml").read_text()
    return idling(release, kept_study(f"start_idle_{release}", text))


def plugin(release):
    """Nothing to do, on one slide and an encoder plug-in"""
    study = one_slide("start_plugin", 'plugins = "own.py"\n' + ONE_SLIDE.replace("resnet50_a1", "colours"))
    (study / "own.py").write_text(PLUGIN)
    return idling(release, study)


def many_bags(release):
    """Nothing to do, on ten folds of 10,000 bags"""
    bags, count = WORK / "start_bags", 10_000
    if not (bags / f"s{count - 1}.pt").exists():
        import torch

        bags.mkdir(parents=True, exist_ok=True)
        patches = torch.cat([torch.load(path) for path in sorted((DATA / "tcga-lung/pt_files").iterdir())])
        for number in range(count):
            torch.save(patches[2 * number : 2 * number + 2].clone(), bags / f"s{number}.pt")
    study = kept_study(f"start_many_{release}", MANY_BAGS)
    rows = "".join(f"p{number},s{number},{number % 2}\n" for number in range(count))
    (study / "labels.csv").write_text("case_id,slide_id,label\n" + rows)
    return idling(release, study)


for benchmark in (first, idle, plugin, many_bags):
    if benchmark.__name__ in sys.argv[1:] or not sys.argv[1:]:
        before, now = benchmark(EARLIER), benchmark("now")
        print(
            f"{benchmark.__doc__}: {now:.2f} s, which is {now / before:.2f} of {EARLIER}'s {before:.2f} s.", flush=True
        )
