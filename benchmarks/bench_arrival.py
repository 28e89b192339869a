"""With `wsi-assets ui`: how soon a small scan has its row, and what one more score costs after 200 and after 20,000.

Name `arrival` or `growth` for that part alone. After `arrival`, a model's folder may follow.
"""

import shutil
import sys
import time
from dataclasses import asdict, replace
from statistics import median

import torch
from common import HERE, WORK, call
from glas_layouts import big_slide, layouts_study

from wsi_assets.defs.instance import record_in_own_instance
from wsi_assets.digests import digest, stat_signature
from wsi_assets.engine.artifacts import Artifact
from wsi_assets.engine.records import Record
from wsi_assets.operations.opening import open_live_study
from wsi_assets.operations.publishing import publish
from wsi_assets.serving.inventory import inventory_when_settled

sys.path.append(str(HERE.parent))
from wsi_assets_tests.support.processes import serving, wait_for
from wsi_assets_tests.support.studies import StudyFolder, draw_bag, make_bag_study

SETTLE_S, WARMING_S, APART_S = 10, 45, 4
SIZES = {"copied": [(2, 2), (3, 2), (2, 3)], "renamed": [(3, 3), (4, 2), (2, 4)]}
MORE_SCORES = 15


def seconds_to_row(study, scan_id):
    """Count from now. The database is opened only when it has been replaced, so that looking costs nothing."""
    started, seen = time.perf_counter(), ""

    def has_row():
        nonlocal seen
        if not (database := study / "results.duckdb").exists() or (now := stat_signature([database])) == seen:
            return False
        seen, found_at = now, time.perf_counter()
        return study.value("SELECT count(*) FROM scores WHERE scan_id = ? AND status = 'ok'", scan_id) and found_at

    return wait_for(has_row, every=0.01) - started


def last_encoding(study):
    """Return the seconds and the patches of the newest features."""
    newest = max(study.folder.glob("store/features/??/*/metadata.json"), key=lambda path: path.stat().st_mtime_ns)
    stored = Artifact(study / "store", "features", newest.parent.name).metadata()
    return stored.seconds, stored.summary["patches"]


def arrival(model=None):
    shutil.rmtree(WORK / "arrival", ignore_errors=True)
    study = StudyFolder(WORK / "arrival")
    if model:
        shutil.copytree(model, study / "model")
    else:
        call(trained := layouts_study(), "run", "glas", quietly=True)
        call(trained, "export", "--experiment", "glas", study / "model")
    for name, settle_s in (("copied", SETTLE_S), ("renamed", 0)):
        study.append(f'inboxes.{name} = {{ folder = "{name}", model_folder = "model", settle_seconds = {settle_s} }}\n')
        (study / name).mkdir()
    contents = {size: big_slide(*size).read_bytes() for sizes in SIZES.values() for size in sizes}
    with serving(study):
        time.sleep(WARMING_S)
        for name, size in ((name, size) for name, sizes in SIZES.items() for size in sizes):
            time.sleep(APART_S)
            path = study / name / f"{size[0]}x{size[1]}.tiff"
            with (path if name == "copied" else study / "draft").open("wb", buffering=0) as file:
                for start in range(0, len(contents[size]), 300_000):
                    time.sleep(1 if name == "copied" else 0)
                    file.write(contents[size][start : start + 300_000])
            if name == "renamed":
                (study / "draft").rename(path)
            seconds = seconds_to_row(study, path.stem) - (SETTLE_S if name == "copied" else 0)
            encoding_s, patches = last_encoding(study)
            print(
                f"{patches} patches, {name}: a row {seconds:.2f} s after it had settled, "
                f"{seconds - encoding_s:.2f} s beyond its own encoding."
            )


def fill_up(study, count):
    """Give the inbox that many files, each with a copy of its first score, in the records, SQL and Dagster."""
    for number in range(1, count):
        if not (path := study / f"inbox/incoming/n{number}.pt").exists():
            torch.save(draw_bag(number % 2, number), path)
    inbox = (live := open_live_study(study.folder)).inbox("incoming")
    first = inbox.present_score("n0")
    scores = [
        replace(first, key=digest(scan.scan_id), scan_id=scan.scan_id, fingerprint=scan.file.fingerprint)
        for scan in inventory_when_settled(inbox).new
    ]
    Record(live.store, "scores").append(*map(asdict, scores))
    publish(study.folder)
    record_in_own_instance(open_live_study(study.folder), within_s=float("inf"))


def growth():
    """The scans are synthetic bags of a few rows, so that no encoding hides the cost."""
    shutil.rmtree(WORK / "growth", ignore_errors=True)
    study = make_bag_study(WORK / "growth", patients=12)
    torch.save(draw_bag(0, 0), (folder := study.add_inbox(more=r"case_pattern = '^(\w\d{1,3})'")) / "n0.pt")
    call(study.folder, "run", quietly=True)
    medians = []
    for count in (200, 20_000):
        fill_up(study, count)
        with serving(study):
            time.sleep(WARMING_S)
            seconds = []
            for number in range(count, count + MORE_SCORES):
                time.sleep(APART_S)
                torch.save(draw_bag(0, 10**6 + number), study / "draft")
                (study / "draft").rename(folder / f"m{number}.pt")
                seconds.append(seconds_to_row(study, f"m{number}"))
        medians.append(median(seconds))
        print(f"One more score after {count:,}: {medians[-1]:.2f} s in the median, and at most {max(seconds):.2f} s.")
    print(f"A hundred times the scores cost {medians[1] / medians[0]:.2f} times as much.")


if "growth" not in sys.argv:
    arrival(*sys.argv[2:])
if "arrival" not in sys.argv:
    growth()
