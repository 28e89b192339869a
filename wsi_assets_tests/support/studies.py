"""Small studies on disk, driven through the command line as a user would."""

import io
import shutil
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import duckdb
import numpy as np
import torch

from wsi_assets.cli.main import main
from wsi_assets.slides.synthetic import draw_slide, write_pyramid

_DUCKDB = duckdb.connect()  # Starting one takes longer than a test's query.
COMMAND = [sys.executable, "-m", "wsi_assets"]
TINY_ENCODER = """
[encoders.tiny]
architecture = "test_resnet"
weights = "tiny.safetensors"
input_px = 64
"""
SLIDE_STUDY = f"""{TINY_ENCODER}
[cohorts.main]
labels = "labels.csv"
slides = "slides"
preset = "bwh_biopsy"

[experiments.exp]
cohort = "main"
encoder = "tiny"
splits = {{ scheme = "kfold", folds = 2, val = 0.2 }}
training = {{ max_epochs = 2 }}
"""
INBOX = """
[inboxes.{name}]
folder = "inbox/{name}"
experiment = "exp"
preset = "bwh_biopsy"
settle_seconds = {settle_seconds}
"""
BAG_STUDY = """
[cohorts.main]
labels = "labels.csv"
features = "bags"

[experiments.exp]
cohort = "main"
splits = { scheme = "kfold", folds = 2, val = 0.2 }
training = { max_epochs = 4, learning_rate = 1e-3 }
"""


class Finished(NamedTuple):
    code: int
    out: str
    err: str


def cli(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with patch.object(sys, "argv", ["wsi-assets", *map(str, arguments)]), redirect_stdout(out), redirect_stderr(err):
        try:
            main()
        except SystemExit as stop:
            return Finished(stop.code, out.getvalue(), err.getvalue())


class StudyFolder:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)

    def __truediv__(self, name):
        return self.folder / name

    def __call__(self, *arguments, code=0):
        finished = cli(*arguments, "--study", self.folder)
        assert finished.code == code, finished.err
        return finished

    def sql(self, query, *parameters):
        path = str(self / "results.duckdb").replace("'", "''")
        _DUCKDB.execute(f"ATTACH '{path}' AS results (READ_ONLY); USE results")
        try:
            return _DUCKDB.execute(query, parameters).fetchall()
        finally:
            _DUCKDB.execute("USE memory; DETACH results")

    def value(self, query, *parameters):
        ((value,),) = self.sql(query, *parameters)
        return value

    def replace(self, old, new, name="study.toml"):
        text = (self / name).read_text()
        assert old in text
        (self / name).write_text(text.replace(old, new))

    def append(self, text, name="study.toml"):
        with (self / name).open("a") as file:
            file.write(text)

    def add_inbox(self, name="incoming", *, settle_seconds=0, more=""):
        self.append(INBOX.format(name=name, settle_seconds=settle_seconds) + more + "\n")
        (self / "inbox" / name).mkdir(parents=True)
        return self / "inbox" / name

    def export_paper_without_drawing(self, folder, experiment):
        """Its text, its tables and its figures' data are whole. Drawing the figures would take seconds."""
        with patch("wsi_assets.reports.paper.print_figures"):
            self("export", "--paper", folder, "--experiment", experiment)

    def copy_to(self, folder):
        return StudyFolder(shutil.copytree(self.folder, folder))

    def stored(self, stage="*"):
        """Return when each stored artefact was written."""
        records = (self / "store").glob(f"{stage}/??/*/metadata.json")
        return {record.parent.relative_to(self / "store"): record.stat().st_mtime_ns for record in records}

    def stages_made_since(self, before):
        return sorted(path.parts[0] for path, written in self.stored().items() if before.get(path) != written)


def write_slide(path, pattern="glands", *, seed=0, mpp=0.5):
    write_pyramid(path, draw_slide(pattern, seed=seed, mpp=mpp, tissue_um=(400, 300), margin_um=60), mpp=mpp)
    return path


def make_slide_study(folder, weights):
    """Twelve slides with ids such as 007, and one of each kind that cannot be used."""
    study = StudyFolder(folder)
    shutil.copy(weights, study / "tiny.safetensors")
    rows = ["case_id,slide_id,label"]
    for number in range(12):
        pattern = ("glands", "sheets")[number % 2]
        write_slide(study / f"slides/{number:03}.tiff", pattern, seed=number)
        rows.append(f"p{number},{number:03},{pattern}")
    write_pyramid(study / "slides/blank.tiff", np.full((600, 600, 3), 243, np.uint8), mpp=0.5)
    write_pyramid(study / "slides/no_mpp.tiff", draw_slide("glands", seed=0, mpp=2), mpp=None)
    (study / "slides/corrupt.svs").write_bytes(b"not a slide")
    rows += [f"p0,{name},glands" for name in ("blank", "no_mpp", "corrupt", "absent")]
    (study / "labels.csv").write_text("\n".join(rows) + "\n")
    (study / "study.toml").write_text(SLIDE_STUDY)
    return study


def draw_bag(label, seed, *, width=16):
    """Noise, in which every other patch is shifted along its class's own axis."""
    generator = torch.Generator().manual_seed(seed)
    bag = torch.randn(6 + seed % 20, width, generator=generator)
    bag[::2, label] += 5
    return bag


def write_bag_cohort(study, *, sheet="labels.csv", bags="bags", first=0, patients=48, classes="AB"):
    (study / bags).mkdir(parents=True, exist_ok=True)
    rows = ["case_id,slide_id,label,site"]
    for number in range(first, first + patients):
        label = number % len(classes)
        torch.save(draw_bag(label, number), study / bags / f"s{number}.pt")
        rows.append(f"p{number},s{number},{classes[label]},site{number // len(classes) % 6}")
    (study / sheet).write_text("\n".join(rows) + "\n")


def make_bag_study(folder, **cohort):
    study = StudyFolder(folder)
    write_bag_cohort(study, **cohort)
    (study / "study.toml").write_text(BAG_STUDY)
    return study
