"""Teach a GlaS model three synthetic scanners, and judge it on its test fields from those and from a fourth."""

from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import cv2
import numpy as np
from common import DATA, call, write_study
from PIL import Image
from sklearn.metrics import roc_auc_score

from wsi_assets.bags.files import read_bag
from wsi_assets.engine.queries import ask
from wsi_assets.models.aggregator import load_model

GLAS_MPP = 0.62


class Scanner(NamedTuple):
    gains: tuple[float, float, float]
    gamma: float
    saturation: float
    softness: float
    """The share of a blurred copy that is mixed in. Below 0 it sharpens."""
    mpp: float

    def scan(self, pixels):
        light = (pixels / np.float32(255)) ** self.gamma * np.float32(self.gains)
        grey = light.mean(axis=2, keepdims=True)
        light = grey + self.saturation * (light - grey)
        light += self.softness * (cv2.GaussianBlur(light, (0, 0), 1.2) - light)
        scale = GLAS_MPP / self.mpp
        light = cv2.resize(light, None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC)
        return (255 * light).round().clip(0, 255).astype(np.uint8)


KNOWN = {
    "warm": Scanner((1.04, 0.98, 0.92), gamma=0.9, saturation=1.1, softness=0.4, mpp=0.7),
    "cool": Scanner((0.93, 0.99, 1.04), gamma=1.15, saturation=0.85, softness=-0.8, mpp=0.5),
    "soft": Scanner((1.0, 0.94, 1.0), gamma=1.0, saturation=1.3, softness=1.0, mpp=0.8),
}
SCANNERS = KNOWN | {"unseen": Scanner((0.96, 0.93, 1.02), gamma=1.25, saturation=1.2, softness=0.7, mpp=0.75)}
COHORT = """
[cohorts.{name}]
labels = "{labels}"
slides = "{name}"
rescan_of = "glas"
source_mpp = {mpp}
preset = "photo"
encoders = ["resnet50_a1"]
"""


def write_fields(folder, scanner):
    folder.mkdir(exist_ok=True)
    for source in (DATA / "glas/images").glob("*.jpg"):
        if not (target := folder / f"{source.stem}.png").exists():
            Image.fromarray(scanner.scan(np.asarray(Image.open(source)))).save(target, compress_level=1)


def print_figures(study):
    """Each field is scored by the fold that tests its patient."""
    stored = "SELECT cohort, subject, path FROM artifacts WHERE asset LIKE 'features/%' OR asset = 'fold_checkpoint'"
    paths = {(cohort, subject): study / path for cohort, subject, path in ask(study, stored).rows}
    tested = """SELECT experiment, fold, slide_id, label = 'malignant' FROM splits JOIN slides USING (cohort, slide_id)
        WHERE part = 'test' ORDER BY ALL"""
    for experiment, rows in groupby(ask(study, tested).rows, key=itemgetter(0)):
        _, folds, fields, is_malignant = zip(*rows, strict=True)
        models = {fold: load_model(paths["glas", f"{experiment}/{fold}"]) for fold in set(folds)}
        for name in ("glas", *SCANNERS):
            bags = (read_bag(paths[name, field]) for field in fields)
            scores = np.array([models[fold].prediction(bag)[1] for fold, bag in zip(folds, bags, strict=True)])
            if name == "glas":
                first_scores = scores
            print(
                f"{experiment:40} {name:7} change in probability {np.abs(scores - first_scores).mean():.3f}, "
                f"AUC {roc_auc_score(is_malignant, scores):.3f}, accuracy {np.mean((scores > 0.5) == is_malignant):.3f}"
            )


labels = (DATA / "glas/labels.csv").as_posix()
cohorts = (COHORT.format(name=name, labels=labels, mpp=scanner.mpp) for name, scanner in SCANNERS.items())
study = write_study("scanners", "".join(cohorts))
for name, scanner in SCANNERS.items():
    write_fields(study / name, scanner)
call(study, "run")
print_figures(study)
