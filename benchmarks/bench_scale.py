"""How cost grows with many bags, many slides, and many patches in one slide."""

import shutil
import subprocess
import sys
from functools import partial

import cv2
import tifffile
import torch
from common import COMMAND, DATA, encoder_alone, fresh_study, timed, watch
from glas_layouts import big_slide
from playwright.sync_api import sync_playwright

from wsi_assets.bags.files import read_bag
from wsi_assets.engine.queries import ask

_ENCODED = 'cohorts.all = { labels = "labels.csv", slides = ".", encoders = ["resnet50_a1"], MORE }\n'


def measure(study, *arguments):
    return watch([*COMMAND, *arguments, "--study", study])


def write_sheet(study, count):
    rows = "".join(f"p{number},s{number},{number % 2}\n" for number in range(count))
    (study / "labels.csv").write_text("case_id,slide_id,label\n" + rows)


def many_bags():
    """Each bag is two real patches, and the five default folds train for one epoch, so that bookkeeping dominates."""
    patches = torch.cat([torch.load(path) for path in sorted((DATA / "tcga-lung/pt_files").iterdir())])
    costs = []
    for count in (1000, 10_000):
        study = fresh_study(
            "many_bags",
            'cohorts.all = { labels = "labels.csv", features = "bags" }\n'
            'experiments.clam = { cohort = "all", training.max_epochs = 1 }',
        )
        write_sheet(study, count)
        (study / "bags").mkdir()
        for number in range(count):
            torch.save(patches[2 * number : 2 * number + 2].clone(), study / f"bags/s{number}.pt")
        costs.append(measure(study, "run"))
        print(f"{count} bags: {costs[-1][0]:.0f} s, {costs[-1][1]:.2f} GB.", flush=True)
    print(
        "Ratios: {:.1f} in time, {:.1f} in memory.".format(
            *(large / small for small, large in zip(*costs, strict=True))
        )
    )
    for command in (["run"], ["status"], ["sql", "leaderboard"], ["sql", "SELECT 1"], ["--help"]):
        seconds, _ = timed(partial(subprocess.check_output, [*COMMAND, *command], cwd=study))
        print(f"Then `{' '.join(command)}`: {seconds:.1f} s.", flush=True)


def many_slides():
    study = fresh_study("many_slides", _ENCODED.replace("MORE", 'preset = "photo", source_mpp = 0.5'))
    write_sheet(study, count := 1000)
    tissue = tifffile.imread(big_slide(13, 14))[..., ::-1]
    for number in range(count):
        top, left = (200 + 200 * at for at in divmod(number, 32))
        cv2.imwrite(str(study / f"s{number}.jpg"), tissue[top : top + 256, left : left + 256])
    seconds, _ = measure(study, "run")
    each_ms, encoding_ms = 1000 * seconds / count, 1000 / encoder_alone()
    print(f"{count} one-patch slides: {each_ms:.0f} ms each, or {each_ms - encoding_ms:.0f} more than encoding alone.")
    with sync_playwright() as playwright:
        arguments = ["--disable-background-networking", "--disable-component-update"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=arguments).new_page()
        seconds, _ = timed(lambda: page.goto(next(study.glob("reports/pages/cohort-*")).as_uri()))
        print(f"Their page of {page.locator('.gallery img').count()} masks loads in {seconds:.1f} s.")


def many_patches():
    """Patches of 32 pixels keep this to minutes. The features are as many, and as wide, as those of real ones."""
    peaks = []
    for size in ((6, 7), (20, 21)):
        study = fresh_study(
            "many_patches",
            _ENCODED.replace("MORE", 'preset = "tcga"') + "tiling.patch_px = 32\nencoders.resnet50_a1.input_px = 32",
        )
        write_sheet(study, 1)
        (study / "s0.tiff").symlink_to(big_slide(*size).resolve())
        measure(study, "doctor")  # It exports the encoder, which happens once per user.
        peaks.append(measure(study, "run")[1])
        print(f"{ask(study, 'SELECT patches FROM slides').rows[0][0]} patches: {peaks[-1]:.2f} GB.", flush=True)
    print(f"Ratio {peaks[1] / peaks[0]:.2f}.")
    ((large,),) = ask(study, "SELECT path FROM artifacts WHERE asset LIKE 'features%'").rows
    training = fresh_study(
        "large_bag",
        'cohorts.all = { labels = "labels.csv", features = "." }\n'
        'experiments.clam = { cohort = "all", splits.folder = ".", '
        "training = { max_epochs = 2, weighted_sampling = false } }",
    )
    write_sheet(training, 6)
    (training / "splits_0.csv").write_text(",train,val,test\n0,s0,s2,s4\n1,s1,s3,s5\n")
    torch.save(read_bag(study / large), training / "s0.pt")
    for number in range(1, 6):
        torch.save(torch.rand(100, 1024), training / f"s{number}.pt")
    print(f"A run that trains on that bag: {measure(training, 'run')[1]:.2f} GB.")


for benchmark in (many_bags, many_slides, many_patches):
    if sys.argv[1:] in ([], [benchmark.__name__]):
        benchmark()
